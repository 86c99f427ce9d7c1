"""Whether this process knows whose all the new mail of a shard is.

It knows that of each sequence that it has stored itself, or has heard of in a wake-up. Any other is a *gap*. Live
delivery and shared polls both rest on there being none.
"""

import math
import time

from bridge import timing
from bridge.link.connection import Link
from bridge.link.streams import State

# Beyond this many, a sequence is one more gap.
_BEHIND_GAP = 4096


class Coverage:
    def __init__(self, link: Link) -> None:
        # Counts up whenever what was learnt about the shard may no longer hold.
        self.doubts = 0
        # Set when a gap has lasted and is given up on. Its mail may be anyone's.
        self.has_skipped = False
        self._link = link
        self._through = 0
        self._behind_gap: set[int] = set()
        # The connection and the leader's term of the last reading.
        self._source = (0, "")
        # Both the coverage and the shard must reach this sequence by that time.
        self._awaited, self._due = math.inf, 0.0

    @property
    def is_recent(self) -> bool:
        """If not, the next reading will count as a doubt."""
        return time.monotonic() <= self._due

    def add(self, seq: int) -> None:
        if seq == self._through + 1:
            while seq + 1 in self._behind_gap:
                self._behind_gap.remove(seq := seq + 1)
            self._through = seq
        elif seq > self._through and len(self._behind_gap) < _BEHIND_GAP:
            self._behind_gap.add(seq)

    def matches(self, state: State) -> bool:
        """Whether the shard, which has just been read, ends where the coverage does."""
        source, now = (self._link.session, state.term), time.monotonic()
        is_late, is_reached = now > self._due, min(self._through, state.last_seq) >= self._awaited
        if is_late or source != self._source:
            self.doubts, self._source = self.doubts + 1, source
        if is_late and not is_reached:
            self._skip_to(state.last_seq)
        if is_late or is_reached:
            self._awaited, self._due = max(state.last_seq, self._through), now + timing.COVERAGE_SECONDS
        return state.last_seq == self._through and not self._behind_gap

    def _skip_to(self, end: int) -> None:
        # News can overtake a reading. But a shard that has gone back will issue those sequences again.
        self._through = end if end < self._awaited else max(end, self._through, *self._behind_gap)
        self._behind_gap, self.has_skipped = set(), True
