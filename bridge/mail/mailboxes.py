"""What a mailbox holds: its count, a listing of its headers, and single records. Answers agree with the leader."""

import asyncio
import math
from collections.abc import Callable, Iterable

from bridge.concurrency import Locks
from bridge.errors import Unreadable
from bridge.link.connection import Link
from bridge.link.consumers import Consumer
from bridge.link.streams import State, Stored, Stream
from bridge.link.tail import Tail
from bridge.log.record import Entry, entry_of, sequence_of
from bridge.mail.coverage import Coverage
from bridge.mail.empties import Empties
from bridge.names import SHARDS, shard_of
from bridge.records import StoreKeys

_LISTING_PAGE = 1000
# Reading this few messages whole is quicker than making a consumer for their headers.
_FEW = 2


def _count(state: State) -> int:
    return sum(state.subjects.values())


class Mailboxes:
    def __init__(self, link: Link, keys: StoreKeys, *, replicated: bool) -> None:
        self.link = link
        self.keys = keys
        self.replicated = replicated
        self.subject = link.names.mail_subject
        self.shards = [Stream(link, link.names.mail_stream(shard)) for shard in range(SHARDS)]
        self.coverages = [Coverage(link) for _ in self.shards]
        self._empties = list(map(Empties, self.shards, self.coverages))
        # NATS cuts off a client that has 64 MB waiting for it, so few bodies may be under way at once.
        self.reading_bodies = asyncio.Semaphore(16)
        # One listing of a mailbox at a time bounds the consumers, and the work, that one account can cause.
        self._listing = Locks()
        # JetStream goes on counting messages that a damaged block has lost. These mailboxes listed fewer.
        self._miscounted: set[str] = set()
        # Called when a mailbox is first found so.
        self.on_miscounted: Callable[[str], None] = lambda _: None

    def stream(self, mailbox: str) -> Stream:
        return self.shards[shard_of(mailbox)]

    def empties(self, mailbox: str) -> Empties:
        return self._empties[shard_of(mailbox)]

    def tail(self, shard: int, position: int = 0, on_break: Callable[[], object] = lambda: None) -> Tail:
        """Of the headers of a shard's mail."""
        subject = self.link.names.subject("mail", str(shard), "*")
        return Tail(self.shards[shard], subject, position, headers_only=True, on_break=on_break)

    async def count(self, mailbox: str) -> int:
        """JetStream's count is exact unless the store is damaged."""
        if mailbox in self._miscounted:
            return len(await self.listing(mailbox))
        return _count(await self._state(mailbox))

    async def _state(self, mailbox: str) -> State:
        return await self.stream(mailbox).state(self.subject(mailbox))

    async def after(self, mailbox: str, seq: int) -> Stored | None:
        async with self.reading_bodies:
            return await self.stream(mailbox).next(self.subject(mailbox), seq + 1)

    async def find(self, mailbox: str, message_id: str) -> tuple[Entry, Stored] | None:
        """The message, if the mailbox still holds the very one that this id was issued for."""
        found = await self._at(mailbox, sequence_of(message_id))
        return found if found and found[0].id == message_id else None

    async def entry_at(self, mailbox: str, seq: int) -> Entry | None:
        found = await self._at(mailbox, seq)
        return found[0] if found else None

    async def _at(self, mailbox: str, seq: int) -> tuple[Entry, Stored] | None:
        async with self.reading_bodies:
            stored = await self.stream(mailbox).at(seq)
        if stored and stored.subject == self.subject(mailbox):
            for entry in self.entries([stored]):
                return entry, stored
        return None

    async def newest(self, mailbox: str) -> Stored | None:
        async with self.reading_bodies:
            return await self.stream(mailbox).last(self.subject(mailbox))

    def corrected(self, entry: Entry) -> Entry:
        """Moves the times of mail that was accepted under a clock which has since been put forward."""
        if lag := self.link.clock.lag(entry.accepted):
            entry.accepted += lag
            entry.expires += lag
        return entry

    def entries(self, messages: Iterable[Stored]) -> list[Entry]:
        found = []
        for stored in messages:
            try:
                found.append(self.corrected(entry_of(self.keys, stored)))
            except Unreadable as error:
                self.link.faults.report("reading a stored message's header", error)
        return found

    async def listing(self, mailbox: str, state: State | None = None) -> list[Entry]:
        """Everything in the mailbox, oldest first. `state` saves counting it again."""
        state, entries = state or await self._state(mailbox), []
        if count := _count(state):
            async with self._listing[mailbox]:
                entries = await self._list(mailbox, state)
        listed = sum(entry.seq <= state.last_seq for entry in entries)
        if listed >= count:
            self._miscounted.discard(mailbox)
        elif mailbox not in self._miscounted:
            # A short listing may mean damage, or only acks during the listing. So count again, and subtract all that
            # the stream has stored since: what remains was there throughout, and must have been listed. The stream's
            # end is read separately and last, because the server reads it before it counts.
            left, end = _count(await self._state(mailbox)), (await self.stream(mailbox).state()).last_seq
            if left - (end - state.last_seq) > listed:
                self._miscounted.add(mailbox)
                self.on_miscounted(mailbox)
        return entries

    async def _list(self, mailbox: str, state: State) -> list[Entry]:
        if _count(state) > _FEW:
            # A consumer that is refused or out of reach must not fail a pickup.
            with self.link.faults.worked_around("listing mail through a consumer"):
                server, entries = await self._headers(mailbox, None)
                if self.replicated and server != state.leader:
                    # A follower may lack new mail, or still hold deleted mail. Add the leader's newest, and list the
                    # leader's copy if the count still differs.
                    entries += await self.walk(mailbox, entries[-1].seq, _FEW) if entries else []
                    if len(entries) != _count(await self._state(mailbox)):
                        _, entries = await self._headers(mailbox, state.leader)
                if entries:
                    return entries
        return await self.walk(mailbox, 0)

    async def _headers(self, mailbox: str, server: str | None) -> tuple[str, list[Entry]]:
        """From this server's copy, or from any. Also names the server."""
        stream, entries = self.stream(mailbox), list[Entry]()
        consumer = await Consumer.create_on(server, stream, self.subject(mailbox), headers_only=True)
        while consumer.pending and (page := await consumer.pull(min(consumer.pending, _LISTING_PAGE))):
            entries += self.entries(page)
        await consumer.close()
        return consumer.server, [] if consumer.spent else entries

    async def walk(self, mailbox: str, seq: int, most: float = math.inf) -> list[Entry]:
        """What lies behind `seq`, read from the leader message by message."""
        entries: list[Entry] = []
        while len(entries) < most and (stored := await self.after(mailbox, seq)):
            entries += self.entries([stored])
            seq = stored.seq
        return entries
