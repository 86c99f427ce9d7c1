"""One process of the mediator: its connection to the store, and its public edge."""

import asyncio
import math
import signal
import socket
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial

import anyio

from bridge.concurrency import background
from bridge.errors import SetupError
from bridge.link.starting import connected, patiently
from bridge.setup.rotation.generations import LastUse
from bridge.store import Store
from mediator.config.settings import DAY, Settings
from mediator.didcomm.resolver import Resolver
from mediator.edge.server import edge
from mediator.keys.identities import Identities
from mediator.outbound.service import outbound
from mediator.protocols.accounts import Accounts
from mediator.protocols.dispatch import Dispatcher
from mediator.protocols.rates import Rates
from mediator.protocols.request import Services
from mediator.protocols.v1.opener import V1
from mediator.protocols.v2.opener import V2
from mediator.runtime.key_watch import KeyWatch
from mediator.runtime.known_store import displaced_store, note_store_once_used
from mediator.runtime.memory import prepare_to_serve
from mediator.runtime.store_setup import keys_for, open_store
from mediator.telemetry.environment import Plan, read_plan
from mediator.telemetry.instruments import Instruments


class Stop:
    """A request to stop. Before the node is serving it cancels the start; after that, work is finished first."""

    def __init__(self) -> None:
        self.starting = anyio.CancelScope()
        self._serving = False
        self._asked = anyio.Event()
        self.asked_at = math.inf

    def on_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # `nohup` asks for hang-ups to be ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, self.ask)

    def ask(self) -> None:
        self._asked.set()
        self.asked_at = min(self.asked_at, time.monotonic())
        if not self._serving:
            self.starting.cancel()

    def asked(self) -> bool:
        return self._asked.is_set()

    async def wait(self) -> None:
        self._serving = True
        await self._asked.wait()


@dataclass(frozen=True, slots=True)
class Node:
    services: Services
    store: Store


@asynccontextmanager
async def node(
    settings: Settings, embedded_url: str | None, listener: socket.socket, public_url: str, stop: Stop
) -> AsyncIterator[Node]:
    plan = read_plan()
    async with connected(settings.nats_options(embedded_url)) as link:
        if displaced := await patiently(lambda: displaced_store(settings, link)):
            raise SetupError(f"{displaced} To begin again with no accounts, run `mediator provision`.")
        keys = await keys_for(settings, link)
        store = await open_store(settings, link, keys)
        settings = settings.model_copy(update={"retention_days": store.limits.retention_seconds / DAY})
        identities, last_use = Identities(keys, public_url), LastUse(link)
        key_watch = KeyWatch(store, settings.keys_path, keys, identities.refresh)
        async with (
            _telemetry(plan, store) as instruments,
            store.running(),
            outbound(settings, store, instruments) as dialler,
            background(key_watch.run, last_use.run, partial(note_store_once_used, settings, link, store.id)),
        ):
            accounts, rates = Accounts(store, instruments), Rates(settings.rate_limit)
            resolver = Resolver(spelling=accounts.spelling_of)
            services = Services(
                settings, accounts, identities, keys.store, resolver, rates, instruments, dialler, link.faults
            )
            dispatcher = Dispatcher(services, [V1(services), V2(services)], last_use.note)
            async with aclosing(resolver), edge(dispatcher, store, listener, stop.asked):
                prepare_to_serve()
                yield Node(services, store)
                # Counted from the signal, because workers have served the same delay by now.
                passed = max(0.0, time.monotonic() - stop.asked_at)
                await anyio.sleep(max(0.0, settings.shutdown_delay_seconds - passed))


@asynccontextmanager
async def _telemetry(plan: Plan | None, store: Store) -> AsyncIterator[Instruments]:
    """The instruments of this process, and their export if the environment asks for it."""
    instruments = Instruments(store.link.clock)
    async with AsyncExitStack() as stack:
        if plan:
            # Imported here, so that a mediator which exports nothing never loads the SDK.
            from mediator.telemetry.exporting import exporting

            await stack.enter_async_context(exporting(plan, store, instruments))
        yield instruments
