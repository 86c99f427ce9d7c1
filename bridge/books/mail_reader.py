"""Reading the headers of one shard's mail into the books, and reading them again to see what has gone."""

from bridge.books.drafts import Accounting
from bridge.books.index.database import Index
from bridge.books.missing import Missing, held_between
from bridge.books.rechecking_reader import PAGE, RecheckingReader
from bridge.books.removal import Removals
from bridge.books.waiting import Waiting
from bridge.limits import retention_of
from bridge.link.streams import Stored
from bridge.link.tail import Tail
from bridge.log.record import Entry
from bridge.mail.mailboxes import Mailboxes


def header_reader(mailboxes: Mailboxes, shard: int, position: int) -> Tail:
    subject = mailboxes.link.names.subject("mail", str(shard), "*")
    return Tail(mailboxes.shards[shard], subject, position, headers_only=True)


async def read_retention(mailboxes: Mailboxes, index: Index) -> None:
    index.mail.set_retention(retention_of(await mailboxes.shards[0].config()))


class MailReader(RecheckingReader):
    def __init__(
        self, shard: int, mailboxes: Mailboxes, accounting: Accounting, removals: Removals, waiting: Waiting
    ) -> None:
        self.shard = shard
        self.stream = mailboxes.shards[shard]
        # Waiting mail that a recheck did not find, by id.
        self.suspects: dict[str, Missing] = {}
        # On a cluster: the leader's term in which the last recheck of all mail began.
        self.term = ""
        self._mailboxes = mailboxes
        self._accounting = accounting
        self._index = accounting.index
        self._removals = removals
        self._waiting = waiting
        super().__init__(
            header_reader(mailboxes, shard, self._index.read.mail[shard]), header_reader(mailboxes, shard, 0)
        )

    def _take(self, batch: list[Stored]) -> None:
        self._index.read.mail[self.shard] = self.position
        if batch:
            entries = self._mailboxes.entries(batch)
            self._index.mail.note_unreadable(self.shard, batch, entries)
            self.hold(entries)

    def hold(self, entries: list[Entry], *, new: bool = True) -> None:
        """The entries must not be in the index yet."""
        settled = self._accounting.arrived(entries, new=new)
        # Mail that was called lost and turns up is still its wallet's, until it expires.
        lost, clock = self._index.events.lost(entry.id for entry in settled), self._mailboxes.link.clock
        for entry in settled:
            if entry.id not in lost or (entry.expires <= clock.now() and not clock.doubt):
                self._removals.add(entry.mailbox, entry.id)
        if new:
            self._waiting.arrived((entry.mailbox, entry.id, entry.accepted) for entry in entries)

    async def rewind(self, end: int) -> None:
        """The stream has been cut back to `end`."""
        self.suspects |= held_between(self._index, self.shard, end, None)
        self._index.mail.forget_unreadable(self.shard, end, None)
        self._index.read.mail[self.shard] = min(self.position, end)
        await self._reader.move_to(min(self.position, end))

    async def begin_recheck(self) -> None:
        self._recheck_end = self.position
        await self._rechecker.move_to(0)

    async def recheck(self) -> int:
        """Compares the next page of the stream with the index. Returns how many messages it had."""
        after, end = self._rechecker.position, self._recheck_end
        batch = [stored for stored in await self._rechecker.read_towards(end, PAGE) if stored.seq <= end]
        through, entries = min(end, self._rechecker.position), self._mailboxes.entries(batch)
        self._index.mail.forget_unreadable(self.shard, after, through)
        self._index.mail.note_unreadable(self.shard, batch, entries)
        held = held_between(self._index, self.shard, after, through)
        self.hold([entry for entry in entries if not held.pop(entry.id, None)], new=False)
        self.suspects |= held
        self._waiting.arrived(
            (entry.mailbox, entry.id, entry.accepted) for entry in self._accounting.accept_unlogged(entries)
        )
        if not self.rechecking:
            await self._rechecker.close()
        return len(batch)
