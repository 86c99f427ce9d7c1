"""An account's mail, as the protocols' handlers and the courier see it."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

import anyio
from msgspec.structs import replace

from bridge.accounts.records import Recipient
from bridge.errors import StoreFull
from bridge.log.events import Evidence
from bridge.log.record import Entry, Mail
from bridge.mail.live import Feed
from bridge.mail.reader import DELIVERY_BYTES
from bridge.store import Store
from mediator.telemetry.instruments import Instruments

_RETRY_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Summary:
    count: int
    bytes: int
    # When the oldest and the newest message were accepted, if any waits.
    oldest: float | None
    newest: float | None
    expired: int
    lost: int


class Room(Protocol):
    """A client's claim on the process's time, and on memory for one message."""

    def turn(self) -> Awaitable[None]: ...

    def take_now(self, size: int) -> bool: ...

    async def take(self, size: Callable[[], int]) -> None: ...

    def release(self) -> None: ...


class LiveMail:
    """Yields mail as it arrives and there is room for it, until the account is blocked, removed or rotated."""

    def __init__(
        self,
        feed: Feed,
        room: Room,
        read_again: Callable[[Entry], Awaitable[Mail | None]],
        instruments: Instruments,
    ) -> None:
        self._feed = feed
        self._room = room
        self._read_again = read_again
        self._instruments = instruments

    def __aiter__(self) -> "LiveMail":
        return self

    async def __anext__(self) -> Mail:
        while True:
            self._room.release()
            mail = await anext(self._feed)
            if self._room.take_now(mail.entry.size):
                return mail
            entry = mail.entry
            del mail  # Or every socket that waits would hold a message.
            if again := await self._once_there_is_room(entry):
                return again

    async def _once_there_is_room(self, entry: Entry) -> Mail | None:
        await self._room.take(lambda: entry.size)
        return await self._read_again(entry)

    async def deliver(self, mail: Mail, frame: bytes, send: Callable[[bytes], Awaitable[bool]]) -> bool:
        """Sends the frame that holds the mail. Only one that was written counts as delivered."""
        began = time.time_ns()
        written = await send(frame)
        self._room.release()
        if written:
            self._feed.handed_over(mail)
            self._instruments.delivered([mail.entry], began, live=True)
        return written


class Mailbox:
    __slots__ = ("_holder", "_instruments", "_store", "id")

    def __init__(self, store: Store, instruments: Instruments, holder: Recipient) -> None:
        self.id = holder.mailbox
        self._store = store
        self._instruments = instruments
        self._holder = holder

    def _hash(self, name: str | None) -> str | None:
        return self._store.registry.hash_name(name) if name else None

    async def accept(self, payload: bytes, expires: float | None) -> str | None:
        """Returns once the payload is stored, now or by an earlier try. Gives its receipt, if that is known."""
        with self._instruments.storing(self.id, len(payload)) as trace:
            accepted = await self._store.intake.accept(self._holder, payload, expires=expires, trace=trace)
        self._instruments.stored()
        return accepted.receipt

    async def count(self) -> int:
        return await self._store.mailboxes.count(self.id)

    def is_still_empty(self) -> Awaitable[bool]:
        """Cheaper than `count`, but true only if an earlier `fetch` has found it empty."""
        return self._store.mailboxes.empties(self.id).include(self.id)

    async def largest(self) -> int:
        """The size of its largest message."""
        return max((entry.size for entry in await self._store.mailboxes.listing(self.id)), default=0)

    async def holds(self, message_id: str) -> bool:
        return await self._store.mailboxes.find(self.id, message_id) is not None

    async def summary(self, name: str | None = None, *, exact_missed: bool = True) -> Summary:
        """Of the whole mailbox, or of the mail for one name. It lists the mailbox, which `count` does not.

        A caller with no use for `expired` and `lost` saves a read by turning `exact_missed` off.
        """
        listing = await self._store.mailboxes.listing(self.id)
        # Expired mail is counted in the account before it is deleted, so the account is read second.
        account = await self._store.registry.account(self.id, fresh=exact_missed) or self._holder.account
        now = self._store.link.clock.now()
        name_hash = self._hash(name)
        waiting = [entry for entry in listing if entry.expires > now and name_hash in (None, entry.name_hash)]
        not_yet_counted = sum(account.expired_until < entry.expires <= now for entry in listing)
        times = [entry.accepted for entry in waiting]
        return Summary(
            len(waiting),
            sum(entry.size for entry in waiting),
            min(times, default=None),
            max(times, default=None),
            account.expired + not_yet_counted,
            account.lost,
        )

    async def fetch(
        self, limit: int, name: str | None = None, max_bytes: int = DELIVERY_BYTES, after: str | None = None
    ) -> list[Mail]:
        began = time.time_ns()
        if batch := await self._store.pickup.fetch(self.id, limit, self._hash(name), max_bytes, after=after):
            self._instruments.delivered([mail.entry for mail in batch], began, live=False)
        return batch

    async def next_after(self, seq: int) -> Mail | None:
        """For a delivery that takes one message at a time, and tells `handed_over` of those that arrive."""
        return next(iter(await self._store.reader.page(self.id, seq)), None)

    def handed_over(self, entry: Entry, began: int) -> None:
        """`began` is a reading of `time.time_ns`."""
        self._store.journal.delivered(self.id, [entry], live=True)
        self._instruments.delivered([entry], began, live=True)

    async def acknowledge(self, message_ids: Sequence[str], by: Evidence = "ack") -> None:
        began = time.time_ns()
        await self._note_removed(await self._store.pickup.acknowledge(self.id, message_ids, by), by, began)

    async def _note_removed(self, removed: list[Entry], by: Evidence, began: int) -> None:
        if removed:
            self._instruments.acknowledged(removed, began)
            if by != "ack":
                await self._store.registry.note_request(self._holder)

    async def note_confirms(self) -> None:
        """Its wallet can confirm mail, so from now on nothing weaker will do. A full registry must not fail an ack."""
        if not self._holder.account.confirms:
            with suppress(StoreFull):
                await self._store.registry.change(self.id, lambda account: replace(account, confirms=True))

    async def acknowledge_by_ping(self, sequences: Sequence[int], accepted_by: float) -> bool:
        """Returns whether any of these messages was still there."""
        await self.note_confirms()
        began = time.time_ns()
        removed = await self._store.pickup.acknowledge_at(self.id, sequences, accepted_by, "ping")
        await self._note_removed(removed, "ping", began)
        return bool(removed)

    async def acknowledge_for_want_of_proof(self, message_ids: Sequence[str], by: Evidence) -> bool:
        """Deletes mail that was only written out. Returns false, and keeps it, if the wallet has ever confirmed any."""
        account = await self._store.registry.account(self.id, fresh=True)
        if account is None or account.confirms:
            return False
        await self.acknowledge(message_ids, by)
        return True

    @asynccontextmanager
    async def live(self, room: Room, *, backlog: bool, repeat: bool) -> AsyncIterator[LiveMail]:
        """With `backlog`, it begins with what is queued. With `repeat`, unacknowledged mail comes again."""
        async with self._store.live.feed(
            self._holder, backlog=backlog, repeat=repeat, turn=room.turn
        ) as feed:
            try:
                yield LiveMail(feed, room, self._read_again, self._instruments)
            finally:
                room.release()

    async def _read_again(self, entry: Entry) -> Mail | None:
        """None if the message has gone, or the account may no longer have it. It outlasts outages, as a feed does."""
        while True:
            with self._store.link.faults.reported("live delivery"):
                mail = await self.next_after(entry.seq - 1)
                is_same = mail is not None and mail.entry.id == entry.id
                return mail if is_same and await self._store.live.access.holds(self._holder) else None
            await anyio.sleep(_RETRY_SECONDS)
