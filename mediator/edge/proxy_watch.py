"""Noticing a proxy that `TRUSTED_PROXIES` does not name. Behind it, all clients count as one address."""

import math
from contextlib import suppress
from ipaddress import ip_address
from time import monotonic

from bridge.link.troubles import Trouble, Troubles

_PROXY_HEADERS = frozenset({b"x-forwarded-for", b"forwarded", b"x-real-ip"})
_REMEMBERED_SECONDS = 600
_UNNAMED_PROXY = Trouble(
    "unnamed_proxy",
    "edge",
    "Requests come through a proxy that TRUSTED_PROXIES does not name, so all its clients have one address's limits.",
    "Add the proxy's address or network to TRUSTED_PROXIES.",
)


class ProxyWatch:
    def __init__(self, troubles: Troubles, *, limited: bool) -> None:
        self._troubles = troubles
        self._limited = limited
        self._ordinary_at = -math.inf

    def saw(self, host: str, headers: dict[bytes, bytes], *, is_named: bool) -> None:
        """Any client can send a proxy's headers. So one from the Internet counts only while nobody else comes."""
        if is_named or _PROXY_HEADERS.isdisjoint(headers):
            self._ordinary_at = monotonic()
        elif self._limited and (monotonic() - self._ordinary_at > _REMEMBERED_SECONDS or _is_nearby(host)):
            self._troubles.note(_UNNAMED_PROXY, _REMEMBERED_SECONDS)


def _is_nearby(host: str) -> bool:
    with suppress(ValueError):
        return not ip_address(host).is_global
    return False
