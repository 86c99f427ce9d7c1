"""An HTTP connection that costs far less than the server it loads."""

import asyncio

from bench.target import Target

_TRIES = 30


class Routed(bytes):
    """A body that needs another path or further headers."""

    head: bytes


class Connection:
    """Any refusal raises, unless the target counts those with status 503. They are then tried again."""

    def __init__(self, target: Target, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._target, self._reader, self._writer = target, reader, writer

    @classmethod
    async def to(cls, target: Target) -> "Connection":
        return cls(
            target,
            *await asyncio.open_connection("127.0.0.1", target.port, local_addr=(next(target.clients), 0)),
        )

    async def post(self, body: bytes, tries: int = _TRIES) -> bytes:
        start = body.head if isinstance(body, Routed) else b"POST / HTTP/1.1\r\n"
        self._writer.write(b"%bhost: bench\r\ncontent-length: %d\r\n\r\n%b" % (start, len(body), body))
        head = await self._reader.readuntil(b"\r\n\r\n")
        answer = await self._reader.readexactly(
            int(head.partition(b"content-length: ")[2].partition(b"\r")[0])
        )
        if head.startswith(b"HTTP/1.1 20"):
            return answer
        if head[9:12] != b"503" or self._target.refusals is None or tries == 1:
            raise RuntimeError(f"the mediator answered {head[9:12].decode()}")
        self._target.refusals += 1
        await asyncio.sleep(1)
        return await self.post(body, tries - 1)

    def close(self) -> None:
        self._writer.close()
