"""How fast we post to one network address, so that nobody can aim the mediator at a third party."""

import math
from collections.abc import Hashable, Iterator, Sequence
from ipaddress import IPv6Address
from typing import Literal

from bridge.buckets import Buckets
from mediator.net.addresses import plain_address

_BURST_SECONDS = 1.0

# How the last post to an endpoint went, if there was one.
Standing = Literal["working", "untried", "failing"]
# The part of an address's allowance that endpoints of one standing may use: on one port, and on all together.
_PARTS: dict[Standing, tuple[float, float]] = {
    "working": (0.8, 1.0),
    "untried": (0.7, 0.8),
    "failing": (0.1, 0.2),
}


class Pacing:
    def __init__(self, posts_per_second: float) -> None:
        """0 stands for no limit."""
        self._rate = posts_per_second
        self._buckets = Buckets()

    def waits(
        self, addresses: Sequence[str], port: int, standing: Standing, patience: float = math.inf
    ) -> Iterator[float]:
        """The seconds to wait, one after the other, before a post.

        A post first waits among those of its standing (see `_PARTS`), and only then in the queue of the whole address.
        So one busy port, or many failing endpoints, cannot hold up the others there. A wait that is longer than
        `patience` takes no place in the queue, and the post must be given up.
        """
        hosts = {_host_of(address) for address in addresses}
        queues = zip([(standing, port), standing, None], [*_PARTS[standing], 1.0], strict=True)
        for queue, part in queues if self._rate else ():
            yield max(self._take_place((host, queue), self._rate * part, patience) for host in hosts)

    def _take_place(self, queue: Hashable, rate: float, patience: float) -> float:
        owed = self._buckets.owed(queue) + 1 / rate
        wait = max(0.0, owed - max(_BURST_SECONDS, 1 / rate))
        if wait <= patience:
            self._buckets.owe(queue, owed)
        return wait


def _host_of(text: str) -> bytes:
    address = plain_address(text)
    # One machine commonly has a whole /64.
    return address.packed[:8] if isinstance(address, IPv6Address) else address.packed
