"""Where work that must carry on reports the errors that it met."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from bridge.concurrency import OnceAMinute
from bridge.errors import Fault, StoreError

log = logging.getLogger(__name__)


class Faults:
    def __init__(self) -> None:
        # Every reason starts at zero, since a metric that first appears at one shows no increase.
        self.counts = {kind.reason: 0 for kind in Fault.__subclasses__()}
        self._errors = OnceAMinute()

    def report(self, doing: str, error: StoreError, level: int = logging.ERROR) -> None:
        """A lasting fault is counted, and logged as an error once a minute. An outage is a debug line."""
        if not isinstance(error, Fault):
            log.debug("%s waits for NATS: %s", doing, error)
            return
        self.counts[error.reason] += 1
        if self._errors.is_due((doing, error.reason)):
            log.log(level, "%s failed: %s", doing, error)

    @contextmanager
    def worked_around(self, doing: str) -> Iterator[None]:
        """As `reported`, where the caller has a slower way. A lasting fault is then only a warning."""
        try:
            yield
        except StoreError as error:
            self.report(f"{doing}, for which there is a slower way,", error, logging.WARNING)

    @contextmanager
    def reported(self, doing: str) -> Iterator[None]:
        """Ends the block at a store error, reports it, and carries on after the block."""
        try:
            yield
        except StoreError as error:
            self.report(doing, error)
