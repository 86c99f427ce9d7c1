"""The NATS server's time. All stored times are taken from it, so that no node's own clock decides what expires."""

import logging
import time

log = logging.getLogger(__name__)

SKEW_SECONDS = 5.0


class Clock:
    def __init__(self) -> None:
        self.is_set = False
        # Why the time is not to be believed, while it is not. Nothing expires meanwhile.
        self.doubt: str | None = None
        # Added to the monotonic clock, which does not jump when someone sets this machine's time.
        self._offset = time.time() - time.monotonic()
        self._warned = False

    def now(self) -> float:
        """Seconds since the epoch."""
        return time.monotonic() + self._offset

    @property
    def skew(self) -> float:
        """How far this machine's clock is ahead of the server's."""
        return time.time() - self.now()

    def set(self, server_time: float, asked_at: float) -> None:
        """The server read its clock at some point since `asked_at`. A slow answer therefore moves nothing."""
        earliest, latest = server_time - time.monotonic(), server_time - asked_at
        if not earliest <= self._offset <= latest:
            self._offset = earliest
        self.is_set = True
        skewed = abs(self.skew) > SKEW_SECONDS
        if skewed and not self._warned:
            log.warning(
                "this machine's clock is %.0f s %s the NATS server's. The server's is used; correct the wrong one",
                abs(self.skew),
                "ahead of" if self.skew > 0 else "behind",
            )
        self._warned = skewed
