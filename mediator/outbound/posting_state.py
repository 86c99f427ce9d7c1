"""What the node that posts mail remembers between two posts. None of it need survive that node."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from bridge.link.clock import Clock
from bridge.log.last_attempts import FailedPost
from bridge.log.record import Entry
from mediator.outbound.posting_order import PostingOrder

# The least pause before a try that comes early: because the agent was heard from, or for a weaker reason.
_HEARD_SECONDS = 0.5
_HASTENED_SECONDS = 5.0


@dataclass(slots=True)
class Delivery:
    """What is known of a mailbox while it holds mail. Times are readings of the monotonic clock."""

    clock: Clock
    order: PostingOrder = field(default_factory=PostingOrder)
    failure: FailedPost | None = None
    # Pauses since the last success or since the agent was heard from, and the end of the present one.
    pauses: int = 0
    paused_until: float = -math.inf
    tried_at: float = -math.inf
    heard: bool = False
    # Whether nothing listened at the last try, and the agent has given no sign of life since.
    was_stopped: bool = False
    # The message whose post is waiting for its turn, since when, and the waits that are still ahead.
    chosen: Entry | None = None
    chosen_at: float = 0.0
    waits: Iterator[float] | None = None
    aside_rounds: int = 0
    aside_due: float | None = None

    @property
    def asked_wait(self) -> float:
        """How much longer the endpoint has asked to be left alone."""
        if not self.failure or self.clock.is_future(self.failure.time):
            return 0.0
        return max(0.0, self.failure.asked_to_wait_until - self.clock.now())

    def start_afresh(self) -> None:
        """The agent was heard from, which counts for more than what its endpoint said earlier."""
        self.heard = self.was_stopped = False
        if self.pauses or self.asked_wait:
            self.pauses, self.waits = 0, None
            self.paused_until = self.tried_at + _HEARD_SECONDS
        if self.aside_due:
            self.aside_due = min(self.aside_due, self.tried_at + _HASTENED_SECONDS)

    def hasten(self) -> None:
        """Shortens our own pause, but neither one that the endpoint asked for nor the wait for a turn."""
        self.was_stopped = False
        if self.chosen is None and not self.asked_wait:
            self.paused_until = min(self.paused_until, self.tried_at + _HASTENED_SECONDS)


class DownEndpoints:
    """The mailboxes whose endpoint is down. It keeps only a hash of each URL, which may be long."""

    def __init__(self) -> None:
        self._by_url: dict[int, set[str]] = {}
        self._by_mailbox: dict[str, int] = {}

    def add(self, mailbox: str, url: str) -> None:
        self._by_mailbox[mailbox] = hash(url)
        self._by_url.setdefault(hash(url), set()).add(mailbox)

    def discard(self, mailbox: str) -> None:
        if (url := self._by_mailbox.pop(mailbox, None)) is not None:
            self._by_url[url].remove(mailbox)
            if not self._by_url[url]:
                del self._by_url[url]

    def pop_all_at(self, url: str) -> set[str]:
        mailboxes = self._by_url.pop(hash(url), set())
        for mailbox in mailboxes:
            del self._by_mailbox[mailbox]
        return mailboxes
