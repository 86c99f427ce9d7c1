"""Token buckets, each kept as the one moment at which it is full again."""

import time
from collections import OrderedDict
from collections.abc import Hashable

_REMEMBERED = 100_000


class Buckets:
    """A debt is measured in the seconds that it takes to refill. A bucket that is forgotten is full."""

    def __init__(self) -> None:
        self._full_at: OrderedDict[Hashable, float] = OrderedDict()

    def owed(self, key: Hashable) -> float:
        return max(self._full_at.get(key, 0.0) - time.monotonic(), 0.0)

    def owe(self, key: Hashable, seconds: float) -> None:
        self._full_at[key] = time.monotonic() + seconds
        self._full_at.move_to_end(key)
        if len(self._full_at) > _REMEMBERED:
            self._full_at.popitem(last=False)
