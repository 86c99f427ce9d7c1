"""When a mailbox is announced as waiting. The event is there to wake a phone, so a burst of mail needs few."""

import time
from collections.abc import Iterable

from bridge import timing
from bridge.books.index.database import Index
from bridge.mail.presence import Presence

PAUSE_SECONDS = 2.0


class Waiting:
    def __init__(self, presence: Presence, index: Index) -> None:
        self._presence = presence
        self._index = index
        # For each mailbox with mail that no event has told of: the id and time of acceptance of the oldest such mail.
        self._unannounced: dict[str, tuple[str, float]] = {}
        self._announced: set[str] = set()
        self._pause_began = 0.0

    def arrived(self, messages: Iterable[tuple[str, str, float]]) -> None:
        """Each with its mailbox, id and time of acceptance, oldest first."""
        for mailbox, message_id, accepted in messages:
            self._unannounced.setdefault(mailbox, (message_id, accepted))

    def due(self, *, acks_read: bool) -> list[str]:
        """`acks_read` says that the journal has been read to its end, so that what looks unconfirmed is."""
        self._presence.changes()  # It also forgets the sockets of nodes that have fallen silent.
        if time.monotonic() - self._pause_began > PAUSE_SECONDS:
            self._pause_began, self._announced = time.monotonic(), set()
        overdue = self._index.now() - timing.AWAY_SECONDS if acks_read else float("-inf")
        due = [
            mailbox
            for mailbox in list(self._unannounced)
            if mailbox not in self._announced
            and (mailbox not in self._presence or self._away(mailbox, overdue))
        ]
        for mailbox in due:
            del self._unannounced[mailbox]
        self._announced.update(due)
        return due

    def _away(self, mailbox: str, overdue: float) -> bool:
        message_id, accepted = self._unannounced[mailbox]
        if not self._is_overdue(accepted, overdue):
            return False
        if (oldest := self._index.mail.first_from(mailbox, message_id)) is None:
            del self._unannounced[mailbox]
            return False
        self._unannounced[mailbox] = oldest
        return self._is_overdue(oldest[1], overdue)

    def _is_overdue(self, accepted: float, overdue: float) -> bool:
        # Mail that a wrong clock has stamped in the future must not put the event off until then.
        return accepted <= overdue or accepted > self._index.now() + timing.AWAY_SECONDS
