"""An account that may keep only what has three replicas, as hosted NATS systems hand them out."""

from contextlib import ExitStack, closing
from typing import NamedTuple

import pytest

from bridge.errors import Unavailable
from bridge.link.consumers import Consumer
from bridge.link.starting import patiently
from bridge.link.streams import call
from mediator.doctor.examination import examine
from support.agent import Agent
from support.mail_tools import drain
from support.nats_secrets import Operator
from support.nats_server import cluster, url_of
from support.posted_agent import Endpoints
from support.receivers import HttpReceiver
from support.site import fill, until
from support.waiting import eventually

pytestmark = pytest.mark.cluster


class System(NamedTuple):
    url: str
    creds: str
    keys: str


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiers")
    operator = Operator(tiered_limits={"R3": {"disk_storage": -1, "streams": -1, "consumer": -1}})
    with ExitStack() as cleanup:
        for server in (servers := cluster(folder)):
            server.config |= operator.config
            cleanup.callback(server.kill)
            server.start()
        yield System(url_of(servers), str(operator.creds(folder / "creds")), str(folder / "keys.json"))


def signed_in(system):
    return {"nats_creds_file": system.creds, "keys_file": system.keys}


def test_the_log_pickups_posts_expiry_and_webhooks_work(system, start_nodes, cleanup):
    hook, endpoints = (cleanup.enter_context(closing(one)) for one in (HttpReceiver(), Endpoints()))
    settings = hook.settings | {"WEBHOOK_EVENTS": "*", "OUTBOUND_ALLOW": "127.0.0.1"}
    settings |= {"NATS_CREDS_FILE": system.creds, "NATS_PREFIX": "whole", "RETENTION_DAYS": 10 / 86_400}
    (node,) = start_nodes(1, system.url, **settings)
    absent, wallet, posted = Agent.enrolled(node), Agent.enrolled(node), endpoints.enrol(node)
    absent.receive_mail("expires")
    wallet.receive_mail(*range(7))
    assert wallet.drain(3) == list(range(7))
    posted.receive_mail("posted")
    assert eventually(posted.taken) == ["posted"]

    def told(kind, **data):
        events = [post.event for post in hook.posts if f".{kind}." in post.event["type"]]
        return len({event["id"] for event in events if data.items() <= event["data"].items()})

    eventually(lambda: told("delivery.acknowledged") == 8 and told("delivery.failed", reason="expired") == 1)
    assert absent.count() == 0
    assert "failed:" not in node.log


async def test_doctor_compares_the_copies_and_pickups_use_consumers(site, system):
    async with site.store(system.url, **signed_in(system)) as store:
        payloads = [b"%d" % number * 500 for number in range(10)]
        mailbox = await fill(store, "did:example:bob", *payloads)

        async def pulled_pages():
            """A follower that has not applied the last write yet gives no page, and the leader is read."""
            for limit, max_bytes, expected in ((10, 10**6, 10), (3, 10**6, 3), (10, 2500, 2)):
                page = await store.pickup.fetch(mailbox, limit, None, max_bytes, after="")
                assert [mail.payload for mail in page] == payloads[: max(expected, len(page))]
                if not store.reader.drain_of(mailbox):
                    return False
            return True

        await until(pulled_pages)
        assert await drain(store, mailbox) == payloads
        assert not any(store.link.faults.counts.values())
    found = {one.check: one for one in await examine(site.settings(system.url, **signed_in(system)))}
    assert (found["storage"].status, found["copies"].status) == ("ok", "ok"), found


async def test_a_consumer_that_has_moved_to_another_copy_is_not_believed(site, system):
    async with site.store(system.url, **signed_in(system)) as store:
        mailbox = await fill(store, "did:example:eve", b"one", b"two")
        stream, subject = store.mailboxes.stream(mailbox), store.mailboxes.subject(mailbox)
        consumer = await Consumer.create(stream, subject)
        await stream.call("CONSUMER.LEADER.STEPDOWN", {}, consumer.name)

        async def moved():
            info = await call(store.link, f"CONSUMER.INFO.{stream.name}.{consumer.name}")
            return info["cluster"].get("leader") not in (None, consumer.server)

        await patiently(lambda: until(moved))
        with pytest.raises(Unavailable, match="moved"):
            await consumer.pull(2)


async def test_replicas_for_which_there_is_no_tier_are_refused_by_its_name(site, system):
    given = signed_in(system) | {"nats_replicas": 1, "nats_prefix": "single"}
    assert "no tier R1, only R3" in await site.refusal(system.url, **given)
    findings = await examine(site.settings(system.url, **given))
    assert [one.status for one in findings if "no tier R1, only R3" in one.detail] == ["failure"]
