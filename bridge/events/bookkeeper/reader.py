"""Reading a stream up to a known end, although a replica may lag or a message may be damaged."""

from bridge.link.consumers import Cursor
from bridge.link.streams import Stored


class Reader(Cursor):
    async def read_towards(self, end: int, count: int) -> list[Stored]:
        """The next messages, or none once the position has reached `end`."""
        if self.position >= end:
            return []
        if batch := await self.read(count):
            return list(batch)
        # Only the leader can say that nothing is left.
        if stored := await self._stream.next(self._subject, self.position + 1):
            await self.move_to(stored.seq)
            return [stored]
        # The consumer is kept. Making one in a large registry has the server go through all its subjects.
        self.position = end
        return []

    async def move_to(self, position: int) -> None:
        self.position = position
        await self.close()
