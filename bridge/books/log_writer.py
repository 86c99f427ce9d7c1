"""The bookkeeper's I/O with the log: reading it back, appending to it, and making room in it."""

import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

import anyio.lowlevel
import msgspec

from bridge.books.drafts import Accounting
from bridge.books.index.database import Index
from bridge.books.portions import ROUTINE, ROUTINE_KINDS, SHARES, giving_way
from bridge.concurrency import each
from bridge.errors import Conflict, Fault
from bridge.link.duty import Deposed
from bridge.link.tail import Tail
from bridge.log.events import BATCH_EVENTS, Event, EventLog, decode_batch

# What JetStream stores with a batch besides its subject and events: headers and framing, rounded up.
_BATCH_OVERHEAD = 200
# With one event for this many bytes of the log, a batch takes about a hundredth of it at most.
_LOG_BYTES_PER_BATCHED_EVENT = 32_768
_DROP_STEP = 200
_AFTER_FAULT_SECONDS = 60


class LogWriter:
    def __init__(self, log: EventLog, accounting: Accounting, save: Callable[[], Awaitable[None]]) -> None:
        """`save` stores the checkpoint, which must have counted an event before that event may go."""
        self._log = log
        self._faults = log.stream.link.faults
        self._accounting = accounting
        self._index = accounting.index
        self._save = save
        self._writer = secrets.token_hex(8)
        self._reader = Tail(log.stream, log.all_subjects)
        self._end = 0
        self._saved_through = 0
        self._capacity = 0
        self._trim_again_at = 0.0
        self._unwritten: deque[list[Event]] = deque()

    async def replay(self) -> None:
        """Counts the events that the checkpoint has not."""
        state, checkpoint = await self._log.stream.state(), self._accounting.checkpoint
        # A log that was restored or damaged issues its last sequences again.
        if checkpoint.log > state.last_seq:
            checkpoint.log, checkpoint.trimmed_through = state.last_seq, {}
        await self._reader.move_to(min(checkpoint.log, self._index.read.log))
        report = partial(self._faults.report, "reading the log")
        while batches := await self._reader.read_towards(state.last_seq, 32):
            for stored in batches:
                batch = decode_batch(stored.data, report)
                if stored.seq > self._index.read.log:
                    self._index.events.add_events(batch, stored.seq, stored_size(stored.subject, stored.data))
                    self._index.mail.apply(batch)
                self._accounting.count(batch, stored.seq, own=False)
                await anyio.lowlevel.checkpoint()
        await self.close()
        self._end = self._reader.position
        await self.follow_limits()

    async def close(self) -> None:
        await self._reader.close()

    async def follow_limits(self) -> None:
        """Takes note of the log's present size limit, and of what JetStream has aged out."""
        self._capacity = (await self._log.stream.config())["max_bytes"]
        await forget_dropped(self._index, (await self._log.stream.state()).first_seq, {})

    async def write(self) -> None:
        """Logs what has been drafted. What an outage held back goes first, since drafts are checked against it."""
        await self._append_unwritten()
        size = max(1, min(BATCH_EVENTS, self._capacity // _LOG_BYTES_PER_BATCHED_EVENT))
        for events in self._accounting.take():
            self._unwritten.extend(events[start : start + size] for start in range(0, len(events), size))
        await self._append_unwritten()

    async def _append_unwritten(self) -> None:
        while self._unwritten:
            batch = self._unwritten[0]
            subject, data = self._log.subject(batch[0].kind), msgspec.json.encode(batch)
            size = stored_size(subject, data)
            await self._make_room(size)
            try:
                self._end = await self._log.append(subject, data, self._end, self._writer)
            except Conflict as error:
                raise Deposed from error
            self._index.events.add_events(self._unwritten.popleft(), self._end, size)
            self._accounting.count(batch, self._end, own=True)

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

    async def _trim(self, share: str, batches: list[int]) -> None:
        if batches[-1] > self._saved_through:
            await self._save()
            self._saved_through = self._end
        if share == ROUTINE:
            # Acceptances go first: one that outlived its acknowledgement would look like missing mail.
            for kind in ROUTINE_KINDS:
                await self._log.stream.delete_through(self._log.subject(kind), batches[-1])
        else:
            await each(self._log.stream.delete, batches)
        self._accounting.checkpoint.trimmed_through[share] = batches[-1]
        await _forget(self._index, batches)


async def forget_dropped(index: Index, first_seq: int, trimmed_through: dict[str, int]) -> None:
    """Takes from the index what JetStream has aged out, and what another bookkeeper has trimmed."""
    for share in (ROUTINE, *SHARES):
        while gone := index.events.batches_through(
            share, max(first_seq - 1, trimmed_through.get(share, 0)), _DROP_STEP
        ):
            await _forget(index, gone)


async def _forget(index: Index, batches: list[int]) -> None:
    dropped = 0
    for seq in batches:
        if (dropped := dropped + 1 + index.events.drop_batch(seq)) >= _DROP_STEP:
            dropped = 0
            await anyio.lowlevel.checkpoint()


def stored_size(subject: str, data: bytes) -> int:
    return len(subject) + len(data) + _BATCH_OVERHEAD
