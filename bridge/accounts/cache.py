"""The registry's records, read from the leader and cached so that no node acts on a withdrawn one.

A node trusts its cache only for `TRUST_SECONDS` after it last read the registry's changes. Whoever
withdraws something waits that long before confirming it, so by then it holds on every node.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio

from bridge.errors import Conflict
from bridge.link.connection import Link
from bridge.link.consumers import Cursor
from bridge.link.streams import Stored, Stream
from bridge.records import StoreKeys

TRUST_SECONDS = 0.25
RACE_TRIES = 8
_PAGE = 100
_CACHED_RECORDS = 400_000
_CHANGES_PER_CHECK = 200

T = TypeVar("T")


class RegistryCache:
    """Keys are subjects without their common beginning, such as `account.<mailbox>`."""

    def __init__(self, link: Link, keys: StoreKeys) -> None:
        self.stream = Stream(link, link.names.stream("REGISTRY"))
        self.root = link.names.subject("registry", "")
        self.link = link
        self._keys = keys
        self._cache: OrderedDict[str, Any] = OrderedDict()
        self._evictions = 0
        self._position = 0
        # The sequences beyond that position which this process wrote, and so need not read.
        self._own: set[int] = set()
        self._generation = 0
        self._checked_at = float("-inf")
        self._stale = asyncio.Event()

    def open(self, stored: Stored, shape: type[T]) -> T:
        return self._keys.open(stored.data, stored.subject.removeprefix(self.root), shape)

    async def read(self, key: str, shape: type[T]) -> tuple[T | None, int]:
        """The record as it is now, and its revision."""
        stored = await self.stream.last(self.root + key)
        return (self.open(stored, shape), stored.seq) if stored else (None, 0)

    def at_hand(self, key: str, shape: type[T]) -> T | None:
        """The record, if it is cached and the cache can be trusted."""
        age = time.monotonic() - self._checked_at
        if age > TRUST_SECONDS / 2:
            self._stale.set()
        trusted = age < TRUST_SECONDS and self._generation == self.link.generation
        value: T | None = self._cache.get(key) if trusted else None
        if value is not None:
            self._cache.move_to_end(key)
        return value

    async def cached(self, key: str, shape: type[T], *, fresh: bool = False) -> T | None:
        """A missing record is never cached, so a new one is seen at once."""
        if (value := self.at_hand(key, shape)) is not None and not fresh:
            return value
        evictions = self._evictions
        value, _ = await self.read(key, shape)
        # An eviction in between may have been meant for the very record that was read.
        if value is not None and evictions == self._evictions:
            self._keep(key, value)
        return value

    def _keep(self, key: str, value: object) -> None:
        self._cache[key] = value
        if len(self._cache) > _CACHED_RECORDS:
            self._cache.popitem(last=False)

    async def write(self, key: str, value: object, revision: int, cache_as: type | None = None) -> int:
        """Raises Conflict unless the record still has this revision. `cache_as` is its shape for `cached`."""
        sealed = self._keys.seal(value, key)
        try:
            seq = await self.stream.replace(self.root + key, sealed, revision)
        finally:
            self._evict(key)
        # If a later change is known already, it may have been to this record.
        if cache_as and seq > max(self._own, default=self._position):
            self._keep(key, self._keys.open(sealed, key, cache_as))
        if len(self._own) < _CHANGES_PER_CHECK:
            self._own.add(seq)
        self._move_to(self._position)
        return seq

    def _move_to(self, position: int) -> None:
        while position + 1 in self._own:
            position += 1
        self._position, self._own = position, {seq for seq in self._own if seq > position}

    async def change(self, key: str, shape: type[T], edit: Callable[[T | None], T | None]) -> T | None:
        """Writes what `edit` makes of the record, again if another writer was first. None leaves it as it is."""
        for _ in range(RACE_TRIES):
            value, revision = await self.read(key, shape)
            if (edited := edit(value)) is None or edited == value:
                return edited
            with suppress(Conflict):
                await self.write(key, edited, revision)
                return edited
        raise Conflict("a record kept changing")

    async def delete(self, pattern: str) -> None:
        """Deletes the records whose keys match. Other nodes may go on using what they have cached of them."""
        position = 0
        while stored := await self.stream.next(self.root + pattern, position + 1):
            await self.stream.delete(position := stored.seq)

    async def pages(self, pattern: str) -> AsyncIterator[list[Stored]]:
        """The records whose keys match, as far as they were there at the start."""
        cursor, end = Cursor(self.stream, self.root + pattern), (await self.stream.state()).last_seq
        # The leader says when the end is reached, since the cursor may stand on a replica that lags.
        while (
            following := await self.stream.next(self.root + pattern, cursor.position + 1)
        ) and following.seq <= end:
            if page := await cursor.read(_PAGE):
                yield list(page)
            else:
                await anyio.sleep(0.1)
        await cursor.close()

    async def spread(self) -> None:
        """Returns when every node has dropped what it cached before this call."""
        await anyio.sleep(TRUST_SECONDS * 1.1)

    def _evict(self, key: str) -> None:
        self._evictions += 1
        self._cache.pop(key, None)

    async def run(self) -> None:
        while True:
            await self._stale.wait()
            with self.link.faults.reported("following the registry"):
                await self._check()
            self._stale.clear()

    async def _check(self) -> None:
        generation = self.link.generation
        if generation == self._generation:
            for _ in range(_CHANGES_PER_CHECK):
                asked_at = time.monotonic()
                change = await self.stream.next(self.root + ">", self._position + 1)
                if change is None:
                    self._checked_at = asked_at
                    return
                if change.seq not in self._own:
                    self._evict(change.subject.removeprefix(self.root))
                self._move_to(max(self._position, change.seq))
        # Too far behind, or connected anew to a store that may have been restored: start again.
        asked_at = time.monotonic()
        self._position = (await self.stream.state()).last_seq
        self._evictions += 1
        self._cache.clear()
        self._own.clear()
        self._generation, self._checked_at = generation, asked_at
