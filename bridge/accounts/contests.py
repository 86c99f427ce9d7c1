"""Who has asked for a name that another account holds. One record of bounded size has it all, for the operator."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import replace

from bridge.accounts.cache import RegistryCache
from bridge.records import Unknown

CONTESTS_MAX = 200
KEPT_SECONDS = 30 * 86_400
# Asking again within this time writes nothing.
_NOTED_SECONDS = 60
_KEY = "operator.contests"


class Contest(msgspec.Struct, frozen=True):
    name_hash: str
    # Mailboxes. A wallet that asks by enrolling with the name has none yet.
    holder: str
    asker: str | None
    first: float
    last: float


class _Contests(msgspec.Struct, frozen=True):
    # The one that was asked for longest ago comes first.
    contests: list[Contest] = []
    unknown: Unknown = {}


def _trimmed(contests: list[Contest]) -> list[Contest]:
    """The accounts that are in the most contests lose their oldest, so a flood pushes out its own."""
    involved = Counter(mailbox for one in contests for mailbox in (one.holder, one.asker) if mailbox)
    while len(contests) > CONTESTS_MAX:
        weights = [involved[one.holder] + involved[one.asker or ""] for one in contests]
        dropped = contests.pop(weights.index(max(weights)))
        involved.subtract(filter(None, (dropped.holder, dropped.asker)))
    return contests


class Contests:
    def __init__(self, records: RegistryCache) -> None:
        self._records = records
        self._clock = records.link.clock
        self._writing = asyncio.Lock()

    def _recent(self, record: _Contests | None) -> list[Contest]:
        since = self._clock.now() - KEPT_SECONDS
        return [contest for contest in (record.contests if record else ()) if contest.last > since]

    async def recent(self) -> list[Contest]:
        """The latest first. A name may have changed hands since."""
        return self._recent((await self._records.read(_KEY, _Contests))[0])[::-1]

    async def note(self, holders: Mapping[str, str], asker: str | None) -> None:
        """`holders` has a mailbox for each name's hash. It never fails, since the asker is refused either way."""
        now = self._clock.now()

        def noted(record: _Contests | None) -> _Contests:
            known = {(one.name_hash, one.holder, one.asker): one for one in self._recent(record)}
            for name_hash, holder in holders.items():
                earlier = known.get(key := (name_hash, holder, asker))
                if not earlier or abs(now - earlier.last) >= _NOTED_SECONDS:
                    known.pop(key, None)
                    known[key] = Contest(*key, earlier.first if earlier else now, now)
            return replace(record or _Contests(), contests=_trimmed(list(known.values())))

        with self._records.link.faults.reported("noting a contested name"):
            async with self._writing:
                await self._records.change(_KEY, _Contests, noted)

    async def forget(self, settled: Callable[[Contest], bool]) -> None:
        def without(record: _Contests | None) -> _Contests | None:
            return record and replace(record, contests=[one for one in record.contests if not settled(one)])

        async with self._writing:
            await self._records.change(_KEY, _Contests, without)
