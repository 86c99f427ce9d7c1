"""What uvicorn leaves out: caps on connections, deadlines for slow ones, and closes that give a reason."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from ipaddress import ip_address, ip_network
from typing import Any, ClassVar, cast

import anyio
import httptools
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Close, Frame, Opcode

from mediator.edge.clients import client_key
from mediator.edge.http import Posts
from mediator.edge.memory import Budget
from mediator.edge.post import Post
from mediator.edge.sockets import CLOSES
from mediator.edge.wire import Wire
from mediator.protocols.request import Conduct, Peer
from mediator.protocols.shares import Share, Shares

HEAD_BYTES = 32 * 1024
HEAD_SECONDS = 10
BODY_SECONDS = 60
# Longer than the minute for which proxies commonly keep an idle connection.
KEEP_ALIVE_SECONDS = 75
_LINGER_SECONDS = 5
_PIPELINED_REQUESTS = 64
# uvicorn's own pings carry four.
_PING_BYTES = 8


def _refusal(status: str) -> bytes:
    """Without the CORS headers, a browser would hide the status from the wallet that it runs."""
    lines = (
        f"HTTP/1.1 {status}",
        "access-control-allow-origin: *",
        "access-control-expose-headers: retry-after",
        "retry-after: 5",
        "connection: close",
        "content-length: 0",
    )
    return "".join(f"{line}\r\n" for line in (*lines, "")).encode()


class Gate:
    """Counts the edge's connections, and ends those that pass their deadline."""

    def __init__(self, limit: int, per_client: int, proxies: tuple[str, ...], shares: Shares) -> None:
        self.deadlines: dict[asyncio.Transport, float] = {}
        self.shares = shares
        self.unfinished_frames = Budget(limited=shares.limited)
        self._limit = limit
        self._per_client = per_client
        self._proxies = [ip_network(proxy) for proxy in proxies]
        # Given `X-Forwarded-For`, it finds the client as it does for the requests that go through ASGI.
        trusted = ProxyHeadersMiddleware(cast(Any, None), list(proxies)).trusted_hosts
        self.behind_proxies = trusted.get_trusted_client_address
        self._clients: dict[asyncio.Transport, str] = {}
        self._counts: Counter[str] = Counter()

    def enter(self, transport: asyncio.Transport, client: tuple[str, int] | None) -> bool:
        key = client_key(client)
        proxy = client is not None and any(ip_address(client[0]) in network for network in self._proxies)
        if len(self._clients) >= self._limit or (self._counts[key] >= self._per_client and not proxy):
            return False
        self._clients[transport] = key
        self._counts[key] += 1
        cast(Wire, transport).share = None if proxy else self.shares[key]
        return True

    def allow(self, transport: asyncio.Transport, seconds: float) -> None:
        if transport in self._clients:
            self.deadlines[transport] = time.monotonic() + seconds

    def leave(self, transport: asyncio.Transport) -> None:
        self.deadlines.pop(transport, None)
        if (key := self._clients.pop(transport, None)) is not None:
            self._counts[key] -= 1
            if not self._counts[key]:
                del self._counts[key]

    async def run(self) -> None:
        while True:
            await anyio.sleep(1)
            now = time.monotonic()
            for transport in [transport for transport, deadline in self.deadlines.items() if deadline < now]:
                transport.abort()


class GatedHttp(HttpToolsProtocol):
    gate: ClassVar[Gate]
    posts: ClassVar[Posts]
    # Unless the connection is a proxy's.
    _peer: Peer | None = None
    # Bytes of a request's head so far; None while its body is read.
    _head_bytes: int | None = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"wire": transport}
        if self.gate.enter(transport, self.client):
            self.gate.allow(transport, HEAD_SECONDS)
            if share := (wire := cast(Wire, transport)).share:
                self._peer = Peer(client_key(self.client), share, wire.conduct)
        else:
            transport.write(_refusal("503 Service Unavailable"))
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.gate.leave(self.transport)
        super().connection_lost(exc)
        # A POST refers back to its connection, and both would stay until the next full collection.
        self.cycle = cast(Any, None)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        self._unset_keepalive_if_required()
        self._parse(data)
        if (self._head_bytes or 0) > HEAD_BYTES:
            self.transport.write(_refusal("431 Request Header Fields Too Large"))
            self.transport.close()

    def _parse(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse_as_malformed()
        except httptools.HttpParserUpgrade as upgrade:
            if self._should_upgrade():
                self.handle_websocket_upgrade()
            elif self.scope["method"] == "CONNECT":
                self._refuse_as_malformed()
            else:
                self._decline_upgrade(data[upgrade.args[0] :])

    def _refuse_as_malformed(self) -> None:
        self.transport.write(_refusal("400 Bad Request"))
        self.transport.close()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java and curl offer `Upgrade: h2c`. The parser then skips the body, so it is given the request without."""
        method, version = self.scope["method"].encode(), self.parser.get_http_version().encode()
        headers = (b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade")
        head = b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, b"".join(headers))
        self.parser = httptools.HttpRequestParser(self)
        self._parse(head + rest)

    def on_message_begin(self) -> None:
        self.gate.allow(self.transport, HEAD_SECONDS)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self.gate.allow(self.transport, BODY_SECONDS)
        if self.parser.should_upgrade():
            self.scope["method"] = self.parser.get_method().decode()
        elif len(self.pipeline) >= _PIPELINED_REQUESTS:
            raise OverflowError  # The parser stops, and the connection is refused as malformed.
        elif self.parser.get_method() == b"POST":
            self._begin_post()
        else:
            super().on_headers_complete()

    def _begin_post(self) -> None:
        """Any path is taken, so that an endpoint in an earlier DID, or in an invitation's, still works."""
        post = Post(self, self._peer or self._peer_behind_proxy())
        earlier, self.cycle, answer = self.cycle, cast(Any, post), cast(Any, self.posts.answer)
        if earlier is None or earlier.response_complete:
            self._start_asgi_task(self.cycle, answer)
        else:
            self.flow.pause_reading()
            self.pipeline.appendleft((self.cycle, answer))

    def _peer_behind_proxy(self) -> Peer:
        hops = b", ".join(value for name, value in self.headers if name == b"x-forwarded-for")
        named = self.gate.behind_proxies(hops.decode("latin1"))
        client = client_key(named if named[0] else self.client)
        return Peer(client, self.gate.shares[client], cast(Wire, self.transport).conduct)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        # Covers the answer too, which a client may be slow to read.
        self.gate.allow(self.transport, KEEP_ALIVE_SECONDS + BODY_SECONDS)
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if (
            self.transport.is_closing()
            or self.pipeline
            or self.cycle.more_body
            or self._head_bytes
            or self.transport.get_write_buffer_size()
        ):
            return super().on_response_complete()
        # The gate ends an idle connection, which spares each request a timer.
        self.flow.resume_reading()
        return self.gate.allow(self.transport, KEEP_ALIVE_SECONDS)


class GatedSocket(WebSocketsSansIOProtocol):
    gate: ClassVar[Gate]
    too_large_report: ClassVar[Callable[[Conduct], bytes]]
    _given_up = False
    _unfinished = 0
    _pings = 0
    _awaited_pongs: deque[tuple[int, asyncio.Future[None]]] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.gate.deadlines.pop(self.transport, None)  # Pings take over.
        # Until the application has read the client's own address from a proxy's headers.
        self.share: Share = self.gate.shares[client_key(self.client)]

    def belongs_to(self, share: Share) -> None:
        held = self._unfinished
        self._hold(0)
        self.share = cast(Wire, self.transport).share = share
        self._hold(held)

    async def round_trip(self) -> None:
        """Returns when a ping that is sent now, or a later one, is answered."""
        self._pings += 1
        answered: asyncio.Future[None] = self.loop.create_future()
        self._awaited_pongs = self._awaited_pongs or deque()
        self._awaited_pongs.append((self._pings, answered))
        if not (self.close_sent or self.transport.is_closing()):
            self.transport.write(Frame(Opcode.PING, self._pings.to_bytes(_PING_BYTES)).serialize(mask=False))
        await answered

    def handle_pong(self, event: Frame) -> None:
        if len(event.data) != _PING_BYTES:
            return super().handle_pong(event)
        while self._awaited_pongs and self._awaited_pongs[0][0] <= int.from_bytes(event.data) <= self._pings:
            if not (answered := self._awaited_pongs.popleft()[1]).done():
                answered.set_result(None)
        return None

    def connection_lost(self, exc: Exception | None) -> None:
        self._hold(0)
        self.gate.leave(self.transport)
        super().connection_lost(exc)

    def on_task_complete(self, task: asyncio.Task[None]) -> None:
        # Closing waits for the peer to read what is buffered, which it may never do.
        self.gate.allow(self.transport, _LINGER_SECONDS)
        super().on_task_complete(task)

    def _tell_app(self, label: str) -> None:
        self.queue.put_nowait(
            cast(Any, {"type": "websocket.disconnect", "code": CLOSES[label][0], "label": label})
        )

    def _hold(self, size: int) -> bool:
        before, self._unfinished = self._unfinished, size
        return self.gate.unfinished_frames.resize(self.share, before, size)

    def data_received(self, data: bytes) -> None:
        if self._given_up:
            return
        super().data_received(data)
        if not self._hold(self._unfinished + len(data) if self.frames else len(self.conn.reader.buffer)):
            self._give_up("busy")

    def _give_up(self, label: str, *last_words: Frame) -> None:
        """What still arrives is dropped unread: closing on it would reset the last frames away."""
        if self._given_up or self.transport.is_closing():
            return
        frames = *last_words, Frame(Opcode.CLOSE, Close(*CLOSES[label]).serialize())
        self.transport.write(b"".join(frame.serialize(mask=False) for frame in frames))
        self.transport.write_eof()
        self._given_up = self.close_sent = True
        self.frames.clear()
        self.conn.reader.discard()
        self._hold(0)
        self.close_timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)
        self._tell_app(label)

    def handle_ping(self) -> None:
        # Pongs for a peer that does not read would pile up without end.
        if self.writable.is_set():
            super().handle_ping()
        else:
            self.conn.data_to_send()

    def handle_parser_exception(self) -> None:
        if self.conn.close_sent is None or self.conn.close_sent.code != CLOSES["too_large"][0]:
            return super().handle_parser_exception()
        report = type(self).too_large_report(cast(Wire, self.transport).conduct)
        return self._give_up("too_large", *([Frame(Opcode.TEXT, report)] if report else []))

    def keepalive_timeout(self) -> None:
        self._tell_app("unresponsive")
        super().keepalive_timeout()
        self.transport.abort()

    def shutdown(self) -> None:
        if self.close_sent or not self.handshake_complete:
            return super().shutdown()
        # The socket's own task closes it, after the answer that it may be working on.
        return self._tell_app("shutdown")
