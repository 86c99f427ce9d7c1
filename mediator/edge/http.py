"""DIDComm over HTTP POST. It is the busiest path, so it works on uvicorn's own record of the request."""

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle

from mediator.edge.memory import SMALL_BYTES, Budget
from mediator.edge.wire import Wire
from mediator.protocols import problems
from mediator.protocols.dispatch import Dispatcher
from mediator.protocols.request import Peer, Response

_CORS = (
    b"access-control-allow-origin: *\r\n"
    b"access-control-expose-headers: retry-after, mediator-receipt, mediator-rotated\r\n"
)


class Posts:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._limit = dispatcher.services.settings.envelope_max_bytes
        self._bodies = Budget(limited=dispatcher.shares.limited)

    async def answer(self, peer: Peer, cycle: RequestResponseCycle) -> None:
        if not (cycle.more_body or cycle.disconnected or len(cycle.body) > SMALL_BYTES):
            response = await self._dispatcher.handle(bytes(cycle.body), peer)
            cycle.body.clear()
        elif answered := await self._answer_once_read(peer, cycle):
            response = answered
        else:
            return
        if cycle.flow.write_paused and not cycle.disconnected:
            await cycle.flow.drain()
        wire: Wire = cycle.scope["state"]["wire"]
        if wire.is_closing():
            cycle.disconnected = True
            return
        _respond(cycle, response)
        if response.after_written and await wire.flushed():
            await self._dispatcher.after_written(response)

    async def _answer_once_read(self, peer: Peer, cycle: RequestResponseCycle) -> Response | None:
        """For a body that is large, or has not all arrived. None if the client leaves first."""
        for name, value in cycle.scope["headers"]:
            if name == b"content-length" and int(value.lstrip(b"0") or 0) > self._limit:
                return self._dispatcher.too_large(peer.conduct)
        body = bytearray()
        size = 0
        try:
            while (event := await cycle.receive())["type"] == "http.request":
                fits = self._bodies.resize(peer.share, size, size := size + len(event["body"]))
                if size > self._limit:
                    return self._dispatcher.too_large(peer.conduct)
                if not fits:
                    return self._dispatcher.refuse(problems.busy(), peer.conduct)
                body += event["body"]
                if not event["more_body"]:
                    envelope = bytes(body)
                    body.clear()
                    return await self._dispatcher.handle(envelope, peer)
            return None
        finally:
            self._bodies.resize(peer.share, size, 0)


def _respond(cycle: RequestResponseCycle, response: Response) -> None:
    """What two calls of ASGI's `send` would do, in one write. No header here holds a peer's text."""
    parts = [STATUS_LINE[response.status], _CORS, b"content-length: %d\r\n" % len(response.body)]
    for header in cycle.default_headers:
        parts.append(b"%b: %b\r\n" % header)
    for name, value in response.headers:
        parts.append(f"{name.lower()}: {value}\r\n".encode())
    if response.body:
        parts.append(f"content-type: {response.content_type}\r\n".encode())
    if response.retry_after:
        parts.append(b"retry-after: %d\r\n" % response.retry_after)
    parts += b"\r\n" if cycle.keep_alive else b"connection: close\r\n\r\n", response.body
    cycle.response_started = cycle.response_complete = True
    cycle.transport.write(b"".join(parts))
    if not cycle.keep_alive:
        cycle.transport.close()
    cycle.on_response()
