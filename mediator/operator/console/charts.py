"""The geometry of the console's charts. Each is 100 units high, and one unit wide per step."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta

from bridge.books.questions import Overview, Step


@dataclass(frozen=True, slots=True)
class Chart:
    width: int
    top: int
    # Each step with its left edge.
    steps: list[tuple[int, Step]]
    ticks: list[datetime]

    def height(self, value: int) -> float:
        """A single failure stays visible beside thousands of messages."""
        return round(max(1.5, 100 * value / self.top), 2) if value else 0

    @property
    def depth_line(self) -> str:
        levels = [(x, 100 - self.height(step.depth)) for x, step in self.steps]
        return " ".join([f"{x},{y}" for x, y in levels[:1]] + [f"{x + 1},{y}" for x, y in levels])


def _round_top(value: int) -> int:
    """A round number at or above the value, whose half is whole."""
    scale: int = 10 ** int(math.log10(max(value, 1)))
    tops = (scale * tenths // 10 for tenths in (10, 12, 16, 20, 30, 40, 50, 60, 80, 100))
    return next(top for top in tops if top >= max(value, 2) and top % 2 == 0)


def _chart(overview: Overview, values: list[int]) -> Chart:
    width, span = overview.window_seconds // overview.step_seconds, timedelta(seconds=overview.window_seconds)
    steps = list(enumerate(overview.traffic, width - len(overview.traffic)))
    end = steps[-1][1].start + span / width if steps else overview.time
    return Chart(width, _round_top(max(values, default=0)), steps, [end - span, end - span / 2])


def traffic(overview: Overview) -> Chart:
    return _chart(overview, [max(s.accepted, s.acknowledged + s.failed) for s in overview.traffic])


def depth(overview: Overview) -> Chart:
    return _chart(overview, [step.depth for step in overview.traffic])
