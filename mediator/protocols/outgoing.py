"""The memory that answers take on their way out: mail that is being read and packed, and bytes that wait to be written.

Mail needs a *claim* on it. Large mail gets only half of the room, so that it cannot keep small mail waiting. As
unread bytes pile up, batches shrink, and then mail waits. The edge cuts off connections to keep the cap itself.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from mediator.config.shared import BYTES_OUT
from mediator.protocols.shares import SMALL_BYTES, Share

# A batch takes at most this part of the room that unread bytes have left.
_BATCH_PART = 4


class _Waiter(NamedTuple):
    claim: "Claim"
    size: Callable[[], int]
    granted: asyncio.Future[None]


def _part(share: Share) -> int:
    return BYTES_OUT.part if share.limited else BYTES_OUT.whole


class Outgoing:
    def __init__(self) -> None:
        self._claimed = 0
        self._unread = 0
        # A queue for each client, of small mail and of large. The client that was served last comes last.
        self._waiting: dict[bool, dict[Share, deque[_Waiter]]] = {False: {}, True: {}}

    def batch_bytes(self, share: Share, wanted: int) -> int:
        free = min(BYTES_OUT.whole // 2 - self._unread, _part(share) // 2 - share.unread_bytes)
        return min(wanted, max(SMALL_BYTES, free // _BATCH_PART))

    def note_unread(self, share: Share, change: int) -> None:
        self._unread += change
        share.unread_bytes += change
        if change < 0:
            self._grant()

    def note_claimed(self, share: Share, change: int) -> None:
        self._claimed += change
        share.claimed_bytes += change
        if change < 0:
            self._grant()

    @property
    def is_overfull(self) -> bool:
        return self._unread > BYTES_OUT.whole

    def is_over_its_part(self, share: Share) -> bool:
        return share.unread_bytes > _part(share)

    def keeps_mail_waiting(self, share: Share) -> bool:
        """Whether mail waits for room that this client's bytes take."""
        short = not self._fits_in_all(BYTES_OUT.whole // 64)
        return any(share in queues or (short and queues) for queues in self._waiting.values())

    def has_room(self, share: Share, size: int) -> bool:
        """For a newcomer, which does not overtake its own client's mail."""
        return share not in self._waiting[size > SMALL_BYTES] and self._fits(share, size)

    def queue(self, claim: "Claim", size: Callable[[], int]) -> asyncio.Future[None]:
        waiter = _Waiter(claim, size, asyncio.get_running_loop().create_future())
        self._waiting[size() > SMALL_BYTES].setdefault(claim.share, deque()).append(waiter)
        return waiter.granted

    def _fits_in_all(self, size: int) -> bool:
        return self._claimed + self._unread + size <= BYTES_OUT.whole // (1 + (size > SMALL_BYTES))

    def _fits(self, share: Share, size: int) -> bool:
        taken = share.claimed_bytes + share.unread_bytes
        return taken + size <= _part(share) // (1 + (size > SMALL_BYTES)) and self._fits_in_all(size)

    def _grant(self) -> None:
        for queues in self._waiting.values():
            if not queues:
                continue
            turns = deque(queues)
            while turns:
                claim, size, granted = (queue := queues[share := turns.popleft()])[0]
                if not granted.done():
                    if not self._fits_in_all(needed := size()):
                        break
                    if not self._fits(share, needed):
                        continue
                    claim.resize(needed)
                    granted.set_result(None)
                queue.popleft()
                del queues[share]
                if queue:
                    queues[share] = queue
                    turns.append(share)


class Claim:
    """Room for one delivery. Its holder releases it when done, also after a wait that was cancelled."""

    __slots__ = ("_outgoing", "share", "size")

    def __init__(self, outgoing: Outgoing, share: Share) -> None:
        self._outgoing = outgoing
        self.share = share
        self.size = 0

    def resize(self, size: int) -> None:
        change, self.size = size - self.size, size
        self._outgoing.note_claimed(self.share, change)

    def release(self) -> None:
        self.resize(0)

    def turn(self) -> Awaitable[None]:
        return self.share.turn()

    def take_now(self, size: int) -> bool:
        if fits := self._outgoing.has_room(self.share, size):
            self.resize(size)
        return fits

    async def take(self, size: Callable[[], int]) -> None:
        """`size` is asked again after a wait, since a batch may have to be smaller by then."""
        self.release()
        if not self.take_now(size()):
            await self._outgoing.queue(self, size)
