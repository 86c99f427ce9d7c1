"""`mediator import`."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer
import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from bridge.errors import SetupError, StoreError, StoreFull
from bridge.link.options import without_credentials
from bridge.link.starting import connected, patiently
from mediator.commands.terminal import Yes, confirm, print_facts, printable
from mediator.config.settings import Settings, load_settings
from mediator.importing.contents import Omissions
from mediator.importing.plan import Plan, read_plan
from mediator.importing.source import Source, located, reading
from mediator.importing.transfer import Outcome, Transfer
from mediator.runtime.known_store import displaced_store
from mediator.runtime.store_setup import embedded_server, keys_for, open_store
from mediator.telemetry.logs import configure_logging

StoreUri = Annotated[
    str, typer.Argument(help="The path of its SQLite file, or postgres://USER:PASSWORD@HOST:PORT/DATABASE.")
]

_ADDED = "accounts", "routed keys", "messages", "push tokens"


def import_store(store_uri: StoreUri, yes: Yes = False) -> None:
    """Take over the wallets of a stopped Credo or ACA-Py mediator, from its Askar store. It can be repeated."""
    settings = load_settings()
    configure_logging("error")
    if settings.import_store_key is None:
        raise SetupError(
            "IMPORT_STORE_KEY is not set. Set it to the old store's key: Credo's wallet or store key, "
            "or ACA-Py's --wallet-key."
        )
    with located(store_uri, settings.import_store_key.get_secret_value()) as source:
        plan = uvloop.run(_read(source))
        _describe(settings, source, plan)
        confirm("The old mediator must be stopped. Import?", yes)
        console = Console(stderr=True)
        columns = TextColumn("Importing"), BarColumn(), MofNCompleteColumn()
        with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
            advance = partial(bar.advance, bar.add_task("", total=len(plan.wallets)))
            outcome = uvloop.run(_write(settings, source, plan, advance))
    print("New here: " + ", ".join(f"{kind} {outcome.added[kind]}" for kind in _ADDED) + ".")
    _print_omissions(outcome.omissions)
    _print_omissions(outcome.over_limits)
    if outcome.over_limits.by_reason:
        raise SetupError("Limits kept some of it out. Raise those named above, and run the command again.")
    print("Imported. Wallets carry on once every address of the old mediator leads here.")


async def _read(source: Source) -> Plan:
    async with reading(source) as reader:
        return await read_plan(reader)


async def _write(settings: Settings, source: Source, plan: Plan, wallet_done: Callable[[], None]) -> Outcome:
    async with (
        reading(source) as reader,
        embedded_server(settings, join=True) as url,
        connected(settings.nats_options(url)) as link,
    ):
        if displaced := await patiently(lambda: displaced_store(settings, link)):
            raise SetupError(displaced)
        store = await open_store(settings, link, await keys_for(settings, link))
        try:
            async with store.running():
                return await Transfer(store, reader).run(plan, wallet_done)
        except StoreError as error:
            cause = "REGISTRY_MAX_BYTES or the disk leaves no room" if isinstance(error, StoreFull) else error
            raise SetupError(f"The import was cut short: {cause}. Run it again to bring the rest.") from error


def _describe(settings: Settings, source: Source, plan: Plan) -> None:
    granted = [wallet for wallet in plan.wallets if wallet.is_granted]
    messages, posted = sum(len(w.mail) for w in granted), sum(w.service is not None for w in granted)
    devices = sum(wallet.device is not None for wallet in granted)
    _print_omissions(plan.omissions)  # First, or a long list would push the counts off the screen.
    print_facts(
        {
            "From": f"{plan.product} at {source.shown}",
            "To": ", ".join(map(without_credentials, settings.nats_url)) or settings.data_dir.resolve(),
            "Old addresses": ", ".join(plan.addresses) or "not in the store",
            "Connections": len(plan.wallets),
            "  with mediation": len(granted),
            "  posted to": posted,
            "Routed keys": sum(len(wallet.routed) for wallet in granted),
            "Invitation keys": len(plan.invitation_seeds),
            "Routing keys": len(plan.routing_seeds),
            "Queued messages": messages or "0. A queue in memory or in another database cannot be brought.",
            "Push tokens": devices,
        }
    )
    if devices and not settings.push_fcm_credentials_file:
        print("No push is sent until PUSH_FCM_CREDENTIALS_FILE names an account of the old Firebase project.")
    if settings.registration != "open":
        print(f"With REGISTRATION={settings.registration}, the old invitation enrols no new wallet.")


def _print_omissions(omissions: Omissions) -> None:
    """Every id is printed, on one line for each reason, so that none has to be guessed."""
    for reason, ids in omissions.by_reason.items():
        print(printable(f"Not brought: {reason} ({len(ids)}): {' '.join(dict.fromkeys(ids))}"), flush=True)
