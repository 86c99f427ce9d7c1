"""The pickup service: it decides which mail a wallet gets next, and deletes only what is acknowledged."""

from collections.abc import Sequence
from functools import partial

from bridge.concurrency import Locks, each
from bridge.log.events import Evidence
from bridge.log.journal import Journal, Outcome
from bridge.log.record import Entry, Mail, issued_for
from bridge.mail.mailboxes import Mailboxes
from bridge.mail.quota import Quota
from bridge.mail.reader import DELIVERY_BYTES, Reader
from bridge.mail.redelivery import Attempts, Deliveries

DELIVERY_MESSAGES = 1000


class Pickup:
    def __init__(self, mailboxes: Mailboxes, reader: Reader, journal: Journal, quota: Quota) -> None:
        self._mailboxes = mailboxes
        self._reader = reader
        self._journal = journal
        self._quota = quota
        self._locks = Locks()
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
        state = await self._reader.expected_state(mailbox, limit)
        if state is None or name_hash or not self.deliveries.of(mailbox).ordinary:
            state = await self._mailboxes.stream(mailbox).state(self._mailboxes.subject(mailbox))
        if not state.subjects:
            self._mailboxes.empties(mailbox).found(mailbox, state)
            self.deliveries.forget(mailbox)
            return []
        limit = min(limit, DELIVERY_MESSAGES)
        async with self._locks[mailbox]:
            attempts = self.deliveries.of(mailbox) if after is None else Attempts()
            known = after and issued_for(self._mailboxes.keys, mailbox, after)
            last = await self._entry(mailbox, after) if after and known else None

            def choose(waiting: list[Entry]) -> list[Entry]:
                attempts.keep_only(waiting)
                return attempts.choose([e for e in waiting if name_hash in (None, e.name_hash)], limit)

            behind = last.seq if last else 0
            if in_order := name_hash is None and attempts.ordinary:
                batch = await self._reader.page(mailbox, behind, limit, max_bytes, state=state)
            else:
                batch = await self._reader.picked(mailbox, behind, max_bytes, state, choose)
            if in_order and not last:
                if batch:
                    self.deliveries.of(mailbox).forget_before(batch[0].entry)
                else:
                    # A listing notices, and reports, if damage has taken mail that is still counted.
                    await self._mailboxes.listing(mailbox)
            if batch:
                self.deliveries.fetched(mailbox, [mail.entry for mail in batch])
            return batch

    async def acknowledge(
        self, mailbox: str, message_ids: Sequence[str], by: Evidence = "ack"
    ) -> list[Entry]:
        """Deletes the named messages of this mailbox, and returns them. Other ids are ignored."""
        async with self._locks[mailbox]:
            return await self._acknowledge(mailbox, set(message_ids), by, [])

    async def acknowledge_at(
        self, mailbox: str, sequences: Sequence[int], accepted_by: float, by: Evidence
    ) -> list[Entry]:
        """As `acknowledge`, for the messages at these sequences that were accepted by that time."""
        async with self._locks[mailbox]:
            found = await each(partial(self._mailboxes.entry_at, mailbox), sequences)
            named = [entry for entry in found if entry and entry.accepted <= accepted_by]
            return await self._acknowledge(mailbox, {entry.id for entry in named}, by, named) if named else []

    async def _acknowledge(
        self, mailbox: str, named: set[str], by: Evidence, read: list[Entry]
    ) -> list[Entry]:
        """`read` are named messages that have just been looked up."""
        async with self._reader.acknowledging(mailbox, named) as delivered:
            known = {entry.id: entry for entry in read + delivered.entries}
            others = [
                key for key in named.difference(known) if issued_for(self._mailboxes.keys, mailbox, key)
            ]
            found = await each(partial(self._entry, mailbox), others)
            if not all(found):
                await self._require_absence_to_last(mailbox)
            entries = [*known.values(), *filter(None, found)]
            await self._remove(mailbox, entries, "acknowledged", delivered.oldest, by)
            self.deliveries.acknowledged(mailbox, entries)
            return entries

    async def purge(self, mailbox: str, entries: list[Entry] | None = None) -> int:
        """An operator's removal of the given messages, or of all. Returns how many."""
        await self._require_absence_to_last(mailbox)
        entries = await self._mailboxes.listing(mailbox) if entries is None else entries
        for start in range(0, len(entries), DELIVERY_MESSAGES):
            await self._remove(mailbox, entries[start : start + DELIVERY_MESSAGES], "purged", [])
        return len(entries)

    async def _entry(self, mailbox: str, message_id: str) -> Entry | None:
        found = await self._mailboxes.find(mailbox, message_id)
        return found[0] if found else None

    async def _require_absence_to_last(self, mailbox: str) -> None:
        """Raises if mail that seems gone may come back: a deletion failed halfway, or the leader has lost mail."""
        stream = self._mailboxes.stream(mailbox)
        await stream.check_writes()
        await stream.copies.require_whole_leader()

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
