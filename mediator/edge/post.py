"""One HTTP POST, from its head to its answer."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from mediator.edge.wire import Wire
from mediator.protocols.request import Peer, Response

_CORS = (
    b"access-control-allow-origin: *\r\n"
    b"access-control-expose-headers: retry-after, mediator-receipt, mediator-rotated\r\n"
)


class Post:
    """uvicorn's protocol treats it as its own record of an ASGI request, which costs far more to make."""

    more_body = True
    disconnected = response_started = response_complete = False
    # uvicorn sets it for each piece of the body. Nobody waits on this one, since most bodies come whole.
    message_event = asyncio.Event()

    def __init__(self, connection: HttpToolsProtocol, peer: Peer) -> None:
        self.peer = peer
        self.wire = cast(Wire, connection.transport)
        self.headers = connection.headers
        self.body = bytearray()
        self.keep_alive = (
            connection.parser.should_keep_alive() and connection.parser.get_http_version() != "1.0"
        )
        self._connection = connection
        self._expects_continue = connection.expect_100_continue

    def run_asgi(self, answer: Callable[["Post"], Coroutine[Any, Any, None]]) -> Coroutine[Any, Any, None]:
        """uvicorn makes a task of this, once the requests before it on the connection are answered."""
        return answer(self)

    async def next_piece(self) -> bytes:
        """More of the body. Empty at its end, or when the client has left, which sets `disconnected`."""
        if self._expects_continue and not self.wire.is_closing():
            self._expects_continue = False
            self.wire.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while self.more_body and not (self.body or self.disconnected):
            self._connection.flow.resume_reading()
            self.message_event = asyncio.Event()
            await self.message_event.wait()
        piece, self.body = bytes(self.body), bytearray()
        return piece

    @property
    def is_behind(self) -> bool:
        """Whether the client has yet to read much of the earlier answers."""
        return self._connection.flow.write_paused and not self.disconnected

    async def until_caught_up(self) -> None:
        await self._connection.flow.drain()

    def respond(self, response: Response) -> None:
        """In one write. No header here holds a peer's text."""
        parts = [STATUS_LINE[response.status], _CORS, b"content-length: %d\r\n" % len(response.body)]
        for header in self._connection.server_state.default_headers:
            parts.append(b"%b: %b\r\n" % header)
        for name, value in response.headers:
            parts.append(f"{name.lower()}: {value}\r\n".encode())
        if response.body:
            parts.append(f"content-type: {response.content_type}\r\n".encode())
        if response.retry_after:
            parts.append(b"retry-after: %d\r\n" % response.retry_after)
        parts += b"\r\n" if self.keep_alive else b"connection: close\r\n\r\n", response.body
        self.response_started = self.response_complete = True
        self.wire.write(b"".join(parts))
        if not self.keep_alive:
            self.wire.close()
        self._connection.on_response_complete()
