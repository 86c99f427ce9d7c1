"""When to try again."""

import random
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime

# Stands in for any longer `Retry-After`, so that the number stays fit for arithmetic.
_YEAR = 365 * 86_400.0


@dataclass(frozen=True, slots=True)
class Backoff:
    """Pauses, in seconds, that grow from `first` to `longest`."""

    first: float
    longest: float
    factor: float = 2

    def usual(self, failures: int) -> float:
        """The pause after this many failures in a row, counted from 1."""
        return min(self.first * self.factor ** min(failures - 1, 64), self.longest)

    def pause(self, failures: int, retry_after: float | None = None, luck: float | None = None) -> float:
        """Never less than `retry_after`. It varies with `luck`, so that those who failed together return apart."""
        luck = random.random() if luck is None else luck
        usual = self.usual(failures) * (0.8 + 0.4 * luck)
        return max(usual, retry_after + self.first * luck) if retry_after else usual


def retry_after(headers: Mapping[str, str] | None) -> float | None:
    """The seconds that an answer asks us to wait, given as a number or as a date."""
    value = (headers or {}).get("Retry-After", "").strip()
    try:
        if value.replace(".", "", 1).isdecimal():
            return min(float(value), _YEAR)
        date = parsedate_to_datetime(value)
        # HTTP's oldest form of date names no zone, and means UTC.
        seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None
    return min(max(0.0, seconds), _YEAR)
