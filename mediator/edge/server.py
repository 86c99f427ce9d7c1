"""The public edge of one process."""

import logging
import resource
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio
from starlette.types import Receive, Scope, Send

from bridge.concurrency import background
from bridge.store import Store
from mediator.edge.clients import client_key
from mediator.edge.connections import KEEP_ALIVE_SECONDS, Gate, GatedHttp, GatedSocket
from mediator.edge.discovery import describe, discovery_app
from mediator.edge.http import Posts
from mediator.edge.listening import serving
from mediator.edge.nats_transport import nats_service
from mediator.edge.sockets import Sockets
from mediator.edge.wire import Wire
from mediator.protocols.dispatch import Dispatcher
from mediator.protocols.request import Peer

log = logging.getLogger(__name__)

PING_SECONDS = 20
PONG_SECONDS = 40
_CONNECTIONS_PER_REQUEST = 4
_OTHER_FILES = 128
# Posts to agents' endpoints take at most this many files, and at most a third of all.
_OUTBOUND_FILES = 5120


def _open_files(wanted: int) -> int:
    """How many connections the process can hold, after asking the system for `wanted`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    target = wanted + _OTHER_FILES + _OUTBOUND_FILES
    target = target if hard == resource.RLIM_INFINITY else min(target, hard)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, target), hard))
        soft = max(soft, target)
    return min(wanted, soft - _OTHER_FILES - min(_OUTBOUND_FILES, soft // 3))


@asynccontextmanager
async def edge(
    dispatcher: Dispatcher, store: Store, listener: socket.socket, stopping: Callable[[], bool]
) -> AsyncIterator[None]:
    services = dispatcher.services
    settings = services.settings
    for_http = settings.max_requests * _CONNECTIONS_PER_REQUEST
    connections = _open_files(settings.max_sockets + for_http)
    # Sockets never take the connections that polling wallets and senders need.
    max_sockets = max(connections - for_http, min(settings.max_sockets, connections // 2))
    if max_sockets < settings.max_sockets:
        log.info("the limit on open files (ulimit -n) leaves room for %d sockets", max_sockets)
    per_client = connections * 3 // 4 if settings.rate_limit else connections
    gate = Gate(connections, per_client, settings.trusted_proxies, dispatcher.shares)
    sockets = Sockets(dispatcher, max_sockets)
    discovery = discovery_app(services, stopping, store.why_not_ready)

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        client = client_key(scope["client"])
        peer = Peer(client, dispatcher.shares[client], scope["state"]["wire"].conduct)
        # A socket is taken at any path, as a POST is. Those do not come here.
        if scope["type"] == "websocket":
            work = sockets(peer, scope, receive, send)
        else:
            work = peer.share.run(discovery, scope, receive, send)
        return peer.share.timed(work)

    over_nats = nats_service(dispatcher, store.link, partial(describe, services))
    http_class = type("Http", (GatedHttp,), {"gate": gate, "posts": Posts(dispatcher)})
    socket_class = {"gate": gate, "too_large_report": lambda conduct: dispatcher.too_large(conduct).body}
    async with background(gate.run, over_nats.run):
        async with serving(
            app,
            listener,
            http=lambda **given: Wire(http_class(**given)),
            ws=type("Socket", (GatedSocket,), socket_class),
            ws_max_size=settings.envelope_max_bytes,
            ws_per_message_deflate=False,
            ws_ping_interval=PING_SECONDS,
            ws_ping_timeout=PONG_SECONDS,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            proxy_headers=bool(settings.trusted_proxies),
            forwarded_allow_ips=list(settings.trusted_proxies),
        ):
            yield
            await over_nats.stop()
        while dispatcher.in_flight:  # noqa: ASYNC110
            await anyio.sleep(0.05)
