"""A stream read twice: onwards for what is new, and from the start again to see what has gone."""

from abc import ABC, abstractmethod

from bridge.link.streams import Stored
from bridge.link.tail import Tail

PAGE = 200


class RecheckingReader(ABC):
    def __init__(self, reader: Tail, rechecker: Tail) -> None:
        self._reader = reader
        self._rechecker = rechecker
        self._recheck_end = 0

    @abstractmethod
    def _take(self, batch: list[Stored]) -> None:
        """Puts a page of what is new into the index."""

    @property
    def position(self) -> int:
        return self._reader.position

    @property
    def rechecking(self) -> bool:
        return self._rechecker.position < self._recheck_end

    async def close(self) -> None:
        await self._reader.close()
        await self._rechecker.close()

    async def pause_recheck(self) -> None:
        await self._rechecker.close()

    async def read(self) -> bool:
        """Reads a page. Returns whether it was full."""
        self._take(batch := list[Stored](await self._reader.read(PAGE)))
        return len(batch) == PAGE

    async def read_towards(self, end: int) -> bool:
        """Reads a page. Returns whether `end` is still ahead."""
        self._take(await self._reader.read_towards(end, PAGE))
        return self.position < end
