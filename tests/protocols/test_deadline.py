import asyncio

import pytest

from mediator.protocols.deadline import Deadline


async def wait_under(deadline, event, entered=None):
    with deadline:
        if entered:
            entered.set()
        await event.wait()
    return "done"


async def test_each_block_that_hangs_is_ended_and_one_that_finishes_is_not():
    deadline, never, ready = Deadline(0.05), asyncio.Event(), asyncio.Event()
    ready.set()
    for _ in range(2):
        hanging = [asyncio.create_task(wait_under(deadline, never)) for _ in range(3)]
        assert await wait_under(deadline, ready) == "done"
        # This task outlives its own block's deadline, and is left alone.
        outcomes = await asyncio.gather(*hanging, return_exceptions=True)
        assert list(map(type, outcomes)) == [TimeoutError] * 3


async def test_a_block_that_began_later_gets_its_whole_time():
    deadline, never, loop = Deadline(0.2), asyncio.Event(), asyncio.get_running_loop()
    first = asyncio.create_task(wait_under(deadline, never))
    await asyncio.wait([first], timeout=0.1)
    began = loop.time()
    with pytest.raises(TimeoutError):
        await wait_under(deadline, never)
    assert loop.time() - began >= 0.19
    assert isinstance(first.exception(), TimeoutError)
    assert not asyncio.current_task().cancelling()


async def test_a_cancellation_from_outside_stays_one():
    entered = asyncio.Event()
    task = asyncio.create_task(wait_under(Deadline(60), asyncio.Event(), entered))
    await entered.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
