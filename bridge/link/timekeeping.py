"""Setting the link's clock by the servers', and keeping it set."""

import logging
import time

import anyio

from bridge.link.connection import Link
from bridge.link.streams import Stream

log = logging.getLogger(__name__)

# Longer than a cluster takes to elect a leader.
_STRANDED_SECONDS = 10.0


async def set_clock(link: Link, role: str = "JOURNAL") -> None:
    """Sets the link's clock by that of the server which leads this stream."""
    asked_at = time.monotonic()
    if server_time := await Stream(link, link.names.stream(role)).time():
        link.clock.set(server_time, asked_at)


async def keep_time(link: Link) -> None:
    """Keeps the clock set, and leaves a server that is cut off from its cluster but still answers pings."""
    while True:
        generation, served_at = link.generation, time.monotonic()
        while time.monotonic() - served_at < _STRANDED_SECONDS:
            await anyio.sleep(1)
            with link.faults.reported("asking JetStream for the time"):
                await set_clock(link)
                served_at = time.monotonic()
        if link.connected and generation == link.generation:
            log.warning("JetStream does not answer through this NATS server")
            link.move_on()
