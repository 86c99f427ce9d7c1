"""Reading the journal. It drops its oldest notes when it is full, so a bookkeeper that is held up sets them aside."""

import logging

from bridge.books.index.database import Index
from bridge.link.tail import Tail
from bridge.log.journal import Journal

log = logging.getLogger(__name__)

JOURNAL_PAGE = 64
# A record's sequence and its bytes.
Record = tuple[int, bytes]


class JournalReader:
    def __init__(self, journal: Journal, index: Index, position: int) -> None:
        self._stream = journal.stream
        self._index = index
        # Through which sequence the notes have been handed out.
        self.position = position
        self._reader = Tail(journal.stream, journal.subject)
        self._ahead = Tail(journal.stream, journal.subject)
        self._aside_through: int = index.db.execute("SELECT coalesce(max(seq), 0) FROM notes").fetchone()[0]

    async def close(self) -> None:
        await self._reader.close()
        await self._ahead.close()

    async def end(self) -> int:
        """Raises WentBack if the journal ends before what has been read of it."""
        return await (await self._reader.resume_at(max(self.position, self._aside_through))).end()

    async def read(self, end: int | None = None) -> list[Record]:
        """The next page. With `end`, it is empty only if no record is left up to that sequence."""
        position = self.position
        if position < self._aside_through:
            query = "SELECT seq, data FROM notes WHERE seq > ? ORDER BY seq LIMIT ?"
            page: list[Record] = self._index.db.execute(query, (position, JOURNAL_PAGE)).fetchall()
        else:
            tail = await self._reader.resume_at(position)
            read = tail.read(JOURNAL_PAGE) if end is None else tail.read_towards(end, JOURNAL_PAGE)
            page = [(stored.seq, stored.data) for stored in await read]
        # Never beyond the last record: a failed write uses up a sequence, which a restarted server gives out again.
        self.position = page[-1][0] if page else position
        if position and page and page[-1][0] - position > len(page):
            log.error(
                "%s has lost notes. Mail that was acknowledged may be reported as lost", self._stream.name
            )
        return page

    async def set_aside(self) -> None:
        """Copies what has not been read yet into the index."""
        await self._ahead.resume_at(max(self.position, self._aside_through))
        while batch := await self._ahead.read(JOURNAL_PAGE):
            async with self._index.lock:
                rows = [(stored.seq, stored.data) for stored in batch]
                self._index.db.executemany("INSERT OR IGNORE INTO notes VALUES (?, ?)", rows)
                self._aside_through = batch[-1].seq
            if len(batch) < JOURNAL_PAGE:
                break

    def forget_through(self, position: int) -> None:
        self._index.db.execute("DELETE FROM notes WHERE seq <= ?", (position,))
