"""Polls share a reading of their shard, and none is wrongly empty."""

import asyncio
import itertools
import random

import pytest

from bridge.link.streams import call
from bridge.names import shard_of
from mediator.mailbox import Mailbox
from mediator.telemetry.instruments import Instruments
from support.mail_tools import drain, enrol, offer
from support.site import until


@pytest.fixture(autouse=True)
def lasting_trust(monkeypatch):
    """So that only evidence, and no lapse of time, can make these tests pass."""
    monkeypatch.setattr("bridge.timing.COVERAGE_SECONDS", 600)


async def neighbours(store, count):
    """Accounts of one shard, whose mailboxes a poll has found empty."""
    found = []
    for number in itertools.count():
        account = await enrol(store, f"did:example:{number}")
        if shard_of(account.mailbox) == 0:
            assert not await store.pickup.fetch(account.mailbox, 10)
            found.append(account)
        if len(found) == count:
            return found
    raise AssertionError


def still_empty(store, account):
    mailbox = Mailbox(store, Instruments(store.link.clock), account)
    return asyncio.create_task(mailbox.is_still_empty(), name="poll")


def watch_readings(store, monkeypatch, after=lambda: asyncio.sleep(0)):
    stream, readings = store.mailboxes.shards[0], []
    read = stream.state

    async def watched(subject=""):
        state = await read(subject)
        if asyncio.current_task().get_name() == "poll":
            readings.append(state)
            await after()
        return state

    monkeypatch.setattr(stream, "state", watched)
    return readings


async def test_polls_that_come_together_take_one_reading_although_others_get_mail(site, server, monkeypatch):
    async with site.store(server.url) as store:
        busy, *idle = await neighbours(store, 4)
        assert await offer(store, busy)
        readings = watch_readings(store, monkeypatch)
        answers = await asyncio.gather(*(still_empty(store, account) for account in (busy, *idle)))
        assert (answers, len(readings)) == ([False, True, True, True], 1)


async def test_mail_that_another_node_has_stored_is_never_missed(site, server):
    async with site.store(server.url) as store, site.store(server.url) as other:
        bob, carol = await neighbours(store, 2)
        assert await offer(other, bob)
        assert await offer(store, carol)
        assert not await still_empty(store, bob)
        assert len(await store.pickup.fetch(bob.mailbox, 10)) == 1


async def test_a_poll_does_not_rest_on_a_reading_that_began_before_it(site, server, monkeypatch):
    async with site.store(server.url) as store, site.store(server.url) as other:
        bob, carol = await neighbours(store, 2)
        answered = asyncio.Event()
        readings = watch_readings(store, monkeypatch, answered.wait)
        early = still_empty(store, carol)
        await until(lambda: asyncio.sleep(0, readings))
        assert await offer(other, bob)
        late = still_empty(store, bob)
        await asyncio.sleep(0)
        answered.set()
        assert (await early, await late) == (True, False)


async def test_a_poll_that_gives_up_leaves_the_others_to_count_for_themselves(site, server):
    async with site.store(server.url) as store:
        bob, carol = await neighbours(store, 2)
        first, second = (still_empty(store, account) for account in (bob, carol))
        await asyncio.sleep(0)
        first.cancel()
        assert not await second
        assert await still_empty(store, carol)


async def test_a_store_that_comes_back_as_long_but_with_other_mail_is_read_anew(site, server):
    async with site.store(server.url) as store, site.store(server.url) as other:
        bob, carol = await neighbours(store, 2)
        assert await offer(store, carol)
        assert await still_empty(store, bob)
        shard, session = store.mailboxes.shards[0], store.link.session
        config = await shard.config()
        await call(other.link, f"STREAM.DELETE.{shard.name}")
        await call(other.link, f"STREAM.CREATE.{shard.name}", config)
        assert await offer(other, bob)
        store.link.move_on()
        await until(lambda: asyncio.sleep(0, store.link.session > session))
        assert not await still_empty(store, bob)


async def test_in_any_order_of_polls_and_forwards_accepted_mail_is_seen(site, server, monkeypatch):
    monkeypatch.setattr("bridge.timing.COVERAGE_SECONDS", 0.05)
    chance, shared = random.Random(1), []

    async def live_as(account):
        for _ in range(60):
            if sent := chance.random() < 0.1:
                assert await offer(chance.choice([store, store, store, other]), account)
            shared.append(await still_empty(store, account))
            assert (0 if shared[-1] else len(await drain(store, account.mailbox))) == sent

    async with site.store(server.url) as store, site.store(server.url) as other:
        await asyncio.gather(*map(live_as, await neighbours(store, 6)))
    assert any(shared)
