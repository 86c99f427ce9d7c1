"""What the cases share: their options, and how rounds are run and summed up."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from rich.progress import Progress

from bridge.books import pace

Figures = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Cost:
    per_second: float
    cpu_us: float
    # How many seconds each unit had to wait, where that matters.
    delays: Sequence[float] = ()


# One round of work, which gives the cost of each of its phases.
Round = Callable[[], Awaitable[dict[str, Cost]]]


# The bookkeeper has logged a phase's work after so long, and may then commit its index.
_TRAIL_SECONDS = pace.ROUND_SECONDS + pace.LOOK_AFTER_SECONDS + pace.COMMIT_SECONDS


@dataclass(frozen=True)
class Turn:
    """One side at a time is under load. While it only waits, the next has its turn."""

    lock: asyncio.Lock
    trail_seconds: float

    @asynccontextmanager
    async def passed(self) -> AsyncIterator[None]:
        self.lock.release()
        try:
            yield
        finally:
            await self.lock.acquire()


# Set within a round.
TURN: ContextVar[Turn] = ContextVar("turn")


@dataclass(frozen=True)
class Run:
    progress: Progress
    # Every count is multiplied by this.
    size: float
    rounds: int
    # Another checkout to compare with.
    against: Path | None
    # Where filled stores are kept.
    stores: Path
    # Of the stores in `million`.
    replicas: int = 1
    # The program of Affinidi's mediator, to compare with.
    affinidi: Path | None = None

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.size))

    async def alternate(self, **sides: Round) -> Figures:
        """The medians of each side, and the ratios of the first side to the others.

        A machine's speed drifts, so the sides take turns, and a ratio is the median of each round's ratio.
        """
        costs: dict[str, list[dict[str, Cost]]] = {name: [] for name in sides}
        # A very small run only shows that a case works, so it need not wait in full.
        turn = Turn(asyncio.Lock(), _TRAIL_SECONDS * min(1, 10 * self.size))

        async def one(name: str) -> None:
            TURN.set(turn)
            async with turn.lock:
                costs[name].append(await sides[name]())

        for number in range(self.rounds):
            async with asyncio.TaskGroup() as group:
                for name in reversed(sides) if number % 2 else sides:
                    group.create_task(one(name))
        figures = {
            f"{name} {phase}": summary([found[phase] for found in rounds])
            for name, rounds in costs.items()
            for phase in rounds[0]
        }
        first, *others = sides
        for other in others:
            for phase in costs[first][0]:
                pairs = [(a[phase], b[phase]) for a, b in zip(costs[first], costs[other], strict=True)]
                figures[f"{first} / {other} {phase}"] = _ratios(pairs)
        return figures


def summary(costs: list[Cost]) -> Figures:
    delays = [delay for cost in costs for delay in cost.delays]
    return {
        "cpu_us": round(median(cost.cpu_us for cost in costs)),
        "per_second": round(median(cost.per_second for cost in costs)),
    } | (percentiles(delays) if delays else {})


def _ratios(pairs: list[tuple[Cost, Cost]]) -> Figures:
    # Where CPU time is counted in ticks, a very short phase may show none.
    cpu = sorted(round(a.cpu_us / b.cpu_us, 2) for a, b in pairs if b.cpu_us)
    ratios = {"per_second": round(median(a.per_second / b.per_second for a, b in pairs), 2)}
    if pairs[0][0].delays:
        ratios["delay"] = round(median(median(a.delays) / median(b.delays) for a, b in pairs), 2)
    return {"cpu": round(median(cpu), 2), "cpu_range": [cpu[0], cpu[-1]]} | ratios if cpu else ratios


def percentiles(seconds: list[float]) -> Figures:
    ranked = sorted(seconds)
    return {f"p{rank}_ms": round(ranked[len(ranked) * rank // 100] * 1000, 1) for rank in (50, 99)}
