"""The series behind the overview's charts."""

from bisect import bisect
from collections import Counter
from datetime import UTC, datetime
from typing import get_args

from bridge.books.index.database import Index
from bridge.books.index.events import TRAFFIC_STEP_SECONDS
from bridge.books.index.mail import AGE_STEP_SECONDS
from bridge.books.questions import AgeGroup, Step, Window
from bridge.log.events import Reason

# Seconds in all, and in one step.
WINDOWS: dict[Window, tuple[int, int]] = {
    "10m": (600, 10),
    "1h": (3600, 60),
    "6h": (21_600, 360),
    "24h": (86_400, 1800),
}
REASONS: tuple[Reason, ...] = get_args(Reason)
_AGES = (300, 3600, 6 * 3600, 86_400, 3 * 86_400, 7 * 86_400)
_OUTCOMES = ("delivery.acknowledged", "expired", "purged", "lost")


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def traffic(index: Index, window: Window, since: float, now: float) -> tuple[list[Step], dict[Reason, int]]:
    """The steps of the window from `since` on, and its failures. Depth is worked back from the present one."""
    span, width = WINDOWS[window]
    last = int(now) // width
    counts = {step: Counter[str]() for step in range(last - span // width + 1, last + 1)}
    for tick, seen in index.events.traffic.items():
        # Events lie in the future after the server's clock was set back.
        if (step := min(last, tick * TRAFFIC_STEP_SECONDS // width)) in counts:
            counts[step].update(seen)
    if index.events.traffic:
        since = min(since, min(index.events.traffic) * TRAFFIC_STEP_SECONDS)
    steps, depth = [], index.mail.depth
    for step, seen in reversed(counts.items()):
        if (step + 1) * width <= since:
            break
        accepted, failed = seen["delivery.accepted"], sum(seen[reason] for reason in REASONS)
        steps.append(Step(moment(step * width), accepted, seen[_OUTCOMES[0]], failed, max(0, depth)))
        depth += sum(seen[outcome] for outcome in _OUTCOMES) - accepted
    whole = sum(counts.values(), Counter[str]())
    return steps[::-1], {reason: whole[reason] for reason in REASONS if whole[reason]}


def ages(index: Index, now: float) -> list[AgeGroup]:
    groups = [AgeGroup(under, 0) for under in (*_AGES, None)]
    for minute, messages in index.mail.ages.items():
        groups[bisect(_AGES, now - (minute + 0.5) * AGE_STEP_SECONDS)].messages += messages
    return groups
