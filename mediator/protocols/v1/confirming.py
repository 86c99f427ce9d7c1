"""Learning that a wallet has read what was written to its socket: it answers a ping frame that was sent after it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio

from mediator.protocols.request import Socket

T = TypeVar("T")


@asynccontextmanager
async def confirming(
    socket: Socket,
    on_read: Callable[[list[T]], Awaitable[None]],
    before_ping: Callable[[list[T]], Awaitable[None]] | None = None,
) -> AsyncIterator[Callable[[T], None]]:
    """Gives a function to call for each message that was written. Those of one round trip share the next ping."""
    written: list[T] = []

    async def confirm() -> None:
        while messages := written[:]:
            if before_ping:
                await before_ping(messages)
            await socket.round_trip()
            await on_read(messages)
            del written[: len(messages)]

    async with anyio.create_task_group() as tasks:

        def note(message: T) -> None:
            if not written:
                tasks.start_soon(confirm)
            written.append(message)

        yield note
        tasks.cancel_scope.cancel()
