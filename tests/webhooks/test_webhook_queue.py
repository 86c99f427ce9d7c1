import random
import time
from datetime import UTC, datetime

import anyio
import msgspec
import pytest

from bridge.concurrency import background, each
from bridge.link.starting import connected
from bridge.link.streams import Stream, call
from bridge.log.events import Data
from bridge.webhooks.attempts import Attempt
from bridge.webhooks.queue import WebhookQueue
from bridge.webhooks.relay import Relay
from mediator.config.settings import Settings
from mediator.runtime.store_setup import keys_for, open_store

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store(nats_server, tmp_path):
    settings = Settings(nats_url=nats_server.url, data_dir=tmp_path)
    async with connected(settings.nats_options()) as link:
        yield await open_store(settings, link, await keys_for(settings, link))


async def narrow(store, role, **limits):
    name = store.link.names.stream(role)
    await call(store.link, f"STREAM.UPDATE.{name}", await Stream(store.link, name).config() | limits)


async def record(queue, number, outcome):
    await queue.record(Attempt(0, datetime.now(UTC), str(number), "type", 1, outcome, 500, "refused"), b"{}")


async def all_pages(queue, limit, **options):
    found = []
    while page := await queue.attempts(found[-1].position if found else None, limit, **options):
        assert len(page) <= limit
        found += page
    return [int(attempt.event_id) for attempt in found]


async def test_pages_hold_every_attempt_once_and_ordinary_ones_push_out_no_failure(store):
    queue, kept = WebhookQueue(store.link), 40
    assert await queue.attempts(None, 10) == []
    await narrow(store, "ATTEMPTS", max_msgs_per_subject=kept)
    failed = {0, 1, 299, *random.Random(1).sample(range(300), 15)}
    for number in range(300):
        await record(queue, number, "failed" if number in failed else "retrying")
        if number in failed and number % 2:
            assert await queue.replay((await queue.attempts(None, 1))[0].position)

    ordinary = [number for number in range(300) if number not in failed][-kept:]
    assert await all_pages(queue, 4, failed_only=True) == sorted(failed, reverse=True)
    assert await all_pages(queue, 7) == sorted({*failed, *ordinary}, reverse=True)
    for attempt in await queue.attempts(2**70, 100, failed_only=True):
        assert attempt.replayed == bool(int(attempt.event_id) % 2)
    assert await queue.failures() == len(failed)
    assert [await queue.replay(position) for position in (-1, 0, 10**6, 2**70)] == [None] * 4


async def test_finding_an_old_failure_does_not_read_what_came_after_it(store):
    queue = WebhookQueue(store.link)
    await record(queue, 0, "failed")
    await each(lambda number: record(queue, number, "delivered"), range(1, 1000), 100)
    sent = store.link.client.stats["out_msgs"]
    assert [attempt.event_id for attempt in await queue.attempts(None, 50, failed_only=True)] == ["0"]
    assert store.link.client.stats["out_msgs"] - sent < 30


async def test_events_wait_in_the_log_while_the_queue_is_full(store):
    queue, log = WebhookQueue(store.link), store.log
    await narrow(store, "WEBHOOKS", max_bytes=8192)
    relay = Relay(log, queue, ["delivery.waiting"])
    batch = [log.event("delivery.waiting", f"e{n}", time.time(), None, Data()) for n in range(50)]
    posted = []
    async with background(relay.run):
        await anyio.wait_all_tasks_blocked()
        await log.append(log.subject("delivery.waiting"), msgspec.json.encode(batch), 0, "test")
        with anyio.fail_after(30):
            while (await call(store.link, "STREAM.INFO.mediator_WEBHOOKS"))["state"]["bytes"] < 7900:  # noqa: ASYNC110
                await anyio.sleep(0.05)
            assert (await queue.backlog()).pending < len(batch)
            for _ in batch:
                job = await queue.next()
                posted.append(msgspec.json.decode(job.data)["id"])
                await job.finish()
    assert sorted(posted) == sorted(event.id for event in batch)


async def test_the_mark_of_a_replay_goes_after_its_failure(store):
    queue, kept = WebhookQueue(store.link), 5
    await narrow(store, "ATTEMPTS", max_msgs_per_subject=kept)
    for number in range(40):
        await record(queue, number, "failed")
        if number != 38:
            assert await queue.replay((await queue.attempts(None, 1))[0].position) == "queued"

    marks = await Stream(store.link, store.link.names.stream("ATTEMPTS")).state("*.attempts.replayed.*")
    assert (len(marks.subjects), await queue.unreplayed()) == (kept - 1, 1)
