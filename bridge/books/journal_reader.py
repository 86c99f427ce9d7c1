"""Reading the journal. It drops its oldest notes when it is full, so a bookkeeper that is held up sets them aside."""

import logging

from bridge.books.index.database import Index
from bridge.link.tail import Tail
from bridge.log.journal import Journal

log = logging.getLogger(__name__)

PAGE = 64
# A record's sequence and its bytes.
Record = tuple[int, bytes]


class JournalReader:
    def __init__(self, journal: Journal, index: Index, position: int) -> None:
        self._stream = journal.stream
        self._index = index
        self._reader = Tail(journal.stream, journal.subject, position)
        self._ahead = Tail(journal.stream, journal.subject, position)
        self._aside_through = index.db.execute("SELECT coalesce(max(seq), 0) FROM notes").fetchone()[0]

    @property
    def position(self) -> int:
        return self._reader.position

    async def close(self) -> None:
        await self._reader.close()
        await self._ahead.close()

    async def end(self) -> int:
        """A journal that was cut short may have grown again since, so reading then resumes a page earlier."""
        reached = max(self.position, self._aside_through)
        if (end := (await self._stream.state()).last_seq) < reached:
            async with self._index.lock:
                self._index.db.execute("DELETE FROM notes")
            self._aside_through = 0
            await self._ahead.move_to(0)
            await self._reader.move_to(min(self.position, max(0, end - PAGE)))
        return end

    async def read(self, end: int | None = None) -> list[Record]:
        """The next page. With `end`, it is empty only once that sequence has been reached."""
        position = self.position
        if position < self._aside_through:
            query = "SELECT seq, data FROM notes WHERE seq > ? ORDER BY seq LIMIT ?"
            page: list[Record] = self._index.db.execute(query, (position, PAGE)).fetchall()
            await self._reader.move_to(page[-1][0])
        else:
            read = self._reader.read(PAGE) if end is None else self._reader.read_towards(end, PAGE)
            page = [(stored.seq, stored.data) for stored in await read]
        if position and page and page[-1][0] - position > len(page):
            log.error(
                "%s has lost notes. Mail that was acknowledged may be reported as lost", self._stream.name
            )
        return page

    async def set_aside(self) -> None:
        """Copies what has not been read yet into the index."""
        if self._ahead.position < (reached := max(self.position, self._aside_through)):
            await self._ahead.move_to(reached)
        while batch := await self._ahead.read(PAGE):
            async with self._index.lock:
                rows = [(stored.seq, stored.data) for stored in batch]
                self._index.db.executemany("INSERT OR IGNORE INTO notes VALUES (?, ?)", rows)
                self._aside_through = batch[-1].seq
            if len(batch) < PAGE:
                break

    def forget_through(self, position: int) -> None:
        self._index.db.execute("DELETE FROM notes WHERE seq <= ?", (position,))
