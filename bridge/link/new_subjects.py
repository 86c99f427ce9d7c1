"""The first request to a subject that a server has only just begun to listen on.

In a cluster, the answer that names such a subject can overtake the news of who listens there, since they travel on
different connections. Until that news arrives, our server says that nobody does.
"""

import time
from collections.abc import Awaitable, Callable

import anyio
from nats.aio.msg import Msg

from bridge import timing
from bridge.link.connection import NoResponders


async def first_request(ask: Callable[[], Awaitable[Msg]], seconds: float = timing.REQUEST_SECONDS) -> Msg:
    """Asks until somebody hears. A request that nobody heard had no effect, so it is safe to repeat."""
    deadline, pause = time.monotonic() + seconds, 0.005
    while True:
        try:
            return await ask()
        except NoResponders:
            if time.monotonic() + pause > deadline:
                raise
        await anyio.sleep(pause)
        pause = min(2 * pause, 0.1)
