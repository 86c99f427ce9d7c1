"""`mediator provision`."""

from typing import Annotated

import typer
import uvloop
from anyio import to_thread

from bridge.connection import Link
from bridge.errors import SetupError
from bridge.provisioning import check_keys, tightenings
from bridge.store import Store, connected, patiently
from bridge.tightening import Excess, check_registry_fits, excess, purge_excess
from mediator.commands.formats import size
from mediator.keyfile import Keys
from mediator.opening import embedded_server, keys_for, open_store
from mediator.settings import Settings, load_settings
from mediator.telemetry.logs import configure_logging


def provision(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before removing.")] = False,
) -> None:
    """Make the streams and set their limits. Shows what a tighter limit would remove, and asks first."""
    settings = load_settings()
    configure_logging(settings.log_level)
    uvloop.run(_provision(settings, yes))


async def _provision(settings: Settings, yes: bool) -> None:
    async with embedded_server(settings, join=True) as url, connected(settings.nats_options(url)) as link:
        keys = await keys_for(settings, link)
        lowered = await _agree_to_tighten(settings, link, keys, yes)
        store = await open_store(settings, link, keys, tighten=lowered)
        print(f"The streams {settings.nats_prefix}_* match the settings. Replicas: {store.replicas}.")


async def _agree_to_tighten(settings: Settings, link: Link, keys: Keys, yes: bool) -> bool:
    manifest = await patiently(lambda: check_keys(link, keys.store))
    names = sorted({found.setting for found in await patiently(lambda: tightenings(link, settings.limits))})
    if not names or manifest is None:
        return bool(names)
    store = Store(link, keys.store, settings.limits, manifest, replicas=1)
    print(f"Lower than now: {', '.join(names)}.")
    if "REGISTRY_MAX_BYTES" in names:
        await check_registry_fits(store)
    shown = await excess(store)
    print(_describe(shown, names))
    if not yes and not await to_thread.run_sync(_confirmed):
        raise SetupError("Nothing was changed. Confirm, or pass --yes, to apply the limits.")
    async with store.running():
        await purge_excess(store, shown)
    return True


def _confirmed() -> bool:
    try:
        return typer.confirm("Apply?")
    except typer.Abort:
        return False


def _describe(found: Excess, names: list[str]) -> str:
    groups = {
        "older than RETENTION_DAYS": found.too_old,
        "the oldest of mailboxes over MAILBOX_MAX_MESSAGES": found.over_count,
        "the oldest of shards over STORE_MAX_BYTES": found.over_bytes,
    }
    lines = [
        f"Would remove {len(entries)} messages ({size(sum(entry.size for entry in entries))}) "
        f"from {len({entry.mailbox for entry in entries})} mailboxes: {why}."
        for why, entries in groups.items()
        if entries
    ] or ["No mail would be removed now."]
    if found.shortened:
        lines.append(f"{found.shortened} more messages would expire sooner than they were going to.")
    if any(name.startswith("EVENTS_") for name in names):
        lines.append("Events beyond the new limits would be dropped from the delivery log.")
    return "\n".join(lines)
