"""The registry's records, read from the leader and cached so that no node acts on a withdrawn one.

A node trusts its cache only for a moment after it last read the registry's changes. Whoever
withdraws something waits that long before confirming it, so by then it holds on every node.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import msgspec

from bridge import timing
from bridge.errors import Conflict, StoreFull
from bridge.limits import REGISTRY_RESERVE
from bridge.link.connection import Link
from bridge.link.streams import Stored, Stream
from bridge.link.tail import Tail
from bridge.records import StoreKeys
from bridge.room import Room

RACE_TRIES = 8
_PAGE = 100
_CACHED_RECORDS = 400_000
_CHANGES_PER_CHECK = 200

T = TypeVar("T")


def _without_defaults(record: msgspec.Struct) -> dict[str, Any]:
    fields = {
        field.encode_name: value
        for field in msgspec.structs.fields(record)
        if (value := getattr(record, field.name)) != field.default
    }
    return {**fields.pop("unknown", {}), **fields}


class RegistryCache:
    """Keys are subjects without their common beginning, such as `account.<mailbox>`."""

    def __init__(self, link: Link, keys: StoreKeys, capacity: int = 2**62) -> None:
        self.stream = Stream(link, link.names.stream("REGISTRY"))
        self.room = Room(self.stream, capacity, "registry", of_records=True, reserve=REGISTRY_RESERVE)
        self.root = link.names.subject("registry", "")
        self.link = link
        self._keys = keys
        self._cache: OrderedDict[str, Any] = OrderedDict()
        # The reads under way, by key. An eviction takes them out, since they may be out of date when they end.
        self._reads: dict[str, set[object]] = {}
        self._changes = self.tail(">")
        # The sequences ahead of `_changes` that this process wrote itself, and so need not read.
        self._own: set[int] = set()
        # When the cache was last known to have missed no change, by the monotonic clock.
        self.checked_at = float("-inf")
        self._stale = asyncio.Event()

    def open(self, stored: Stored, shape: type[T]) -> T:
        return self._keys.open(stored.data, stored.subject.removeprefix(self.root), shape)

    async def read(self, key: str, shape: type[T]) -> tuple[T | None, int]:
        """The record as it is now, and its revision."""
        stored = await self.stream.last(self.root + key)
        return (self.open(stored, shape), stored.seq) if stored else (None, 0)

    def at_hand(self, key: str, shape: type[T]) -> T | None:
        """The record, if it is cached and the cache can be trusted."""
        age = time.monotonic() - self.checked_at
        if age > timing.CACHE_TRUST_SECONDS / 2:
            self._stale.set()
        trusted = age < timing.CACHE_TRUST_SECONDS and self._changes.is_unbroken
        value: T | None = self._cache.get(key) if trusted else None
        if value is not None:
            self._cache.move_to_end(key)
        return value

    async def cached(self, key: str, shape: type[T], *, fresh: bool = False) -> T | None:
        """A missing record is never cached, so a new one is seen at once."""
        if (value := self.at_hand(key, shape)) is not None and not fresh:
            return value
        reads = self._reads.setdefault(key, set())
        reads.add(this := object())
        try:
            value, _ = await self.read(key, shape)
        finally:
            reads.remove(this)
            if (is_current := self._reads.get(key) is reads) and not reads:
                del self._reads[key]
        if value is not None and is_current:
            self._keep(key, value)
        return value

    def _keep(self, key: str, value: object) -> None:
        self._cache[key] = value
        if len(self._cache) > _CACHED_RECORDS:
            self._cache.popitem(last=False)

    async def write(self, key: str, value: object, revision: int, cache_as: type | None = None) -> int:
        """Raises Conflict unless the record still has this revision. `cache_as` is its shape for `cached`."""
        sealed = self._keys.seal(value, key)
        async with self.room.for_record(self.root + key, sealed):
            try:
                seq = await self._replace(key, value, sealed, revision)
            finally:
                self._evict(key)
        # Not cached if a later write is known already, since that may have changed this record again.
        if cache_as and seq > max(self._own, default=self._changes.position):
            self._keep(key, self._keys.open(sealed, key, cache_as))
        if len(self._own) < _CHANGES_PER_CHECK:
            self._own.add(seq)
        self._skip_own()
        return seq

    async def _replace(self, key: str, value: object, sealed: bytes, revision: int) -> int:
        with suppress(StoreFull):
            return await self.stream.replace(self.root + key, sealed, revision)
        # A single server that is full to the last byte still takes a record which is shorter than the one it replaces.
        if revision and isinstance(value, msgspec.Struct):
            with suppress(StoreFull):
                short = self._keys.seal(_without_defaults(value), key)
                return await self.stream.replace(self.root + key, short, revision)
        raise StoreFull("the registry is full. Remove an account, or raise REGISTRY_MAX_BYTES")

    def _skip_own(self) -> None:
        while self._changes.position + 1 in self._own:
            self._changes.position += 1
        self._own = {seq for seq in self._own if seq > self._changes.position}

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

    async def create(self, key: str, value: object, cache_as: type | None = None) -> bool:
        """Writes a record that is most likely new, which saves `change` its read. False if it was not written."""
        with suppress(Conflict, StoreFull):
            await self.write(key, value, 0, cache_as)
            return True
        return False

    async def delete(self, pattern: str) -> None:
        """Deletes the records whose keys match. Other nodes may go on using what they have cached of them."""
        position = 0
        while stored := await self.stream.next(self.root + pattern, position + 1):
            await self.stream.delete(position := stored.seq)

    def tail(self, pattern: str, position: int = 0, *, headers_only: bool = False) -> Tail:
        """Of the records whose keys match."""
        return Tail(self.stream, self.root + pattern, position, headers_only=headers_only)

    def pages(self, pattern: str) -> AsyncIterator[list[Stored]]:
        """The records whose keys match, at least as far as they were there at the start."""
        return self.tail(pattern).pages(_PAGE)

    async def spread(self) -> None:
        """Returns when every node has dropped what it cached before this call."""
        await anyio.sleep(timing.CACHE_SPREAD_SECONDS)

    def _evict(self, key: str) -> None:
        self._reads.pop(key, None)
        self._cache.pop(key, None)

    async def run(self) -> None:
        while True:
            await self._stale.wait()
            with self.link.faults.reported("following the registry"):
                await self._check()
            self._stale.clear()

    async def _check(self) -> None:
        for _ in range(_CHANGES_PER_CHECK):
            asked_at = time.monotonic()
            if not self._changes.is_unbroken:
                break
            if (change := await self._changes.next()) is None:
                self.checked_at = asked_at
                return
            if change.seq not in self._own:
                self._evict(change.subject.removeprefix(self.root))
            self._skip_own()
        # Too far behind, or connected anew to a store that may have been restored: start again.
        asked_at = time.monotonic()
        self._changes = await self.tail(">").from_now()
        self._reads.clear()
        self._cache.clear()
        self._own.clear()
        self.checked_at = asked_at
