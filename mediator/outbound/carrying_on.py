"""Mail keeps flowing without webhooks, posts and pushes, so no fault in them may end the node."""

import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn, TypeVar

import anyio
import msgspec

from bridge.link.connection import Link
from bridge.link.duty import Deposed, Duty
from bridge.records import Unknown

log = logging.getLogger(__name__)

T = TypeVar("T")
_STOP_SECONDS = 1.0


@contextmanager
def carrying_on(link: Link, doing: str) -> Iterator[None]:
    """Ends the block at any error, reports it, and carries on after the block."""
    try:
        with link.faults.reported(doing):
            yield
    except Deposed:
        raise
    except Exception as error:
        link.faults.crashed(doing, error)


async def persist(link: Link, doing: str, work: Callable[[], Awaitable[object]]) -> NoReturn:
    while True:
        with carrying_on(link, doing):
            await work()
        await anyio.sleep(1)


class Progress(msgspec.Struct):
    holder: str = ""
    # Through which sequence of each mail stream the work is done, for work that keeps such a position.
    mail: list[int] = []
    unknown: Unknown = {}


async def stand_by(
    link: Link, job: str, work: Callable[[Duty[Progress], Progress], Awaitable[None]]
) -> NoReturn:
    """Runs `work` whenever this node has the duty, and cancels it when the duty is lost."""
    duty = Duty(link, job, Progress)

    async def serve() -> None:
        try:
            async with duty.held() as progress:
                await duty.until_alone()
                log.debug("this node has the duty for %s", job)
                await persist(link, f"the duty for {job}", partial(work, duty, progress))
        except Deposed:
            log.info("another node has taken over the duty for %s", job)

    await persist(link, f"taking the duty for {job}", serve)


async def work_through(
    link: Link,
    doing: str,
    take: Callable[[], Awaitable[T]],
    work: Callable[[T], Awaitable[object]],
    at_once: int,
) -> None:
    """Works on what `take` gives, `at_once` at a time. When cancelled, it lets that work go on for a moment."""
    slots, stops_at = anyio.Semaphore(at_once), math.inf
    under_way: set[anyio.CancelScope] = set()

    async def see_through(item: T) -> None:
        # Shielded, since a request that is cut short by a stop has to be made again.
        with anyio.CancelScope(shield=True, deadline=stops_at) as scope, carrying_on(link, doing):
            under_way.add(scope)
            try:
                await work(item)
            finally:
                under_way.remove(scope)
                slots.release()

    async def start_all() -> None:
        while True:
            await slots.acquire()
            try:
                tasks.start_soon(see_through, await take())
            except BaseException:
                slots.release()
                raise

    async with anyio.create_task_group() as tasks:
        try:
            await persist(link, doing, start_all)
        finally:
            stops_at = anyio.current_time() + _STOP_SECONDS
            for scope in under_way:
                scope.deadline = stops_at
