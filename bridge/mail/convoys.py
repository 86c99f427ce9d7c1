"""Sending a shard's writes together. Replicas sync once for all that reaches one stream at the same moment.

Under load, writes to eight shards would otherwise arrive one by one, and each would cost a sync on every replica. While
few writes are under way, none waits.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

# Further writes wait while so many are under way, but never longer than this.
_UNDER_WAY = 4
_LONGEST_WAIT_SECONDS = 0.015


class Convoys:
    def __init__(self) -> None:
        self._under_way = 0
        # By shard, the one that has waited longest first.
        self._forming: dict[int, tuple[list[asyncio.Future[None]], asyncio.TimerHandle]] = {}

    async def send(self, shard: int, write: Callable[[], Awaitable[T]]) -> T:
        await self._join(shard)
        try:
            return await write()
        finally:
            self._leave()

    async def _join(self, shard: int) -> None:
        if self._under_way < _UNDER_WAY:
            self._under_way += 1
            return
        loop = asyncio.get_running_loop()
        if shard not in self._forming:
            self._forming[shard] = [], loop.call_later(_LONGEST_WAIT_SECONDS, self._release, shard)
        self._forming[shard][0].append(turn := loop.create_future())
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._leave()
            raise

    def _leave(self) -> None:
        self._under_way -= 1
        while self._forming and self._under_way < _UNDER_WAY:
            self._release(next(iter(self._forming)))

    def _release(self, shard: int) -> None:
        turns, timer = self._forming.pop(shard)
        timer.cancel()
        for turn in turns:
            if not turn.cancelled():
                self._under_way += 1
                turn.set_result(None)
