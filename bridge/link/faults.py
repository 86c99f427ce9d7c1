"""Where work that must carry on reports the errors that it met. Work that keeps failing becomes a trouble."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bridge import timing
from bridge.concurrency import OnceAMinute
from bridge.errors import Fault, StoreError, Unavailable
from bridge.link.troubles import Trouble, Troubles

log = logging.getLogger(__name__)

_WHERE_TO_LOOK = "The logs of the nodes and of NATS say more."


class Faults:
    def __init__(self, is_connected: Callable[[], bool]) -> None:
        # Every reason starts at zero, since a metric that first appears at one shows no increase.
        self.counts = {kind.reason: 0 for kind in Fault.__subclasses__()}
        self.troubles = Troubles()
        self._is_connected = is_connected
        self._errors = OnceAMinute()
        # For work that has failed since it last succeeded: when it first did, and when last.
        self._failing: dict[str, tuple[float, float]] = {}

    def report(self, doing: str, error: StoreError) -> None:
        """A lasting fault is counted, and logged as an error once a minute. An outage is a debug line."""
        self._log(doing, error, logging.ERROR)
        if isinstance(error, Fault):
            self.failed(doing, str(error))
        elif isinstance(error, Unavailable) and self._is_connected():
            self.failed(doing, str(error), timing.JETSTREAM_SILENCE_SECONDS)

    def crashed(self, doing: str, error: Exception) -> None:
        """For an error that is not the store's. Its text may hold anything, so only its type is named."""
        log.error("%s failed, and starts again", doing, exc_info=error)
        self.failed(doing, type(error).__name__)

    def failed(self, doing: str, cause: str, patience: float | None = None) -> None:
        """Becomes a trouble once the work has done nothing but fail for `patience` seconds."""
        failing_for, since_last = self._note_failure(doing)
        if failing_for >= (patience or timing.FAILING_SECONDS):
            detail = f"{_as_opening(doing)} keeps failing: {cause}."
            # Work that is seldom tried stays a trouble until its next try is overdue.
            lasts = timing.TROUBLE_SECONDS + since_last
            self.troubles.note(Trouble("job_failing", doing, detail, _WHERE_TO_LOOK), lasts)

    def _note_failure(self, doing: str) -> tuple[float, float]:
        """Returns the seconds since the work first failed, and since it last did."""
        now = time.monotonic()
        first, last = self._failing.get(doing, (now, now))
        if now - last > timing.FAILURES_APART_SECONDS:
            first = last = now
        self._failing[doing] = (first, now)
        return now - first, now - last

    def succeeded(self, doing: str) -> None:
        if self._failing.pop(doing, None):
            self.troubles.end("job_failing", doing)

    def fell_back(self, doing: str, cause: str, seconds: float | None = None) -> None:
        """The work is done in a slower way, for `seconds` if that is known."""
        detail = f"{_as_opening(doing)} does not work, so a slower way is taken: {cause}."
        trouble = Trouble("slow_path", doing, detail, f"Nothing is lost. {_WHERE_TO_LOOK}")
        self.troubles.note(trouble, seconds or timing.FAILURES_APART_SECONDS)

    def _log(self, doing: str, error: StoreError, level: int) -> None:
        if not isinstance(error, Fault):
            log.debug("%s waits for NATS: %s", doing, error)
            return
        self.counts[error.reason] += 1
        if self._errors.is_due((doing, error.reason)):
            log.log(level, "%s failed: %s", doing, error)

    @contextmanager
    def worked_around(self, doing: str) -> Iterator[None]:
        """As `reported`, where the caller has a slower way."""
        try:
            yield
        except StoreError as error:
            self._log(doing, error, logging.DEBUG)
            # An outage counts only if it keeps coming back for longer than an election takes.
            if isinstance(error, Fault) or (
                self._is_connected() and self._note_failure(doing)[0] >= timing.JETSTREAM_SILENCE_SECONDS
            ):
                self.fell_back(doing, str(error))

    @contextmanager
    def reported(self, doing: str) -> Iterator[None]:
        """Ends the block at a store error, reports it, and carries on after the block."""
        try:
            yield
        except StoreError as error:
            self.report(doing, error)
        else:
            self.succeeded(doing)


def _as_opening(doing: str) -> str:
    return doing[:1].upper() + doing[1:]
