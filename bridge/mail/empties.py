"""Letting the polls that arrive together share one reading of their shard.

A mailbox that was empty when its shard ended at some sequence is empty still, if each later sequence is known to
belong to another mailbox. While the shard's `Coverage` has a gap, each poll counts its own mailbox. So a lost wake-up
costs a reading, and no poll is wrongly empty.
"""

import asyncio
from dataclasses import dataclass, field

from bridge.link.streams import State, Stream
from bridge.mail.coverage import Coverage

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

    def __init__(self, stream: Stream, coverage: Coverage) -> None:
        self._stream = stream
        self._coverage = coverage
        # They hold no mail of the covered sequences, unless there have been more doubts since.
        self._mailboxes: set[str] = set()
        self._doubts = coverage.doubts
        # The reading that polls can still join, because it has not begun.
        self._next: _Reading | None = None

    def stored(self, mailbox: str, seq: int) -> None:
        self._mailboxes.discard(mailbox)
        self._coverage.add(seq)

    def found(self, mailbox: str, state: State) -> None:
        """`state` has just been read, and counts no mail in this mailbox."""
        if self._has_no_gap(state) and len(self._mailboxes) < _REMEMBERED:
            self._mailboxes.add(mailbox)

    async def include(self, mailbox: str) -> bool:
        """Whether a reading that begins after this call shows it to be empty. False also where that is not known."""
        if mailbox not in self._mailboxes or not self._coverage.is_recent:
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
        matches = self._coverage.matches(state)
        if self._doubts != self._coverage.doubts:
            self._mailboxes, self._doubts = set(), self._coverage.doubts
        return matches
