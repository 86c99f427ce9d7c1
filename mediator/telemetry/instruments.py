"""What the request path reports, turned into counts and spans. Times are `time.time_ns()` readings."""

import time
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from bridge.link.clock import Clock
from bridge.log.record import Entry
from mediator.telemetry.counts import Counts

if TYPE_CHECKING:
    from mediator.telemetry.spans import Spans

_UNTRACED = nullcontext()


class Instruments:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.counts = Counts()
        # Set while traces are exported.
        self.spans: Spans | None = None

    def storing(self, mailbox: str, size: int) -> AbstractContextManager[str | None]:
        """Surrounds the storing of one message. Gives the `traceparent` to store with it, if any."""
        return self.spans.sending(mailbox, size) if self.spans and self.spans.samples() else _UNTRACED

    def stored(self) -> None:
        self.counts.stored += 1

    def delivered(self, entries: list[Entry], began: int, *, live: bool) -> None:
        self.counts.delivered["live" if live else "pickup"] += len(entries)
        if self.spans:
            self.spans.handled("process" if live else "receive", entries, began)

    def acknowledged(self, entries: list[Entry], began: int) -> None:
        self.counts.acknowledged += len(entries)
        now = self._clock.now()
        for entry in entries:
            self.counts.time_to_ack.add(now - entry.accepted)
        if self.spans:
            self.spans.handled("ack", entries, began)

    def answered(self, known_type: str | None, status: int, began: int) -> None:
        name = known_type.rpartition("/")[2] if known_type else "other"
        self.counts.requests[name, status] += 1
        self.counts.durations[name].add((time.time_ns() - began) / 1e9)

    def refused(self, reason: str) -> None:
        self.counts.refusals[reason] += 1

    def socket_opened(self) -> None:
        self.counts.sockets += 1

    def socket_closed(self, reason: str) -> None:
        self.counts.sockets -= 1
        self.counts.closes[reason] += 1

    def posted(self, outcome: str) -> None:
        """One POST to an agent's endpoint."""
        self.counts.posts[outcome] += 1

    def pushed(self, outcome: str) -> None:
        """One attempt to wake a phone."""
        self.counts.pushes[outcome] += 1
