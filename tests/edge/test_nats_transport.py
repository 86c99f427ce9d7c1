"""DIDComm as NATS requests, to a mediator on a server with the stock `max_payload`."""

import asyncio
import json
from contextlib import suppress

import nats.errors
import pytest
from nats.micro.service import ServiceInfo, ServiceStats

from support.agent import MEDIATION, PICKUP, Agent, labels, letter
from support.jetstream import with_nats
from support.nats_agent import NatsAgent
from support.nats_server import NatsServer
from support.node import Node
from support.waiting import eventually

MAX_PAYLOAD = 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = NatsServer(tmp_path_factory.mktemp("nats")).start()
    yield server
    server.kill()


@pytest.fixture(scope="module")
def node(server, tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("node"), NATS_URL=server.url, MAILBOX_MAX_MESSAGES=8).start()
    yield node
    node.stop()


def discover(node, subject):
    return json.loads(with_nats(node.nats_url, lambda client: client.request(subject, timeout=10)).data)


def test_an_agent_needs_no_http(node):
    bob = NatsAgent.enrolled(node)
    bob.receive_mail("one", "two")
    Agent(node).forward(bob.did, "three")
    assert bob.drain() == ["one", "two", "three"]


def test_the_replies_are_those_of_http(node):
    bob, full = Agent.enrolled(node), Agent.enrolled(node)
    full.receive_mail(*"12345678")
    envelopes = [
        bob.seal("trust-ping/2.0/ping"),
        bob.wrap(bob.did, letter("one")),
        bob.wrap("did:example:nobody", letter("one")),
        bob.wrap(full.did, letter("nine")),
        bob.seal(PICKUP + "live-delivery-change", {"live_delivery": True}),
        bob.seal(MEDIATION + "mediate-request", anonymous=True),
        b"not an envelope",
        b" ",
    ]

    def seen(answer):
        message = answer.raw and (answer.message.type, answer.message.body)
        return answer.status, answer.headers.get("Content-Type"), answer.headers.get("Retry-After"), message

    answers = [NatsAgent(node, bob.identity).post(envelope) for envelope in envelopes]
    assert list(map(seen, answers)) == [seen(bob.post(envelope)) for envelope in envelopes]
    assert [answer.status for answer in answers] == [200, 200, 404, 429, 400, 403, 400, 400]
    codes = [answer.headers.get("Nats-Service-Error-Code") for answer in answers]
    assert codes == [None, None, "404", "429", "400", "403", "400", "400"]


def test_it_is_found_as_a_micro_service(node):
    info = ServiceInfo.from_dict(discover(node, "$SRV.INFO"))
    assert [(one.subject, one.queue_group) for one in info.endpoints] == [("mediator.didcomm", "mediator")]
    assert discover(node, f"$SRV.PING.mediator.{info.id}")["type"] == "io.nats.micro.v1.ping_response"

    def stats():
        return ServiceStats.from_dict(discover(node, "$SRV.STATS.mediator")).endpoints[0]

    before = stats()
    NatsAgent.enrolled(node).post(b"{}")
    after = stats()
    assert (after.num_requests - before.num_requests, after.num_errors - before.num_errors) == (2, 1)
    assert after.last_error == "400:Bad Request"


def test_deliveries_stay_within_max_payload(node):
    bob = NatsAgent.enrolled(node)
    bob.receive_mail(*"abcde", size=300_000)
    first = bob.request(PICKUP + "delivery-request", {"limit": 10})
    assert MAX_PAYLOAD / 2 < len(first.raw) < MAX_PAYLOAD
    assert bob.drain() == list("abcde")


def test_a_message_that_no_reply_can_carry_is_named_and_kept(node):
    bob = Agent.enrolled(node)
    size = next(
        size
        for size in range(MAX_PAYLOAD * 3 // 4, 0, -64)
        if len(bob.wrap(bob.did, letter("large", size))) <= MAX_PAYLOAD
    )
    bob.receive_mail("large", size=size)
    answer = NatsAgent(node, bob.identity).request(PICKUP + "delivery-request", {"limit": 1})
    assert answer.problem == (413, "e.p.me.res.net")
    assert bob.drain() == ["large"]


def test_a_forward_needs_no_reply_subject(node):
    bob = Agent.enrolled(node)
    with_nats(node.nats_url, lambda c: c.publish("mediator.didcomm", bob.wrap(bob.did, letter("one"))))
    assert labels(eventually(bob.fetch)) == ["one"]


def test_replies_go_to_inboxes_only(node):
    ping = Agent(node).seal("trust-ping/2.0/ping")

    async def replied_to(client):
        heard = []

        async def hear(msg):
            heard.append(msg.subject)

        elsewhere = ("orders.new", "mediator.elsewhere", "_INBOX.mediator.node.1", "$OTHER.API")
        for subject in (*elsewhere, "_INBOX.mine"):
            await client.subscribe(subject, cb=hear)
            await client.publish("mediator.didcomm", ping, reply=subject)
            await client.publish("$SRV.PING", reply=subject)
        while heard.count("_INBOX.mine") < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await client.request("mediator.didcomm", ping, timeout=10)
        return set(heard)

    assert with_nats(node.nats_url, replied_to) == {"_INBOX.mine"}


def test_it_serves_again_after_nats_restarts(node, server):
    bob = NatsAgent.enrolled(node)
    bob.receive_mail("before")
    instance = discover(node, "$SRV.PING")["id"]
    server.kill()
    server.start()

    def serves():
        with suppress(nats.errors.NoRespondersError):
            return bob.forward(bob.did, "after").status == 200

    eventually(serves)
    assert bob.drain() == ["before", "after"]
    assert discover(node, "$SRV.PING")["id"] == instance
