"""Reading the registry's accounts into the index, and reading them again to see which records have gone."""

from bridge.accounts.cache import RegistryCache
from bridge.accounts.records import Account
from bridge.books.index.database import Index
from bridge.books.rechecking_reader import PAGE, RecheckingReader
from bridge.link.streams import Stored
from bridge.link.tail import Tail


def mailbox_of(stored: Stored) -> str:
    return stored.subject.rpartition(".")[2]


class AccountReader(RecheckingReader):
    def __init__(self, records: RegistryCache, index: Index) -> None:
        self._records = records
        self._index = index
        subject = records.root + "account.*"
        super().__init__(Tail(records.stream, subject, index.read.registry), Tail(records.stream, subject))

    async def resume(self) -> None:
        if self._reader.position != self._index.read.registry:
            await self._reader.move_to(self._index.read.registry)

    def _take(self, batch: list[Stored]) -> None:
        self._index.read.registry = self._reader.position
        for stored in batch:
            self._index.set_record(mailbox_of(stored), stored.seq)
            with self._records.link.faults.reported("reading an account"):
                self._index.set_account(mailbox_of(stored), self._records.open(stored, Account))

    async def begin_recheck(self) -> None:
        self._recheck_end = max(self._recheck_end * self.rechecking, self._reader.position)
        await self._rechecker.move_to(0)

    async def rewind(self, end: int) -> None:
        """The stream has been cut back to `end`."""
        await self.begin_recheck()
        await self._reader.move_to(min(self._reader.position, end))
        self._take([])

    async def recheck(self) -> None:
        """Compares the next page of the stream with the index. The leader settles every difference."""
        after = self._rechecker.position
        batch = await self._rechecker.read_towards(self._recheck_end, PAGE)
        try:
            found = {(mailbox_of(stored), stored.seq) for stored in batch}
            for mailbox, _ in found ^ self._index.records_between(after, self._rechecker.position):
                if stored := await self._records.stream.last(f"{self._records.root}account.{mailbox}"):
                    self._take([stored])
                else:
                    self._index.drop_record(mailbox)
        except BaseException:
            await self._rechecker.move_to(after)
            raise
        if not self.rechecking:
            await self._rechecker.close()
