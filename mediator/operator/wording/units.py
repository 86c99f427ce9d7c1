"""Counts, percentages and lengths of time."""

from datetime import datetime
from itertools import pairwise

from bridge.books.questions import (
    COUNT_MAX,
    AgeGroup,
)

_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))


def percent(fraction: float) -> str:
    """Rounded down, so that 100% means full."""
    return "<1%" if 0 < fraction < 0.01 else f"{int(round(fraction * 100, 2))}%"


def duration(seconds: float) -> str:
    """To two units while the first is small: 45 s, 3 min 20 s, 14 d."""
    whole = max(0, int(seconds))
    for (unit, length), (lesser, part) in pairwise(_UNITS):
        if count := whole // length:
            rest = whole % length // part
            return f"{count} {unit}" + (f" {rest} {lesser}" if rest and count < 10 else "")
    return f"{whole} s"


def age(since: datetime | None, now: datetime) -> str:
    return duration((now - since).total_seconds()) if since else "-"


def time_left(until: datetime | None, now: datetime) -> str:
    return duration((until - now).total_seconds()) if until else "-"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def capped(mailboxes: int) -> str:
    return f"{mailboxes:,}" + ("+" if mailboxes >= COUNT_MAX else "")


def age_names(groups: list[AgeGroup]) -> list[str]:
    bounds = [duration(group.under_seconds) for group in groups if group.under_seconds]
    return [f"under {bounds[0]}", *(f"{a} to {b}" for a, b in pairwise(bounds)), f"over {bounds[-1]}"]
