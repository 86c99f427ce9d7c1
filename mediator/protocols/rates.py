"""Rate limits, all in one table. Collecting and acknowledging mail is never limited."""

from dataclasses import dataclass

from bridge.buckets import Buckets
from mediator.protocols import problems


@dataclass(frozen=True, slots=True)
class Rule:
    name: str
    # A multiple of RATE_LIMIT, per second, and how many seconds' worth may come at once.
    rate: float
    burst_seconds: float


REQUESTS = Rule("requests", 1, 20)
FORWARD_BYTES = Rule("bytes", 40_000, 20)
PER_RECIPIENT = Rule("recipient", 0.5, 20)
ENROLMENTS = Rule("enrolments", 0.025, 100)
HANDSHAKES = Rule("handshakes", 0.025, 100)
REGISTERED_BYTES = Rule("registrations", 100, 200)
FAILURES = Rule("failures", 0.25, 20)


class Rates:
    def __init__(self, rate_limit: float) -> None:
        self._rate_limit = rate_limit
        self._buckets = Buckets()

    def charge(self, rule: Rule, key: str | None, cost: float = 1) -> None:
        """Raises, and takes nothing, if the allowance does not cover the cost."""
        if not self._rate_limit or key is None:
            return
        owed = self._buckets.owed((rule.name, key)) + self._price(rule, cost)
        if owed > rule.burst_seconds:
            raise problems.rate_limited(owed - rule.burst_seconds)
        self._buckets.owe((rule.name, key), owed)

    def overdraw(self, rule: Rule, key: str | None, cost: float) -> float:
        """Charges for work that is already done, even past the limit. Returns the wait, which is a second at most."""
        if self._rate_limit and key is not None:
            self._buckets.owe(
                (rule.name, key),
                min(self._buckets.owed((rule.name, key)) + self._price(rule, cost), rule.burst_seconds + 1),
            )
        return self.wait(rule, key)

    def wait(self, rule: Rule, key: str | None) -> float:
        """How long the allowance stays overdrawn."""
        return 0.0 if key is None else max(0.0, self._buckets.owed((rule.name, key)) - rule.burst_seconds)

    def _price(self, rule: Rule, cost: float) -> float:
        # A single request is never dearer than the whole allowance, or it could never pass.
        return min(cost / (rule.rate * self._rate_limit), rule.burst_seconds)
