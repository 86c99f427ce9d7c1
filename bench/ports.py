"""Ports for the servers that the benchmark and the tests start."""

import socket
import threading
from collections.abc import Iterator
from contextlib import suppress

# Above 10080, which browsers refuse. Below the range of outgoing connections, so that a port is still free after its
# server's restart.
_RANGE = range(11_000, 32_000)
_BLOCK = 100


def _own_ports() -> Iterator[int]:
    """A port is unbound until its server starts, so another process could be given it too. Each process therefore
    takes whole blocks, and holds the first port of each for as long as it lives."""
    claims = []
    for first in _RANGE[::_BLOCK]:
        if claim := _bound(first):
            claims.append(claim)
            for port in range(first + 1, first + _BLOCK):
                if probe := _bound(port):
                    probe.close()
                    yield port
    raise OSError(f"no port is left between {_RANGE.start} and {_RANGE.stop}")


def _bound(port: int) -> socket.socket | None:
    bound = socket.socket()
    with suppress(OSError):
        bound.bind(("127.0.0.1", port))
        return bound
    bound.close()
    return None


_ports, _lock = _own_ports(), threading.Lock()


def free_port() -> int:
    """A port of 127.0.0.1 that no other call gives, in this process or another."""
    with _lock:
        return next(_ports)
