"""One client's connection, read in small pieces at the pace that the client's share allows.

Parsing is work too: one read can hold thousands of tiny frames or requests.
"""

import asyncio
from time import perf_counter
from typing import Any, cast

from mediator.protocols.request import Conduct
from mediator.protocols.shares import Share

# A request with a usual envelope is one piece.
_PIECE_BYTES = 6 * 1024
# Every read is copied out before the next, so all connections share one buffer.
_BUFFER = memoryview(bytearray(3 * _PIECE_BYTES))


class Wire(asyncio.BufferedProtocol):
    """It is the protocol of the real transport, and the transport of uvicorn's protocol."""

    def __init__(self, protocol: asyncio.Protocol) -> None:
        self.protocol = protocol
        self.conduct = Conduct()
        # None for a proxy's connection, which carries many clients' requests.
        self.share: Share | None = None
        self._unparsed = b""
        self._paused = False
        self._reading = True
        self._awaits_turn = False
        self._broken = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        began = perf_counter()
        self._transport = cast(asyncio.Transport, transport)
        # Every request calls these, so they are passed on without a method in between.
        self.write, self.is_closing = self._transport.write, self._transport.is_closing
        self.get_write_buffer_size = self._transport.get_write_buffer_size
        self.protocol.connection_made(cast(asyncio.Transport, self))
        if self.share:
            self.share.spend(began)

    def connection_lost(self, exc: Exception | None) -> None:
        self._broken |= exc is not None
        self._unparsed = b""
        self.protocol.connection_lost(exc)
        # The two refer to each other, and would hold their buffers until the next full collection.
        self.protocol = asyncio.Protocol()

    def eof_received(self) -> bool | None:
        return self.protocol.eof_received()

    def pause_writing(self) -> None:
        self.protocol.pause_writing()

    def resume_writing(self) -> None:
        self.protocol.resume_writing()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self._unparsed += _BUFFER[:nbytes]
        self._parse()

    def _parse(self, *, has_turn: bool = False) -> None:
        while self._unparsed and not (self._paused or self._awaits_turn or self.is_closing()):
            if self.share and self.share.must_wait and not has_turn:
                self._awaits_turn = True
                self.share.in_turn(self._take_turn)
                break
            piece, self._unparsed = self._unparsed[:_PIECE_BYTES], self._unparsed[_PIECE_BYTES:]
            began, has_turn = perf_counter(), False
            self.protocol.data_received(piece)
            if self.share:
                self.share.spend(began)
        self._set_reading()

    def _take_turn(self) -> None:
        self._awaits_turn = False
        self._parse(has_turn=True)

    def _set_reading(self) -> None:
        wanted = not (self._paused or self._unparsed)
        if wanted != self._reading and not self.is_closing():
            self._reading = wanted
            (self._transport.resume_reading if wanted else self._transport.pause_reading)()

    def pause_reading(self) -> None:
        self._paused = True
        self._set_reading()

    def resume_reading(self) -> None:
        self._paused = False
        if self._unparsed:
            asyncio.get_running_loop().call_soon(self._parse)
        self._set_reading()

    def set_protocol(self, protocol: asyncio.Protocol) -> None:
        self.protocol = protocol

    def abort(self) -> None:
        self._broken = True
        self._transport.abort()

    def close(self) -> None:
        self._transport.close()

    def write_eof(self) -> None:
        self._transport.write_eof()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._transport.get_extra_info(name, default)

    async def flushed(self) -> bool:
        """Waits until the system has taken all that was written. Returns false if the connection broke first."""
        while self.get_write_buffer_size():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await asyncio.sleep(0)  # A failed write is reported in the next round of the loop.
        return not self._broken
