import asyncio
import json
import threading
import time
from contextlib import closing

import pytest
from standardwebhooks.webhooks import Webhook

from bridge.errors import SetupError
from bridge.link.options import NatsOptions
from bridge.link.starting import connected
from bridge.webhooks.queue import WebhookQueue
from mediator.config.settings import load_settings
from mediator.outbound.webhooks import (
    BACKOFF,
    FAILURES_BEFORE_SPACING,
    POSTS_AT_ONCE,
    retries_within,
)
from support.agent import Agent, letter
from support.jetstream import events, with_nats
from support.receivers import SECRET, HttpReceiver
from support.waiting import eventually
from support.web_server import WebServer


@pytest.fixture
def receiver(cleanup):
    return lambda *args, **options: cleanup.enter_context(closing(HttpReceiver(*args, **options)))


def ask(node, question):
    async def run():
        async with connected(NatsOptions((node.nats_url,), "mediator")) as link:
            return await question(WebhookQueue(link))

    return asyncio.run(run())


def attempts(node, **options):
    return ask(node, lambda queue: queue.attempts(None, 100, **options))


def pending(node):
    return ask(node, WebhookQueue.backlog).pending


def ids(found):
    return sorted(event["id"] for event in found)


@pytest.mark.long
def test_by_default_failures_and_waiting_mail_are_posted_signed_and_history_is_not(start_mediator, receiver):
    node, hook = start_mediator(), receiver()
    assert Agent(node).forward("did:example:nobody", "lost").status == 404
    eventually(lambda: events(node.nats_url, "delivery.failed"))
    history = ids(events(node.nats_url))

    agent = Agent.enrolled(node.restart(**hook.settings))
    agent.receive_mail("one")
    assert agent.forward("did:example:nobody", "lost").status == 404
    eventually(lambda: len(hook.posts) >= 2 and not pending(node))

    assert sorted(post.event["type"] for post in hook.posts) == [
        "mediator.delivery.failed.v1",
        "mediator.delivery.waiting.v1",
    ]
    for post in hook.posts:
        event = Webhook(SECRET).verify(post.body, post.headers)
        assert event in events(node.nats_url) and event["id"] not in history
        assert post.headers["webhook-id"] == event["id"]
        assert post.headers["content-type"] == "application/cloudevents+json"


def test_nodes_post_every_event_of_a_new_store_once_between_them(start_nodes, nats_server, receiver):
    hook = receiver()
    nodes = start_nodes(2, nats_server.url, WEBHOOK_EVENTS="*", **hook.settings)
    for number in range(10):
        agent = Agent.enrolled(nodes[number % 2])
        agent.receive_mail("a", "b", "c")
        agent.drain()
    eventually(lambda: len(events(nats_server.url, "delivery.acknowledged")) == 30)
    eventually(lambda: ids(hook.taken()) == ids(events(nats_server.url)) and not pending(nodes[0]))
    assert len(hook.posts) == len(events(nats_server.url)) >= 100


def test_an_event_that_fails_holds_up_no_other_and_can_be_replayed(start_mediator, receiver):
    hook = receiver(lambda post: 307 if "failed" in post.event["type"] else 200)
    node = start_mediator(WEBHOOK_RETRY_SECONDS=2, **hook.settings)
    agent = Agent.enrolled(node)
    agent.forward("did:example:nobody", "lost")
    eventually(lambda: hook.posts)
    agent.receive_mail("one")

    (failure,) = eventually(lambda: attempts(node, failed_only=True))
    assert [post.event["type"] for post in hook.posts if post.status == 200] == [
        "mediator.delivery.waiting.v1"
    ]
    assert (failure.attempt, failure.status, failure.error) == (3, 307, "redirects are not followed")
    assert {post.path for post in hook.posts} == {"/hook"}
    own = [attempt for attempt in attempts(node) if attempt.event_id == failure.event_id]
    assert [attempt.outcome for attempt in own] == ["failed", "retrying", "retrying"]
    assert not ask(node, lambda queue: queue.replay(own[-1].position))

    hook.answer = lambda post: 200
    for _ in range(2):
        assert ask(node, lambda queue: queue.replay(failure.position))
    eventually(lambda: failure.event_id in ids(hook.taken()) and not pending(node))
    assert ids(hook.taken()).count(failure.event_id) == 1
    assert [attempt.replayed for attempt in attempts(node, failed_only=True)] == [True]


@pytest.mark.slow
def test_events_outlast_a_dead_receiver_and_a_restart_and_the_url_stays_out_of_the_log(
    start_mediator, receiver
):
    hook = receiver(listening=False)
    node = start_mediator(**hook.settings | {"WEBHOOK_URL": f"{hook.url}/t0ken", "LOG_LEVEL": "debug"})
    for _ in range(3):
        Agent.enrolled(node).receive_mail("one")
    eventually(lambda: len({attempt.event_id for attempt in attempts(node)}) == 3)
    assert {attempt.error for attempt in attempts(node)} == {"could not connect"}
    backlog = ask(node, WebhookQueue.backlog)
    assert backlog.pending == 3 and backlog.oldest_seconds > 0

    assert node.stop() == 0
    hook.start()
    node.start()
    eventually(lambda: not pending(node), 60)
    assert ids(hook.taken()) == ids(events(node.nats_url, "delivery.waiting"))
    assert "a webhook failed: could not connect" in node.log
    assert "t0ken" not in node.log and f":{hook.port}" not in node.log


@pytest.mark.long
def test_a_receiver_that_hangs_holds_up_neither_mail_nor_a_stop(start_mediator, receiver, cleanup):
    released = threading.Event()
    hook = receiver(lambda post: released.wait(120) and 200)
    cleanup.callback(released.set)
    node = start_mediator(**hook.settings)
    agent = Agent.enrolled(node)
    agent.receive_mail("one")
    (first,) = eventually(lambda: list(hook.posts))
    assert agent.drain() == ["one"]
    assert node.stop() == 0
    assert first.status == 0

    released.set()
    node.start()
    eventually(lambda: not pending(node), 60)
    assert [post.event for post in hook.posts] == [first.event] * 2


@pytest.mark.slow
def test_posts_to_a_receiver_that_is_down_are_spaced_until_it_is_back(start_mediator, receiver):
    hook = receiver(lambda post: 503)
    node = start_mediator(WEBHOOK_EVENTS="accepted", **hook.settings)
    agent, count = Agent.enrolled(node), 120
    for start in range(0, count, 10):
        assert agent.post(agent.wrap(agent.did, *map(letter, range(start, start + 10)))).status == 200
    # Posts that were under way when the spacing began are not spaced.
    spaced = FAILURES_BEFORE_SPACING + POSTS_AT_ONCE + 1
    eventually(lambda: len(hook.posts) > spaced)
    began, before = time.monotonic(), len(hook.posts)
    eventually(lambda: len(hook.posts) >= before + 10)
    assert time.monotonic() - began > 0.4

    hook.answer = lambda post: 200
    eventually(lambda: len(hook.taken()) == count, 60)
    assert node.log.count("a webhook failed") == node.log.count("takes events again") == 1


@pytest.mark.long
@pytest.mark.logs_errors("webhooks are stopped, because the receiver answered 410")
def test_retry_after_holds_back_every_event_and_410_stops_all_until_a_replay(start_mediator, cleanup):
    answers = [(429, {"Retry-After": "2"})]
    hook = cleanup.enter_context(closing(WebServer(lambda _: answers.pop(0) if answers else 200)))
    node = start_mediator(WEBHOOK_URL=hook.url, WEBHOOK_SECRET=SECRET, WEBHOOK_EVENTS="granted")
    Agent.enrolled(node)
    eventually(lambda: attempts(node))
    Agent.enrolled(node)
    eventually(lambda: len(hook.received) == 3 and not pending(node))
    assert hook.received[1].time - hook.received[0].time >= 2

    answers.append(410)
    Agent.enrolled(node)
    (failure,) = eventually(lambda: attempts(node, failed_only=True))
    assert (failure.attempt, failure.error) == (1, "the receiver asked for no more events")
    assert failure.mailbox == hook.received[-1].json["subject"]
    Agent.enrolled(node.restart())
    eventually(lambda: "webhooks are stopped, because the receiver answered 410" in node.log)
    assert (len(hook.received), pending(node), ask(node, WebhookQueue.unreplayed)) == (4, 1, 1)

    assert [ask(node, lambda queue: queue.replay_all(failure.position)) for _ in range(2)] == [1, 0]
    eventually(
        lambda: attempts(node, failed_only=True)[0].replay_outcome == "delivered" and not pending(node)
    )
    assert (len(hook.received), ask(node, WebhookQueue.unreplayed)) == (6, 0)


@pytest.mark.logs_errors(
    "(queueing events for|posting) webhooks failed: (a batch of events|an event has)",
    "reading the log failed: (a batch of events|an event has)",
)
def test_records_that_cannot_be_read_are_reported_and_cost_their_neighbours_nothing(start_mediator, receiver):
    hook = receiver()
    node = start_mediator(**hook.settings)
    Agent.enrolled(node).receive_mail("one")
    eventually(hook.taken)
    later = {
        "id": "later",
        "type": "mediator.delivery.failed.v1",
        "data": {"reason": "new", "more": 1},
        "x": 2,
    }

    async def write(client):
        for subject, data in (
            ("events.delivery.failed", b"\xff"),
            ("events.delivery.failed", json.dumps([{"id": 7}, later]).encode()),
            ("webhooks.event", b"{}"),
            ("attempts.made.failed", b"\x09"),
        ):
            await client.request(f"mediator.{subject}", data, timeout=30)

    with_nats(node.nats_url, write)
    eventually(lambda: later in hook.taken() and not pending(node))
    eventually(lambda: "later" in [attempt.event_id for attempt in attempts(node)])
    assert len(attempts(node)) >= 2
    assert "queueing events for webhooks failed" in node.log and "posting webhooks failed" in node.log


def test_retries_begin_soon_and_last_as_long_as_asked():
    pauses = [min(BACKOFF.usual(number), left) for number, left in enumerate(retries_within(86_400), 1)]
    assert pauses[0] <= 1 and max(pauses) == 600 and sum(pauses) == 86_400
    assert retries_within(0) == []


@pytest.mark.parametrize("secret", ["hunter2", "whsec_", "whsec_" + "ab-_" * 8, "whsec_" + "a" * 33])
def test_a_secret_that_is_short_or_not_base64_is_refused_by_name(secret):
    with pytest.raises(SetupError, match=r"^WEBHOOK_SECRET: expected"):
        load_settings(webhook_url="http://127.0.0.1:1", webhook_secret=secret)
