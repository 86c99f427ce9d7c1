"""Sharing a process's time between clients, so that none can keep the others waiting.

All work for a client is timed. For each second that it takes, its further work waits another second. Its work
is delayed and never refused, so any number of wallets behind one address can still drain.
"""

import asyncio
import types
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import lru_cache
from time import perf_counter
from typing import Any, TypeVar, TypeVarTuple

from mediator.config.shared import LARGE_ENVELOPES_AT_ONCE, PAUSE_SECONDS

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Envelopes up to this size are left out of the limits on memory, so that uploads cannot keep wallets from collecting.
SMALL_BYTES = 64 * 1024
# How long a client that has been idle may work before it has to pause.
_BURST_SECONDS = 0.01
# The dear part of a request may come late, such as packing a large delivery. So a client with this many
# requests under way begins further ones only at intervals.
_AT_ONCE = 16
_INTERVAL_SECONDS = 0.01
_REMEMBERED_CLIENTS = 10_000


class Share:
    """What one client is using of this process."""

    __slots__ = (
        "_ready_at",
        "_running",
        "_timer",
        "_waiting",
        "claimed_bytes",
        "frames",
        "held_bytes",
        "large_envelopes",
        "limited",
        "requests",
        "unread_bytes",
    )

    def __init__(self, *, limited: bool) -> None:
        # Its requests that wait or run, and the bytes of its large envelopes that are in memory.
        self.requests = 0
        self.held_bytes = 0
        # Its part of the memory going out: see `outgoing.py`.
        self.claimed_bytes = 0
        self.unread_bytes = 0
        # Its slots for frames, from its first frame on.
        self.frames: asyncio.Semaphore | None = None
        # Held by each of its large envelopes while that is opened and stored.
        self.large_envelopes = asyncio.Semaphore(LARGE_ENVELOPES_AT_ONCE)
        self.limited = limited
        self._running = 0
        self._ready_at = 0.0
        self._waiting: deque[Callable[[], object]] = deque()
        self._timer: asyncio.Handle | None = None

    def spend(self, began: float) -> None:
        """Charges the time since `began`, a reading of `perf_counter`."""
        if self.limited:
            taken = (1 + PAUSE_SECONDS) * (perf_counter() - began)
            self._ready_at = max(self._ready_at, began - _BURST_SECONDS) + taken

    def timed(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Charges the time that `work` runs, and not the time that it waits."""
        return _timed(self, work) if self.limited else work

    @property
    def must_wait(self) -> bool:
        return bool(self._waiting) or self._ready_at > perf_counter()

    def in_turn(self, proceed: Callable[[], object]) -> None:
        """Calls `proceed` after what already waits, and after the client's pause."""
        self._waiting.append(proceed)
        self._timer = self._timer or asyncio.get_running_loop().call_later(_INTERVAL_SECONDS / 10, self._next)

    async def turn(self) -> None:
        if self.must_wait or self._crowded:
            mine: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self.in_turn(lambda: None if mine.done() else mine.set_result(None))
            await mine

    async def run(self, request: Callable[[*Arguments], Awaitable[T]], *arguments: *Arguments) -> T:
        if self.limited:
            await self.turn()
        self._running += 1
        try:
            return await request(*arguments)
        finally:
            self._running -= 1
            # Fewer than `_AT_ONCE` run again, so the next request need not wait out its interval.
            if self._timer and self._running == _AT_ONCE - 1:
                self._timer.cancel()
                self._timer = asyncio.get_running_loop().call_soon(self._next)

    @property
    def _crowded(self) -> bool:
        return self.limited and self._running >= _AT_ONCE

    def _next(self) -> None:
        """Lets one piece of work go ahead in each round of the event loop, so that the others' comes between."""
        loop = asyncio.get_running_loop()
        try:
            if self._waiting and self._ready_at <= perf_counter():
                self._waiting.popleft()()
        finally:
            pause = max(self._ready_at - perf_counter(), _INTERVAL_SECONDS * self._crowded)
            if not self._waiting:
                self._timer = None
            else:
                self._timer = loop.call_later(pause, self._next) if pause > 0 else loop.call_soon(self._next)


@types.coroutine
def _timed(share: Share, work: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Runs the coroutine step by step, as `await` would, and charges the share for the time of each step."""
    resume: Callable[[Any], Any] = work.send
    given = None
    while True:
        began = perf_counter()
        try:
            awaited = resume(given)
        except StopIteration as finished:
            result: T = finished.value
            return result
        finally:
            share.spend(began)
        try:
            resume, given = work.send, (yield awaited)
        except BaseException as error:
            resume, given = work.throw, error


class Shares:
    def __init__(self, *, limited: bool) -> None:
        self.limited = limited
        self._share_of = lru_cache(_REMEMBERED_CLIENTS)(lambda _client: Share(limited=limited))

    def __getitem__(self, client: str | None) -> Share:
        return self._share_of(client)
