"""A whole mediator: the embedded server if one is needed, the edge, the books and the operator's side."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from bridge.concurrency import background
from bridge.errors import SetupError
from bridge.setup.rotation.resealing import keep_resealed
from bridge.store import Store
from mediator.config.settings import Settings
from mediator.config.types import HostPort
from mediator.edge.server import BACKLOG
from mediator.operator.server import operator_port
from mediator.protocols.request import Services
from mediator.runtime.node import Stop, node
from mediator.runtime.store_setup import embedded_server
from mediator.runtime.workers import workers
from mediator.telemetry.prometheus import Exposition


@dataclass(frozen=True, slots=True)
class Running:
    services: Services
    store: Store
    url: str
    operator_url: str


def _bind(address: HostPort, setting: str, *, shared: bool = False) -> socket.socket:
    try:
        family, _, _, _, target = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        return socket.create_server(
            target, family=family, backlog=BACKLOG, reuse_port=shared, dualstack_ipv6=address.host == "::"
        )
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise SetupError(f"{setting}: cannot listen on {address}: {cause}") from error


def _address_of(listener: socket.socket, asked: HostPort) -> HostPort:
    """With the port that the system chose, where 0 was asked for."""
    return HostPort(asked.host, listener.getsockname()[1])


def _edge_listeners(settings: Settings, count: int) -> list[socket.socket]:
    # Bound alone first, so that a port which another mediator shares among its workers is refused.
    listener = _bind(settings.listen, "LISTEN")
    if count == 1:
        return [listener]
    with listener:
        address = _address_of(listener, settings.listen)
    return [_bind(address, "LISTEN", shared=True) for _ in range(count)]


@asynccontextmanager
async def mediator(
    settings: Settings, stop: Stop, processes: int = 1, *, sample: bool = False
) -> AsyncIterator[Running]:
    """With `sample`, the console says that its traffic is simulated."""
    async with embedded_server(settings) as embedded_url:
        listener, *others = _edge_listeners(settings, processes)
        operator_listener = _bind(settings.operator_listen, "OPERATOR_LISTEN")
        url = _address_of(listener, settings.listen).url
        public_url = settings.public_url or url
        async with node(settings, embedded_url, listener, public_url, stop) as first:
            services, store = first.services, first.store
            exposition = Exposition(services.instruments, store)
            async with (
                workers(settings, embedded_url, others, public_url, stop, exposition),
                background(
                    services.outbound.run,
                    store.lookout.watch_stores,
                    partial(store.bookkeeper.run, settings.data_dir / "cache" / "books.sqlite3"),
                    partial(keep_resealed, store),
                ),
                operator_port(services, store, operator_listener, metrics=exposition.text, sample=sample),
            ):
                yield Running(
                    services, store, url, _address_of(operator_listener, settings.operator_listen).url
                )
