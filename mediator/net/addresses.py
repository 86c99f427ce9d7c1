"""Which network addresses may be dialled when a stranger chose the host."""

from collections.abc import Callable, Collection
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

# Says whether an IP address, as text, may be dialled.
Guard = Callable[[str], bool]

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# Not public, although `is_global` says so in some Python versions or in all. The first is Azure's host agent.
_NOT_PUBLIC = [
    ip_network(network)
    for network in (
        "168.63.129.16/32",
        "192.0.0.0/24",
        "192.88.99.0/24",
        "2001::/23",
        "2002::/16",
        "3fff::/20",
    )
]


def plain_address(text: str) -> IPv4Address | IPv6Address:
    """An IPv4 address is the same one when it is written inside an IPv6 address."""
    address = ip_address(text)
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        return IPv4Address(address.packed[-4:])
    return address


def is_public(text: str) -> bool:
    return public_or_in(())(text)


def public_or_in(networks: Collection[IPv4Network | IPv6Network]) -> Guard:
    def may_dial(text: str) -> bool:
        try:
            address = plain_address(text)
        except ValueError:
            return False
        if any(address in network for network in networks):
            return True
        if isinstance(address, IPv6Address) and address not in _GLOBAL_UNICAST:
            return False
        listed = any(address in network for network in _NOT_PUBLIC)
        return address.is_global and not address.is_multicast and not listed

    return may_dial
