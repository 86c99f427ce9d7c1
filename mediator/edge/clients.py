"""Who a client is, and how much of the edge one client may hold."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from ipaddress import IPv6Address, IPv6Network, ip_address, ip_network

from mediator.config.shared import BYTES_IN, Cap
from mediator.protocols.shares import SMALL_BYTES, Share

# Longer than any address. A proxy's header may hold any text, and the caches below must not keep all of it.
_HOST_CHARACTERS = 64
_CACHED_HOSTS = 4096


@lru_cache(_CACHED_HOSTS)
def client_key(host: str) -> str:
    """What limits count by. One IPv6 client has a whole /64 to choose from."""
    if ":" not in host:
        return host
    try:
        address = IPv6Address(host)
    except ValueError:
        return host
    return str(address.ipv4_mapped or IPv6Network((int(address), 64), strict=False))


class Networks:
    def __init__(self, networks: Sequence[str]) -> None:
        self._networks = [ip_network(network) for network in networks]
        self.include = lru_cache(_CACHED_HOSTS)(self._include)

    def _include(self, host: str) -> bool:
        try:
            address = ip_address(host)
        except ValueError:
            return False
        # A port that listens on `[::]` sees an IPv4 caller as `::ffff:…`.
        spellings = (address, getattr(address, "ipv4_mapped", None) or address)
        return any(spelling in network for spelling in spellings for network in self._networks)


class Proxies(Networks):
    """The proxies whose `X-Forwarded-For` is believed."""

    def client_in(self, forwarded_for: str) -> str:
        """Each proxy appends who called it. So the client is the last that is no proxy, and could forge the rest."""
        for hop in reversed(forwarded_for.split(",")):
            host = _without_port(hop.strip()[:_HOST_CHARACTERS])
            if not self.include(host):
                break
        return host


def _without_port(hop: str) -> str:
    if hop.startswith("["):
        return hop[1:].partition("]")[0]
    return hop.partition(":")[0] if hop.count(":") == 1 else hop


class Places:
    """A cap on how many of something are open, in all and for one client. None stands for no client in particular."""

    def __init__(self, cap: Cap, *, limited: bool) -> None:
        self._free = cap.whole
        self._per_client = cap.part if limited else cap.whole
        self._taken: Counter[str | None] = Counter()

    def take(self, client: str | None) -> bool:
        if self._free <= 0 or (client is not None and self._taken[client] >= self._per_client):
            return False
        self._free -= 1
        self._taken[client] += 1
        return True

    def give_back(self, client: str | None) -> None:
        self._free += 1
        self._taken[client] -= 1
        if not self._taken[client]:
            del self._taken[client]


class Budget:
    """A cap on the memory that large envelopes take while they arrive."""

    def __init__(self) -> None:
        self._used = 0

    def resize(self, share: Share, before: int, after: int) -> bool:
        """Notes that an envelope has grown or gone. Returns whether it may be kept."""
        change = after * (after > SMALL_BYTES) - before * (before > SMALL_BYTES)
        self._used += change
        share.held_bytes += change
        within_part = share.held_bytes <= BYTES_IN.part or not share.limited
        return after <= SMALL_BYTES or (self._used <= BYTES_IN.whole and within_part)
