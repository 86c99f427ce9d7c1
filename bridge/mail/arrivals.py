"""Following what the mail streams store, by headers alone. Unlike wake-ups, this misses nothing."""

from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from bridge.concurrency import each
from bridge.link.streams import Stored
from bridge.log.record import Entry
from bridge.mail.mailboxes import Mailboxes

_BATCH = 200
# Mail that comes this close together shares a read.
_GATHER_SECONDS = 0.02

Take = Callable[[list[Entry]], Awaitable[None]]


async def last_sequences(mailboxes: Mailboxes) -> list[int]:
    return [state.last_seq for state in await each(lambda stream: stream.state(), mailboxes.shards)]


class Arrivals:
    def __init__(self, mailboxes: Mailboxes, positions: list[int], take: Take) -> None:
        """If `take` raises a store error, it is given the same mail again."""
        self._mailboxes = mailboxes
        self._take = take
        self._taken = list(positions)
        self._tails = [mailboxes.tail(shard, position) for shard, position in enumerate(positions)]

    @property
    def positions(self) -> list[int]:
        """Through which sequence each shard's mail has been taken."""
        return [min(taken, tail.position) for taken, tail in zip(self._taken, self._tails, strict=True)]

    async def follow(self, until: list[int] | None = None) -> None:
        """Outlasts outages. Returns when it has reached `until`, if that is given."""
        async with anyio.create_task_group() as tasks:
            for shard, tail in enumerate(self._tails):
                take, end = partial(self._take_batch, shard), until[shard] if until else None
                tasks.start_soon(tail.follow, take, _BATCH, "following new mail", end)

    async def _take_batch(self, shard: int, batch: list[Stored]) -> None:
        await self._take(self._mailboxes.entries(batch))
        self._taken[shard] = batch[-1].seq
        await anyio.sleep(_GATHER_SECONDS if len(batch) < _BATCH else 0)
