"""Counting what a request stores against its client's part of each store. See `bridge/room.py`."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from bridge.room import CLIENT, Client, PartTaken
from mediator.protocols import problems
from mediator.protocols.request import Request

R = TypeVar("R", bound=Request)
T = TypeVar("T")


async def charged(handler: Callable[[R], Awaitable[T]], request: R) -> T:
    """Runs the handler. A delivery that it starts goes on being counted against the same client."""
    before = CLIENT.set(Client(request.peer.client if request.services.settings.rate_limit else None))
    try:
        return await handler(request)
    except PartTaken as error:
        raise problems.part_taken(error.store) from None
    finally:
        CLIENT.reset(before)
