"""The pickup service: delivers through explicit-ack consumers, and deletes only what is acknowledged."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from cachetools import TTLCache

from bridge import timing
from bridge.concurrency import Locks, each
from bridge.errors import StoreError, Unreadable
from bridge.link.connection import Link
from bridge.link.streams import State, Stored
from bridge.link.versions import keeps_purges
from bridge.log.events import Evidence
from bridge.log.journal import Journal, Outcome
from bridge.log.record import Entry, Mail, issued_for, open_mail
from bridge.mail.drain import FOLLOWERS_PAGES, Drain
from bridge.mail.mailboxes import Mailboxes
from bridge.mail.quota import Quota
from bridge.mail.redelivery import Attempts, Deliveries
from bridge.mail.spare_consumers import SpareConsumers
from bridge.mail.vouched import Vouched

DELIVERY_BYTES = 2 * 1024 * 1024
DELIVERY_MESSAGES = 1000
_FRAMING_BYTES = 128
_DRAINS_KILOBYTES = 50_000


class Pickup:
    def __init__(
        self, link: Link, mailboxes: Mailboxes, journal: Journal, quota: Quota, vouched: Vouched
    ) -> None:
        self._link = link
        self._mailboxes = mailboxes
        self._journal = journal
        self._quota = quota
        self._vouched = vouched
        self._locks = Locks()
        self._spares = SpareConsumers(mailboxes)
        self._drains: TTLCache[str, Drain] = TTLCache(
            _DRAINS_KILOBYTES, timing.DRAIN_IDLE_SECONDS, getsizeof=lambda drain: drain.kilobytes
        )
        self.deliveries = Deliveries(journal)

    async def fetch(
        self,
        mailbox: str,
        limit: int,
        name_hash: str | None = None,
        max_bytes: int = DELIVERY_BYTES,
        *,
        after: str | None = None,
    ) -> list[Mail]:
        """The next batch: one message at least, unless the leader holds nothing that could be delivered.

        A wallet that gives `after` steps past mail by itself, so the redelivery schedule does not apply. It gets
        what follows that message, or the oldest mail if the mailbox holds no such message.
        """
        state = await self._mailboxes.stream(mailbox).state(self._mailboxes.subject(mailbox))
        if not state.subjects:
            self.deliveries.forget(mailbox)
            return []
        limit = min(limit, DELIVERY_MESSAGES)
        async with self._locks[mailbox]:
            attempts = self.deliveries.of(mailbox)
            known = after and issued_for(self._mailboxes.keys, mailbox, after)
            cursor = await self._entry(mailbox, after) if after and known else None
            start, batch = cursor.seq if cursor else 0, []
            if start and not await self._mailboxes.after(mailbox, start):
                return []
            if name_hash is None and not start and (after is not None or attempts.ordinary):
                # A consumer may be refused, deleted, out of reach or not yet known to our server. The leader remains.
                with suppress(StoreError):
                    batch = await self._next_in_order(mailbox, state, limit, max_bytes)
            if batch:
                attempts.forget_before(batch[0].entry)
            else:
                listing = await self._mailboxes.listing(mailbox)
                attempts.keep_only(listing)
                waiting = deliverable(
                    [e for e in listing if e.seq > start], name_hash, self._link.clock.now()
                )
                schedule = attempts if after is None else Attempts()
                batch = await self._chosen(mailbox, waiting, limit, max_bytes, schedule)
            if batch:
                self.deliveries.fetched(mailbox, [mail.entry for mail in batch])
            return batch

    def _take_drain(self, mailbox: str) -> Drain | None:
        """Takes the drain out of the cache. It is put back only after success, so a broken one is never reused."""
        drain = self._drains.pop(mailbox, None)
        return drain if drain and drain.consumer.is_connected else None

    async def _next_in_order(self, mailbox: str, state: State, limit: int, max_bytes: int) -> list[Mail]:
        drain, count = self._take_drain(mailbox), min(limit, *state.subjects.values())
        if drain and not drain.can_give(count, max_bytes):
            await self._spares.give_back(mailbox, drain.consumer)
            drain = None
        if drain is None:
            # Pages from a follower can be purged only if one pull reaches the mailbox's end.
            deep = sum(state.subjects.values()) > count * FOLLOWERS_PAGES
            on_leader = deep and self._vouched.covers(mailbox, state)
            consumer = await self._spares.take(mailbox, state, on_leader=on_leader)
            drain = Drain(self._mailboxes, self._vouched, mailbox, consumer)
        if batch := await drain.next_page(state, count, max_bytes, self.opened):
            self._drains[mailbox] = drain
        else:
            await drain.consumer.close()
        return batch

    async def _chosen(
        self, mailbox: str, waiting: list[Entry], limit: int, max_bytes: int, attempts: Attempts
    ) -> list[Mail]:
        while chosen := _within_bytes(attempts.choose(waiting, limit), max_bytes):
            found = await each(lambda entry: self._mailboxes.find(mailbox, entry.id), chosen)
            if batch := self.opened([stored for _, stored in filter(None, found)]):
                return batch
            gone = {entry.id for entry in chosen}
            waiting = [entry for entry in waiting if entry.id not in gone]
        return []

    def opened(self, messages: Sequence[Stored]) -> list[Mail]:
        """Those of the messages that open and have not expired."""
        batch, now = [], self._link.clock.now()
        for stored in messages:
            try:
                mail = open_mail(self._mailboxes.keys, stored)
            except Unreadable as error:
                self._link.faults.report("opening a stored message", error)
                continue
            if self._mailboxes.corrected(mail.entry).expires > now:
                batch.append(mail)
        return batch

    async def acknowledge(
        self, mailbox: str, message_ids: Sequence[str], by: Evidence = "ack"
    ) -> list[Entry]:
        """Deletes the named messages of this mailbox, and returns them. Other ids are ignored."""
        async with self._locks[mailbox]:
            drain = self._take_drain(mailbox)
            delivered = drain.unacknowledged if drain else {}
            named = set(message_ids)
            keys = self._mailboxes.keys
            unknown = [key for key in named if key not in delivered and issued_for(keys, mailbox, key)]
            found = await each(lambda key: self._entry(mailbox, key), unknown)
            if not all(found):
                # An earlier ack's deletion may have failed halfway. The message would be back after a restart.
                await self._mailboxes.stream(mailbox).check_writes()
                # And so would one that only a short leader lacks.
                await self._mailboxes.stream(mailbox).copies.require_whole_leader()
            entries = [delivered[key][0] for key in named if key in delivered] + list(filter(None, found))
            at_once = drain and drain.gapless and keeps_purges(self._link.streams_version)
            oldest = (
                [delivered[key][0] for key in takewhile(named.__contains__, delivered)] if at_once else []
            )
            if drain and not await drain.acknowledge(named):
                # Before the purge, which would have the server bring the consumer up to date.
                await self._spares.give_back(mailbox, drain.consumer)
                drain = None
            await self._remove(mailbox, entries, "acknowledged", oldest, by)
            if drain:
                self._drains[mailbox] = drain
            self.deliveries.acknowledged(mailbox, entries)
            return entries

    async def _entry(self, mailbox: str, message_id: str) -> Entry | None:
        found = await self._mailboxes.find(mailbox, message_id)
        return found[0] if found else None

    async def purge(self, mailbox: str, entries: list[Entry] | None = None) -> int:
        """An operator's removal of the given messages, or of all. Returns how many."""
        await self._mailboxes.stream(mailbox).copies.require_whole_leader()
        entries = await self._mailboxes.listing(mailbox) if entries is None else entries
        for start in range(0, len(entries), DELIVERY_MESSAGES):
            await self._remove(mailbox, entries[start : start + DELIVERY_MESSAGES], "purged", [])
        return len(entries)

    async def _remove(
        self, mailbox: str, entries: list[Entry], outcome: Outcome, oldest: list[Entry], by: Evidence = "ack"
    ) -> None:
        """`oldest` are those of the entries before which the mailbox holds nothing: one request deletes them all."""
        if not entries:
            return
        # Written first, so that a crash leaves no deletion unaccounted for.
        await self._journal.settle(mailbox, entries, outcome, by)
        stream, through = self._mailboxes.stream(mailbox), 0
        if len(oldest) > 1:
            purged = await stream.delete_through(self._mailboxes.subject(mailbox), oldest[-1].seq)
            # In a damaged block a purge can succeed and delete nothing. Single deletions still work there.
            through = oldest[-1].seq if purged == len(oldest) else 0
        await each(stream.delete, [entry.seq for entry in entries if entry.seq > through])
        self._quota.removed(mailbox, entries)


def deliverable(entries: list[Entry], name_hash: str | None, now: float) -> list[Entry]:
    return [entry for entry in entries if entry.expires > now and name_hash in (None, entry.name_hash)]


def _within_bytes(entries: list[Entry], max_bytes: int) -> list[Entry]:
    total = 0
    for position, entry in enumerate(entries):
        total += entry.size + _FRAMING_BYTES
        if position and total > max_bytes:
            return entries[:position]
    return entries
