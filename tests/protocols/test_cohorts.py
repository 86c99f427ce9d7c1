import asyncio

from mediator.protocols.cohorts import LARGEST, Cohorts


async def test_a_cohort_waits_only_while_requests_keep_coming():
    cohorts, members = Cohorts(), []
    for _ in range(5):
        members.append(cohorts.join())
        await asyncio.sleep(0)
    assert not any(member.done() for member in members)
    members.pop(0).cancel()
    for _ in range(5):
        await asyncio.sleep(0)
    assert all(member.done() for member in members)


async def test_requests_that_never_stop_coming_do_not_hold_the_first():
    cohorts = Cohorts()
    first = cohorts.join()
    for _ in range(LARGEST):
        cohorts.join()
        await asyncio.sleep(0)
    assert first.done()
