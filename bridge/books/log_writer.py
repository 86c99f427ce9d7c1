"""Appending the drafts to the log, and making room in it.

Each append names the sequence at which the log must end, so a bookkeeper that has been replaced cannot write.
"""

import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable

import msgspec

from bridge.books.checkpoint import Checkpoint
from bridge.books.drafts import Drafts
from bridge.books.fold import Fold, LogBatch
from bridge.books.portions import ROUTINE, ROUTINE_KINDS, giving_way, stored_size
from bridge.concurrency import each
from bridge.errors import Conflict, Fault
from bridge.link.duty import Deposed
from bridge.log.event_log import EventLog
from bridge.log.events import BATCH_EVENTS, Event

# A small log gets small batches: with one event for this many bytes of it, a batch takes a hundredth at most.
_LOG_BYTES_PER_BATCHED_EVENT = 32_768
_AFTER_FAULT_SECONDS = 60


class LogWriter:
    def __init__(
        self,
        log: EventLog,
        fold: Fold,
        drafts: Drafts,
        checkpoint: Checkpoint,
        count: Callable[[int, list[Event]], None],
        save: Callable[[], Awaitable[None]],
    ) -> None:
        """`count` adds a batch to the checkpoint. `save` stores that, as it must before the batch is trimmed."""
        self._log = log
        self._faults = log.stream.link.faults
        self._fold = fold
        self._index = fold.index
        self._drafts = drafts
        self._checkpoint = checkpoint
        self._count = count
        self._save = save
        self._writer = secrets.token_hex(8)
        self._saved_through = 0
        self._capacity = 0
        self._trim_again_at = 0.0
        self._unwritten: deque[list[Event]] = deque()

    async def follow_limits(self) -> None:
        """Takes note of the log's present size limit, and of what JetStream has aged out."""
        self._capacity = (await self._log.stream.config())["max_bytes"]
        await self._index.events.forget_dropped((await self._log.stream.state()).first_seq, {})

    async def write(self) -> None:
        """Logs what has been drafted. What an outage held back goes first, so that no draft can repeat it."""
        await self._append_unwritten()
        size = max(1, min(BATCH_EVENTS, self._capacity // _LOG_BYTES_PER_BATCHED_EVENT))
        for events in self._drafts.take():
            self._unwritten.extend(events[start : start + size] for start in range(0, len(events), size))
        await self._append_unwritten()

    async def _append_unwritten(self) -> None:
        while self._unwritten:
            batch = self._unwritten[0]
            subject, data = self._log.subject(batch[0].kind), msgspec.json.encode(batch)
            size = stored_size(subject, data)
            await self._make_room(size)
            try:
                seq = await self._log.append(subject, data, self._index.read.log, self._writer)
            except Conflict as error:
                raise Deposed from error
            self._fold.apply(LogBatch(seq, size, self._unwritten.popleft()))
            self._count(seq, batch)

    async def _make_room(self, incoming: int) -> None:
        if time.monotonic() < self._trim_again_at:
            return
        try:
            while surplus := giving_way(self._index.events.log_bytes, incoming, self._capacity):
                if not (batches := self._index.events.oldest_batches(*surplus)):
                    return
                await self._trim(surplus[0], batches)
        except Fault as error:
            # The log must go on. Meanwhile JetStream drops the oldest events, whatever they tell.
            self._trim_again_at = time.monotonic() + _AFTER_FAULT_SECONDS
            self._faults.report("making room in the log", error)

    async def _trim(self, portion: str, batches: list[int]) -> None:
        if batches[-1] > self._saved_through:
            await self._save()
            self._saved_through = self._index.read.log
        if portion == ROUTINE:
            # Acceptances go first: one that outlived its acknowledgement would look like missing mail.
            for kind in ROUTINE_KINDS:
                await self._log.stream.delete_through(self._log.subject(kind), batches[-1])
        else:
            await each(self._log.stream.delete, batches)
        self._checkpoint.trimmed_through[portion] = batches[-1]
        await self._index.events.forget(batches)
