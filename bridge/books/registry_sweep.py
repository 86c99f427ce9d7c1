"""Finding the mailboxes that may have lost a route or their account.

Looking up each account's routes would have nats-server load a block of 8 MB for almost every one. So the registry is
read in the order in which it is stored: first the routes, and then the records that say which routes there must be.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from bridge.accounts.cache import RegistryCache
from bridge.accounts.keylists import Keylist
from bridge.accounts.records import Account
from bridge.books.account_reader import mailbox_of
from bridge.books.index.database import Index
from bridge.link.streams import Stored
from bridge.link.tail import Tail

_ROUTES_PAGE = 400
# A keylist can take hundreds of kilobytes.
_RECORDS_PAGE = 100
_MESSAGES_PAGE = 2000


class _NameHashes:
    """A set that takes 8 bytes for each name, where Python's would take 80."""

    def __init__(self) -> None:
        self._buckets: dict[int, bytearray] = defaultdict(bytearray)

    def add(self, name_hash: bytes) -> None:
        self._bucket(name_hash).extend(name_hash[2:10])

    def __contains__(self, name_hash: bytes) -> bool:
        return name_hash[2:10] in self._bucket(name_hash)

    def _bucket(self, name_hash: bytes) -> bytearray:
        return self._buckets[int.from_bytes(name_hash[:2]) >> 4]


class RegistrySweep:
    """One pass over the registry, up to the sequence `end`. What changes meanwhile may be suspected wrongly."""

    def __init__(self, records: RegistryCache, index: Index, end: int) -> None:
        self._records = records
        self._index = index
        self._end = end
        self._routed = _NameHashes()
        self._routes = Tail(records.stream, records.root + "route.*", headers_only=True)
        self._lists: deque[tuple[Tail, Callable[[Stored], Iterable[bytes]]]] = deque(
            [
                (Tail(records.stream, records.root + "account.*"), self._owner),
                (Tail(records.stream, records.root + "keylist.*"), self._registered),
            ]
        )
        # The last mailbox whose account was looked for in the index, or None when all have been.
        self._mailbox: str | None = ""

    @property
    def finished(self) -> bool:
        return self._mailbox is None

    async def close(self) -> None:
        for reader in (self._routes, *(reader for reader, _ in self._lists)):
            await reader.close()

    async def next_suspects(self) -> list[str]:
        """Reads one page. After an error, the next call carries on."""
        if self._routes.position < self._end:
            await self._read_routes()
        elif self._lists:
            return await self._read_lists()
        elif self._mailbox is not None:
            unowned, self._mailbox = self._index.unowned_after(self._mailbox, _MESSAGES_PAGE)
            return unowned
        return []

    async def _page(self, reader: Tail, count: int) -> list[Stored]:
        page = await reader.read_towards(self._end, count)
        if reader.position >= self._end:
            await reader.close()
        return page

    async def _read_routes(self) -> None:
        for stored in await self._page(self._routes, _ROUTES_PAGE):
            with suppress(ValueError):  # Not a route of ours.
                self._routed.add(bytes.fromhex(stored.subject.rpartition(".")[2]))

    async def _read_lists(self) -> list[str]:
        (reader, names_in), suspects = self._lists[0], []
        for stored in await self._page(reader, _RECORDS_PAGE):
            with self._records.link.faults.reported("reading an account"):
                if not all(name in self._routed for name in names_in(stored)):
                    suspects.append(mailbox_of(stored))
        if reader.position >= self._end:
            self._lists.popleft()
        return suspects

    def _owner(self, stored: Stored) -> list[bytes]:
        account = self._records.open(stored, Account)
        return [] if account.removed else [bytes.fromhex(account.owner)]

    def _registered(self, stored: Stored) -> list[bytes]:
        return self._records.open(stored, Keylist).registered
