"""What the cases share: the unit of cost, and how figures are summed up."""

import timeit
from dataclasses import dataclass
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from rich.progress import Progress

from bench.traffic import Cost

Figures = dict[str, Any]
ROUNDS = 3


def exchange_timings() -> list[float]:
    """Microseconds for one X25519 key agreement with both keys loaded, timed repeatedly, fastest first."""
    ours, theirs = X25519PrivateKey.generate(), X25519PrivateKey.generate().public_key()
    return sorted(
        t / 2000 * 1e6 for t in timeit.repeat(lambda: ours.exchange(theirs), number=2000, repeat=31)
    )


@dataclass(frozen=True)
class Run:
    progress: Progress
    unit_us: float
    # Every count is multiplied by this.
    size: float

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.size))

    def best(self, costs: list[Cost]) -> Figures:
        cpu_us, rate = min(cost.cpu_us for cost in costs), max(cost.per_second for cost in costs)
        return {"units": round(cpu_us / self.unit_us, 1), "cpu_us": round(cpu_us), "per_second": round(rate)}


def percentiles(seconds: list[float]) -> Figures:
    ranked = sorted(seconds)
    return {f"p{rank}_ms": round(ranked[len(ranked) * rank // 100] * 1000, 1) for rank in (50, 99)}
