"""Rate limits, all in one table. Collecting and acknowledging mail is never limited."""

import time
from collections import OrderedDict
from dataclasses import dataclass

from mediator.protocols import problems

_REMEMBERED = 100_000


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
REGISTERED_BYTES = Rule("registrations", 100, 200)


class Rates:
    def __init__(self, rate_limit: float) -> None:
        self._rate_limit = rate_limit
        # When each allowance is whole again. A forgotten one is whole, so a full table fails open.
        self._whole_at: OrderedDict[tuple[str, str], float] = OrderedDict()

    def charge(self, rule: Rule, key: str | None, cost: float = 1) -> None:
        if not self._rate_limit or key is None:
            return
        now, entry = time.monotonic(), (rule.name, key)
        # A single request is never dearer than the whole allowance, or it could never pass.
        price = min(cost / (rule.rate * self._rate_limit), rule.burst_seconds)
        owed = max(self._whole_at.get(entry, now) - now, 0) + price
        if owed > rule.burst_seconds:
            raise problems.rate_limited(owed - rule.burst_seconds)
        self._whole_at[entry] = now + owed
        self._whole_at.move_to_end(entry)
        if len(self._whole_at) > _REMEMBERED:
            self._whole_at.popitem(last=False)
