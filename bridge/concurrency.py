"""Small tools for work that runs side by side."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import anyio
from cachetools import TTLCache

A = TypeVar("A")
T = TypeVar("T")

# A timer may fire this much early, which must not make one beat count twice.
_EARLY_SECONDS = 0.005


def to_next_beat(seconds: float) -> float:
    """The time until the clock is next at a multiple of `seconds`."""
    return seconds - (time.monotonic() + _EARLY_SECONDS) % seconds + _EARLY_SECONDS


async def beat(seconds: float) -> None:
    """The pause of a job that repeats. All such jobs wake together, since waking costs more than most of them do."""
    await asyncio.sleep(to_next_beat(seconds))


class Locks:
    """One lock per key, kept only while someone holds or awaits it."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def __contains__(self, key: str) -> bool:
        return key in self._locks

    def __getitem__(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())


class OnceAMinute:
    """Keeps a trouble that lasts from filling the log."""

    def __init__(self) -> None:
        self._told: TTLCache[Hashable, bool] = TTLCache(1000, 60)

    def is_due(self, subject: Hashable = None) -> bool:
        if due := subject not in self._told:
            self._told[subject] = True
        return due


async def each(work: Callable[[A], Awaitable[T]], items: Sequence[A], width: int = 16) -> list[T]:
    """Runs `work` on the items, `width` at a time. The first error is raised as it is, once its round ends."""
    if len(items) == 1:
        return [await work(items[0])]
    results = []
    for start in range(0, len(items), width):
        for result in await asyncio.gather(*map(work, items[start : start + width]), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results


@asynccontextmanager
async def background(*jobs: Callable[[], Coroutine[Any, Any, object]]) -> AsyncIterator[None]:
    """Runs the jobs beside the block, and cancels them when it ends. A lone error is raised as it is."""
    try:
        async with anyio.create_task_group() as tasks:
            for job in jobs:
                tasks.start_soon(job)
            yield
            tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        raise group.exceptions[0] from group.exceptions[0].__cause__
