"""Bringing the index up to date with what the streams hold, without writing to any of them.

Every node does this while it stands by, and a new bookkeeper finishes it before it begins. From an empty index it is
the rebuild.
"""

import time
from functools import partial

import anyio.lowlevel

from bridge.books.account_reader import AccountReader
from bridge.books.checkpoint import Checkpoint
from bridge.books.index.database import Index
from bridge.books.index.events import mark_of
from bridge.books.log_writer import forget_dropped, stored_size
from bridge.books.mail_reader import header_reader, read_retention
from bridge.books.rechecking_reader import PAGE
from bridge.books.sources import Sources
from bridge.concurrency import each
from bridge.link.streams import State, Stored
from bridge.link.tail import Tail
from bridge.log.events import decode_batch
from bridge.names import SHARDS

_LOG_PAGE = 32


class Stale(Exception):
    """The index does not continue into what the store now holds, and must be built anew."""


class Mirror:
    def __init__(self, sources: Sources, index: Index) -> None:
        self._sources = sources
        self._index = index
        self._log = Tail(sources.log.stream, sources.log.all_subjects, index.read.log)
        self._mail = [
            header_reader(sources.mailboxes, shard, index.read.mail[shard]) for shard in range(SHARDS)
        ]
        self._accounts = AccountReader(sources.registry_records, index)
        self._streams = [sources.log.stream, sources.registry_records.stream, *sources.mailboxes.shards]
        self._states: list[State] = []
        self._checked_session = 0

    async def close(self) -> None:
        await each(Tail.close, [self._log, *self._mail])
        await self._accounts.close()

    @property
    def progress(self) -> float:
        """The share of the streams' messages that has been read, supposing that they lie evenly."""
        read = self._index.read
        done = sum(
            state.messages
            * min(1, max(0, position - state.first_seq + 1) / (state.last_seq - state.first_seq + 1))
            for state, position in zip(self._states, [read.log, read.registry, *read.mail], strict=False)
            if state.messages
        )
        return done / max(1, sum(state.messages for state in self._states))

    async def catch_up(self, checkpoint: Checkpoint) -> None:
        """Reads the log and the accounts to their present end, and the mail as far as the checkpoint has come."""
        sources, index = self._sources, self._index
        await self._resume()
        session = sources.link.session
        self._states = log, registry, *_ = await each(lambda stream: stream.state(), self._streams)
        if session != self._checked_session:
            await self._check()
            self._checked_session = session
        await read_retention(sources.mailboxes, index)
        await self._read_log(log.last_seq)
        await forget_dropped(index, log.first_seq, checkpoint.trimmed_through)
        log_read_at = time.monotonic()
        while any(await each(lambda shard: self._read_mail(shard, checkpoint.mail[shard]), range(SHARDS))):
            # The log must not move on so far, during a long rebuild, that it drops what is unread here.
            if time.monotonic() - log_read_at > 1:
                await self._read_log((await sources.log.stream.state()).last_seq)
                log_read_at = time.monotonic()
            await index.commit_if_due()
        while await self._accounts.read_towards(registry.last_seq):
            await index.commit_if_due()
        await index.commit_if_due()

    async def _resume(self) -> None:
        """A catch-up that was interrupted may have read more than the index has taken in."""
        read = self._index.read
        for reader, position in zip([self._log, *self._mail], [read.log, *read.mail], strict=True):
            if reader.position != position:
                await reader.move_to(position)
        await self._accounts.resume()

    async def _check(self) -> None:
        """A store that was restored or replaced ends earlier, or has another batch where the index's log ends."""
        read = self._index.read
        positions = [read.log, read.registry, *read.mail]
        if any(position > state.last_seq for position, state in zip(positions, self._states, strict=True)):
            raise Stale("a stream ends before the place to which it had been read")
        if read.log_mark:
            stored = await self._sources.log.stream.at(read.log)
            if stored is None or mark_of(decode_batch(stored.data)) != read.log_mark:
                raise Stale("the log no longer holds the last events that had been read")

    async def _read_log(self, end: int) -> None:
        index, report = self._index, partial(self._sources.link.faults.report, "reading the log")
        while batches := await self._log.read_towards(end, _LOG_PAGE):
            for stored in batches:
                self._require_log_through(stored.seq - 1)
                batch = decode_batch(stored.data, report)
                index.events.add_events(batch, stored.seq, stored_size(stored.subject, stored.data))
                index.mail.apply(batch)
                await anyio.lowlevel.checkpoint()
            await index.commit_if_due()
        self._require_log_through(end)
        if index.read.log < end:
            index.read.log, index.read.log_mark = end, mark_of([])

    def _require_log_through(self, seq: int) -> None:
        # Mail whose outcome was missed would stay in the index, and be taken for lost.
        if self._index.read.log < seq and self._index.mail.depth:
            raise Stale("the log has dropped events that had not been read")

    async def _read_mail(self, shard: int, end: int) -> bool:
        index, reader = self._index, self._mail[shard]
        batch: list[Stored] = await reader.read_towards(end, PAGE)
        entries = self._sources.mailboxes.entries(batch)
        index.mail.note_unreadable(shard, batch, entries)
        settled = index.events.with_outcome(entry.id for entry in entries)
        if waiting := [entry for entry in entries if entry.id not in settled]:
            index.mail.add_messages(
                waiting, index.read.retention, index.events.logged_deliveries(e.id for e in waiting)
            )
        index.read.mail[shard] = reader.position
        return reader.position < end
