"""The store's time, called the *believed* time.

It follows the NATS servers' clocks, but not at once where those jump or disagree. `time_rule.py` has the rules.
"""

import logging
import time
from collections.abc import Mapping
from typing import NamedTuple

from bridge.link import time_rule
from bridge.link.time_rule import FAR_SECONDS, Leap, Readings, TimeRecord, agree

log = logging.getLogger(__name__)

SKEW_SECONDS = 5.0
# How far one node's time may trail another's, because the server's answers take a while.
_LATE_SECONDS = 3.0

# Unlike `time.monotonic`, both count on while the machine is suspended: the first on Linux, the second on macOS.
_UPTIME = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def uptime() -> float:
    """Seconds on a clock that does not jump when someone sets this machine's time."""
    return time.clock_gettime(_UPTIME)


class Answer(NamedTuple):
    """A server read `time` on its clock at some point between two readings of `uptime`."""

    # Empty for a server that stands alone.
    server: str
    time: float
    asked_at: float
    answered_at: float


class Clock:
    def __init__(self) -> None:
        self.is_set = False
        # Why a server's time is not believed, while it is not. Nothing expires meanwhile.
        self.doubt: str | None = None
        # The streams whose leader is so far behind that mail stored there would be removed early.
        self.far_behind: frozenset[str] = frozenset()
        # How often a server's clock was seen to come back from a later time.
        self.setbacks = 0
        self._offset = time.time() - uptime()
        self._leaps: tuple[Leap, ...] = ()
        # How far the servers are ahead of the believed time while it is not theirs, and since what uptime.
        self._lead = self._lead_since = 0.0
        self._doubted: dict[str, float] = {}
        self._warned = False

    def now(self) -> float:
        """Seconds since the epoch."""
        return uptime() + self._offset

    def is_future(self, stamp: float) -> bool:
        """Whether a clock that was ahead gave this stamp, which then says nothing of how long ago that was."""
        return stamp > self.now() + _LATE_SECONDS

    def lag(self, stamp: float) -> float:
        """What to add to the times of mail that was accepted at `stamp`, so that no correction shortens its life."""
        return time_rule.lag(self._leaps, stamp)

    @property
    def skew(self) -> float:
        """How far this machine's clock is ahead of the believed time."""
        return time.time() - self.now()

    def record(self) -> TimeRecord:
        return TimeRecord(self.now(), self._lead, self._leaps)

    def start(self, answers: Mapping[str, Answer], record: TimeRecord | None) -> None:
        """As `set`, for the first time."""
        now = self.now()
        begun = time_rule.at_start(self._readings(now, answers), record)
        self._offset += begun - now
        self._leaps = record.leaps if record else ()
        # A long gap may be downtime or a wrong clock. It is noted as a leap, so that it can be undone.
        if begun > (since := record.time if record else time.time()) + FAR_SECONDS:
            self._leaps = time_rule.moved(self._leaps, since, begun, downtime=True)
        self.is_set = True
        self.set(answers)

    def set(self, answers: Mapping[str, Answer]) -> None:
        """Takes the answer of each stream's leader. Among clocks that agree, the first is followed."""
        now = self.now()
        readings = self._readings(now, answers)
        lead = readings.of_servers(now) - now
        if not agree(lead, self._lead) or not self._lead:
            self._lead, self._lead_since = lead, uptime()
        if uptime() - self._lead_since >= time_rule.patience(now, readings, self._leaps):
            self._offset += lead
            self._lead = 0.0
            if not agree(lead, 0):
                self._leaps = time_rule.moved(self._leaps, now, now + lead)
                self.setbacks += lead < 0
                log.warning("the NATS server's clock is now believed: %s the time before", _apart(lead))
        self.far_behind = frozenset(
            stream for stream, answer in answers.items() if self._lead_of(answer) < -FAR_SECONDS
        )
        self._note_doubt(self._leads(answers))
        self._warn_of_skew()

    def _lead_of(self, answer: Answer) -> float:
        """How far the server's clock is ahead. What the request's duration can explain counts as 0."""
        least, most = (answer.time - at - self._offset for at in (answer.answered_at, answer.asked_at))
        return 0.0 if least <= 0 <= most else least

    def _leads(self, answers: Mapping[str, Answer]) -> dict[str, float]:
        return {answer.server: self._lead_of(answer) for answer in answers.values()}

    def _readings(self, now: float, answers: Mapping[str, Answer]) -> Readings:
        return Readings(now + self.skew, [now + lead for lead in self._leads(answers).values()])

    def _note_doubt(self, leads: dict[str, float]) -> None:
        before, self._doubted = self._doubted, {name: s for name, s in leads.items() if not agree(s, 0)}
        if before.keys() == self._doubted.keys() and all(agree(s, leads[name]) for name, s in before.items()):
            return
        self.setbacks += any(s > 0 and name not in self._doubted for name, s in before.items())
        self.doubt = (
            "; ".join(
                f"the clock of the NATS server{name and ' '}{name} is {_apart(lead)} the store's time"
                for name, lead in sorted(self._doubted.items())
            )
            or None
        )
        if self.doubt:
            log.warning("expiry is paused: %s. Correct that clock, or see `mediator doctor`", self.doubt)
        else:
            log.info("the clocks agree again, and expiry goes on")

    def _warn_of_skew(self) -> None:
        skewed = abs(self.skew) > SKEW_SECONDS and not self.doubt
        if skewed and not self._warned:
            log.warning(
                "this machine's clock is %s the NATS server's. The server's is used; correct the wrong one",
                _apart(self.skew),
            )
        self._warned = skewed


def _apart(lead: float) -> str:
    return f"{abs(lead):.0f} s {'ahead of' if lead > 0 else 'behind'}"
