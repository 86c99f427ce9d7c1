"""Letting the polls that arrive together share one reading of their shard.

A mailbox that was empty when its shard ended at some sequence is empty still, if each later sequence is known to
belong to another mailbox. A sequence that this process has neither stored nor heard of is a *gap*. While there is one,
each poll counts its own mailbox. So a lost wake-up costs a reading, and no poll is wrongly empty.
"""

import asyncio
import time
from dataclasses import dataclass, field

from bridge import timing
from bridge.link.streams import State, Stream

# For each shard, at about 100 bytes each.
_REMEMBERED = 20_000


@dataclass(slots=True)
class _Reading:
    asked: set[str] = field(default_factory=set)
    # Those of them that it shows to be empty.
    empty: set[str] = field(default_factory=set)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Empties:
    """The empty mailboxes of one shard."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        # They hold no mail up to the sequence `_through`, nor any of `_behind_gap`.
        self._mailboxes: set[str] = set()
        self._through = 0
        self._behind_gap: set[int] = set()
        # The connection and the leader's term that this was learnt in.
        self._source = (0, "")
        self._trusted_until = 0.0
        # The reading that polls can still join, because it has not begun.
        self._next: _Reading | None = None

    def stored(self, mailbox: str, seq: int) -> None:
        self._mailboxes.discard(mailbox)
        if seq > self._through and time.monotonic() < self._trusted_until:
            self._behind_gap.add(seq)
            while self._through + 1 in self._behind_gap:
                self._through += 1
                self._behind_gap.remove(self._through)

    def found(self, mailbox: str, state: State) -> None:
        """`state` has just been read, and counts no mail in this mailbox."""
        if self._has_no_gap(state) and len(self._mailboxes) < _REMEMBERED:
            self._mailboxes.add(mailbox)

    async def include(self, mailbox: str) -> bool:
        """Whether a reading that begins after this call shows it to be empty. False also where that is not known."""
        if mailbox not in self._mailboxes or time.monotonic() > self._trusted_until:
            return False
        reading = self._next or _Reading()
        reading.asked.add(mailbox)
        await (reading.ended.wait() if self._next else self._read(reading))
        return mailbox in reading.empty

    async def _read(self, reading: _Reading) -> None:
        self._next = reading
        try:
            await asyncio.sleep(0)  # The other polls of this round of the event loop join it.
            self._next = None
            if self._has_no_gap(await self._stream.state()):
                reading.empty = reading.asked & self._mailboxes
        finally:
            if self._next is reading:
                self._next = None
            reading.ended.set()

    def _has_no_gap(self, state: State) -> bool:
        """Whether the shard ends where the sequences that are accounted for do."""
        source, now = (self._stream.link.session, state.term), time.monotonic()
        if source != self._source or now > self._trusted_until:
            self._mailboxes, self._behind_gap = set(), set()
            self._source, self._through = source, state.last_seq
        if is_whole := state.last_seq == self._through and not self._behind_gap:
            self._trusted_until = now + timing.EMPTY_TRUST_SECONDS
        return is_whole
