"""`mediator demo`."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any

import typer
import uvloop
from rich.console import Console

from bridge.concurrency import background
from bridge.errors import SetupError
from mediator.client import WalletError
from mediator.commands.demo_story import simulate, tell_story
from mediator.config.settings import Settings, load_settings
from mediator.config.types import HostPort
from mediator.didcomm.limits import MAX_DID_LENGTH
from mediator.net.http import NoAnswer, open_session, request
from mediator.operator.token import operator_token
from mediator.runtime.app import Running, mediator
from mediator.runtime.node import Stop
from mediator.telemetry.logs import configure_logging

_PROBE_SECONDS = 2


def demo(
    url: Annotated[
        str | None, typer.Argument(help="A running mediator. Default: the one at LISTEN, if any.")
    ] = None,
    console: Annotated[
        bool, typer.Option("--console", help="Instead, serve the console with sample traffic, until Ctrl-C.")
    ] = False,
) -> None:
    """Enrol a wallet, send it mail while it is offline, and collect that mail."""
    configure_logging("warning")
    if console and url:
        raise SetupError("--console takes no URL: sample traffic goes only to a temporary mediator.")
    try:
        uvloop.run(_sample_console() if console else _demo(url))
    except WalletError as error:
        raise SetupError(f"The demo stopped. {error}") from error


async def _sample_console() -> None:
    stop = Stop()
    stop.on_signals()
    with stop.starting:
        # Small mailboxes, so that filling one does not dwarf all other traffic in the charts.
        async with (
            temporary_mediator(stop, mailbox_max_messages=100) as running,
            background(lambda: simulate(running.url)),
        ):
            # This token opens nothing but the temporary store.
            token = operator_token(running.services.settings)
            print("Simulated wallets are using a temporary mediator. Ctrl-C stops it and deletes its store.")
            print(f"Console: {running.operator_url}/sign-in#token={token}", flush=True)
            await stop.wait()


async def _demo(url: str | None) -> None:
    console, local = Console(), load_settings().listen.url
    if url and not await _is_mediator(url):
        raise SetupError(f"No mediator answers at {url!r}. Give the URL of its public edge, such as {local}.")
    if url := url or (local if await _is_mediator(local) else None):
        await tell_story(url, console)
        return
    console.print(f"No mediator answers at {local}, so a temporary one is started.", markup=False)
    async with temporary_mediator(Stop()) as running:
        await tell_story(running.url, console)


async def _is_mediator(url: str) -> bool:
    with suppress(NoAnswer):
        async with open_session(None, _PROBE_SECONDS) as session:
            answer = await request(session, f"{url.rstrip('/')}/did", max_bytes=MAX_DID_LENGTH)
            return answer.body.startswith(b"did:")
    return False


@asynccontextmanager
async def temporary_mediator(stop: Stop, **overrides: Any) -> AsyncIterator[Running]:
    """On default settings, whatever the environment says: it must not touch a real store or webhook."""
    with tempfile.TemporaryDirectory(prefix="mediator-demo-") as folder:
        defaults = {name: field.default for name, field in Settings.model_fields.items()}
        anywhere = HostPort("127.0.0.1", 0)
        chosen = {"data_dir": folder, "listen": anywhere, "operator_listen": anywhere}
        async with mediator(load_settings(**defaults | chosen | overrides), stop, sample=True) as running:
            yield running
