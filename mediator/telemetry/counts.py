"""What one process has counted. The event loop writes plain numbers, and the exporter's thread reads copies."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field

REQUEST_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
ACK_BOUNDS = (0.01, 0.1, 1, 10, 60, 300, 1800, 3600, 21_600, 86_400, 259_200, 604_800, 1_209_600)
# The series of these labels start at zero, because a series that first appears at one shows no increase to an alert.
REFUSALS = (
    "already_expired",
    "blocked",
    "busy",
    "internal",
    "mailbox_full",
    "malformed",
    "not_enrolled",
    "rate_limited",
    "replayed",
    "reply_too_large",
    "rotation",
    "store_full",
    "too_large",
    "unauthenticated",
    "unavailable",
    "unknown_recipient",
    "unsupported",
)
POST_OUTCOMES = ("delivered", "dropped", "failed", "forbidden", "refused", "unreachable")
PUSH_OUTCOMES = ("rejected", "retried", "sent", "token_dead", "unauthorized")


class Buckets:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def add(self, seconds: float) -> None:
        # A clock may step back.
        seconds = max(seconds, 0.0)
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.sum += seconds


def _from_zero(*labels: str) -> defaultdict[str, int]:
    return defaultdict(int, dict.fromkeys(labels, 0))


@dataclass(slots=True)
class Counts:
    requests: defaultdict[tuple[str, int], int] = field(default_factory=lambda: defaultdict(int))
    durations: defaultdict[str, Buckets] = field(
        default_factory=lambda: defaultdict(lambda: Buckets(REQUEST_BOUNDS))
    )
    refusals: defaultdict[str, int] = field(default_factory=lambda: _from_zero(*REFUSALS))
    stored: int = 0
    delivered: dict[str, int] = field(default_factory=lambda: {"pickup": 0, "live": 0})
    acknowledged: int = 0
    time_to_ack: Buckets = field(default_factory=lambda: Buckets(ACK_BOUNDS))
    sockets: int = 0
    closes: defaultdict[str, int] = field(default_factory=_from_zero)
    posts: defaultdict[str, int] = field(default_factory=lambda: _from_zero(*POST_OUTCOMES))
    pushes: defaultdict[str, int] = field(default_factory=lambda: _from_zero(*PUSH_OUTCOMES))
