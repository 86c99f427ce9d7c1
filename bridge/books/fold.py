"""The *fold*: reading the log, the mail's headers and the accounts into the index. It writes to no stream.

A standby does only this. The bookkeeper carries on with the same fold, and also applies each batch that it logs.
Folding into an empty index rebuilds it. Nothing rewinds: if a stream has gone back, the index is dropped.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import anyio.lowlevel

from bridge.accounts.cache import RegistryCache
from bridge.accounts.records import Account
from bridge.accounts.registry import Registry
from bridge.books import pace
from bridge.books.checkpoint import Checkpoint
from bridge.books.index.database import Index
from bridge.books.index.events import mark_of
from bridge.books.portions import stored_size
from bridge.concurrency import each
from bridge.limits import retention_of
from bridge.link.connection import Link
from bridge.link.streams import State, Stored
from bridge.link.tail import Tail, WentBack
from bridge.log.event_log import EventLog
from bridge.log.events import Event, decode_batch
from bridge.log.journal import Journal
from bridge.log.record import Entry
from bridge.mail.mailboxes import Mailboxes
from bridge.names import SHARDS

_LOG_PAGE = 32


@dataclass(frozen=True, slots=True)
class Sources:
    """The parts of the store that the bookkeeper uses."""

    link: Link
    mailboxes: Mailboxes
    journal: Journal
    log: EventLog
    registry_records: RegistryCache
    registry: Registry


@dataclass(frozen=True, slots=True)
class LogBatch:
    seq: int
    size: int
    events: list[Event]


@dataclass(frozen=True, slots=True)
class StoredMail:
    """Messages of one shard that the index does not hold."""

    entries: list[Entry]
    # False for what a recheck finds behind the place to which the shard has been read.
    new: bool


@dataclass(frozen=True, slots=True)
class AccountRecord:
    mailbox: str
    # None if the record has vanished.
    stored: Stored | None


class Stale(Exception):
    """The index does not continue into what the store now holds, and must be built anew."""


@contextmanager
def outage_pauses(link: Link, doing: str) -> Iterator[None]:
    """Reports a store error and carries on after the block. A stream that went back raises Stale instead."""
    with link.faults.reported(doing):
        try:
            yield
        except WentBack as cut:
            raise Stale(str(cut)) from cut


def mailbox_of(record: Stored) -> str:
    return record.subject.rpartition(".")[2]


class Fold:
    def __init__(self, sources: Sources, index: Index) -> None:
        self.index = index
        # Set by the bookkeeper. It hears of all mail that is applied, with the ids that have an outcome already.
        self.on_mail: Callable[[StoredMail, set[str]], None] | None = None
        self._sources = sources
        self._log = Tail(sources.log.stream, sources.log.all_subjects)
        self._accounts = sources.registry_records.tail("account.*")
        self._mail = [sources.mailboxes.tail(shard, on_break=self._note_break) for shard in range(SHARDS)]
        self._had_break = False
        self._log_is_checked = False
        # Of the log, the registry and each shard, as the last catch-up began.
        self._states: list[State] = []

    async def close(self) -> None:
        """Gives up the consumers. A later read makes others."""
        await each(Tail.close, [self._log, self._accounts, *self._mail])

    def apply(self, fact: LogBatch | StoredMail | AccountRecord) -> None:
        """Mail waits from when it is stored until the log has its outcome, in whichever order the two are read."""
        index = self.index
        match fact:
            case LogBatch(seq, size, events):
                index.events.add_events(events, seq, size)
                index.mail.follow(events)
                index.setbacks.follow(events, index.now())
            case StoredMail(entries) if entries:
                maybe_logged = index.events.maybe_logged(entries)
                settled = index.events.with_outcome(maybe_logged)
                waiting = [entry for entry in entries if entry.id not in settled]
                deliveries = index.events.logged_deliveries(maybe_logged)
                index.mail.add_messages(waiting, index.read.retention, deliveries)
                if self.on_mail:
                    self.on_mail(fact, settled)
            case AccountRecord(mailbox, None):
                index.drop_record(mailbox)
            case AccountRecord(mailbox, Stored() as stored):
                index.set_record(mailbox, stored.seq)
                with self._sources.link.faults.reported("reading an account"):
                    account = self._sources.registry_records.open(stored, Account)
                    index.set_account(mailbox, account, stored.time)

    async def catch_up(self, checkpoint: Checkpoint) -> None:
        """Reads the log and the accounts to their ends, and the mail as far as the checkpoint says it is logged."""
        await self.catch_up_with_log()
        log, registry, *shards = self._states
        await self.read_retention()
        await self.index.events.forget_dropped(log.first_seq, checkpoint.trimmed_through)
        ends = [min(logged, state.last_seq) for logged, state in zip(checkpoint.mail, shards, strict=True)]
        log_read_at = time.monotonic()
        while any(await each(lambda shard: self.read_mail(shard, ends[shard]), range(SHARDS))):
            # During a long rebuild the log moves on, and would drop events that are unread here.
            if time.monotonic() - log_read_at > pace.STANDBY_SECONDS:
                await self._read_log((await self._sources.log.stream.state()).last_seq)
                log_read_at = time.monotonic()
            await self.index.commit_if_due()
        while await self.read_accounts(registry.last_seq):
            await self.index.commit_if_due()
        await self.index.commit_if_due()

    async def catch_up_with_log(self) -> None:
        self._log_is_checked &= self._log.is_unbroken
        tails = zip([self._log, self._accounts, *self._mail], self._positions, strict=True)
        self._states = await each(Tail.state, [await tail.resume_at(position) for tail, position in tails])
        if not self._log_is_checked:
            await self._check_log()
            self._log_is_checked = True
        await self._read_log(self._states[0].last_seq)

    @property
    def _positions(self) -> list[int]:
        return [self.index.read.log, self.index.read.registry, *self.index.read.mail]

    @property
    def progress(self) -> float:
        """The fraction of the streams' messages that has been read, supposing that they lie evenly."""
        done = sum(
            state.messages
            * min(1, max(0, position - state.first_seq + 1) / (state.last_seq - state.first_seq + 1))
            for state, position in zip(self._states, self._positions, strict=False)
            if state.messages
        )
        return done / max(1, sum(state.messages for state in self._states))

    async def _check_log(self) -> None:
        """A restored log may have grown to its old length, with other events."""
        read = self.index.read
        if read.log_mark:
            stored = await self._sources.log.stream.at(read.log)
            if stored is None or mark_of(decode_batch(stored.data)) != read.log_mark:
                raise Stale("the log no longer holds the last events that had been read")

    async def _read_log(self, end: int) -> None:
        index, report = self.index, partial(self._sources.link.faults.report, "reading the log")
        tail = await self._log.resume_at(index.read.log)
        while batches := await tail.read_towards(end, _LOG_PAGE):
            for stored in batches:
                self._require_log_through(stored.seq - 1)
                size = stored_size(stored.subject, stored.data)
                self.apply(LogBatch(stored.seq, size, decode_batch(stored.data, report)))
                await anyio.lowlevel.checkpoint()
            await index.commit_if_due()
        self._require_log_through(end)
        if index.read.log < end:
            index.read.log, index.read.log_mark = end, mark_of([])

    def _require_log_through(self, seq: int) -> None:
        # Mail whose outcome was missed would stay in the index, and be taken for lost.
        if self.index.read.log < seq and self.index.mail.depth:
            raise Stale("the log has dropped events that had not been read")

    async def read_mail(self, shard: int, end: int | None = None) -> bool:
        """Reads a page, towards `end` if that is given. Returns whether more is waiting."""
        tail = await self._mail[shard].resume_at(self.index.read.mail[shard])
        page, more = await _page(tail, end)
        self.index.read.mail[shard] = tail.position
        entries = self._sources.mailboxes.entries(page)
        self.index.mail.note_unreadable(shard, page, entries)
        self.apply(StoredMail(entries, new=True))
        return more

    async def read_accounts(self, end: int | None = None) -> bool:
        """As `read_mail`."""
        tail = await self._accounts.resume_at(self.index.read.registry)
        page, more = await _page(tail, end)
        self.index.read.registry = tail.position
        for stored in page:
            self.apply(AccountRecord(mailbox_of(stored), stored))
        return more

    async def read_retention(self) -> None:
        self.index.mail.set_retention(retention_of(await self._sources.mailboxes.shards[0].config()))

    async def mail_state(self, shard: int) -> State:
        """Raises WentBack if the shard ends before the place to which it has been read."""
        return await (await self._mail[shard].resume_at(self.index.read.mail[shard])).state()

    async def registry_state(self) -> State:
        """As `mail_state`."""
        return await (await self._accounts.resume_at(self.index.read.registry)).state()

    def _note_break(self) -> None:
        self._had_break = True

    @property
    def is_unbroken(self) -> bool:
        """Whether NATS has certainly not restarted since the last call of `was_interrupted`."""
        return not self._had_break and all(tail.is_unbroken for tail in self._mail)

    async def was_interrupted(self) -> bool:
        """Whether there has been a new connection since the last call. NATS may have come back with other mail."""
        if self.is_unbroken:
            return False
        await each(self.mail_state, range(SHARDS))
        had_break, self._had_break = self._had_break, False
        return had_break


async def _page(tail: Tail, end: int | None) -> tuple[list[Stored], bool]:
    if end is None:
        page = await tail.read(pace.PAGE)
        return page, len(page) == pace.PAGE
    return await tail.read_towards(end, pace.PAGE), tail.position < end
