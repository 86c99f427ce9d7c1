"""One cluster and two nodes, which each test troubles in its own way and then leaves whole."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from faults.kinds import broken, paused
from faults.system import Cluster, ask, make_node, start_together

from bridge.log.record import shard_of_message
from support.agent import MEDIATION, PICKUP, Agent, labels, letter, letters
from support.node import Node
from support.proxy import Proxy
from support.waiting import eventually

# A node whose only server stays cut off for 30 s says so. The nodes are shared, so that may fall into any later test.
pytestmark = [pytest.mark.cluster, pytest.mark.logs_errors("NATS is up, but JetStream is not")]

MAILBOX_MESSAGES = 60
SETTINGS = {"MAILBOX_MAX_MESSAGES": MAILBOX_MESSAGES, "RATE_LIMIT": 0}


@dataclass
class Site:
    """Node `a` knows only the first server, and `b` only the second."""

    cluster: Cluster
    a: Node
    b: Node

    def is_whole(self):
        streams = ask(self.cluster.servers[0], "STREAM.LIST").get("streams") or []
        peers = [peer for stream in streams for peer in stream["cluster"].get("replicas", [])]
        current = peers and sum(peer["current"] for peer in peers) == 2 * len(streams)
        return current and self.a.is_ready() and self.b.is_ready()

    def lead(self, stream, server):
        def leads():
            if self.cluster.leader(stream) is server:
                return True
            preferred = {"placement": {"preferred": server.config["server_name"]}}
            ask(server, f"STREAM.LEADER.STEPDOWN.{stream}", preferred)
            return False

        eventually(leads, 60, 0.5)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with ExitStack() as cleanup:
        cluster = Cluster(folder, cleanup).start()
        urls = {"a": cluster.servers[0].url, "b": cluster.servers[1].url}
        nodes = [make_node(folder, *named, cleanup, **SETTINGS) for named in urls.items()]
        yield Site(cluster, *start_together(nodes))


@pytest.fixture
def site(started):
    eventually(started.is_whole, 90, 0.2)
    return started


def insist(agent, envelope):
    """The first answer that is not a 503."""
    return eventually(lambda: (answer := agent.post(envelope)).status != 503 and answer, 90)


def stream_of(wallet):
    wallet.receive_mail("where")
    (found,) = wallet.fetch()
    wallet.ack([found])
    return f"mediator_MAIL_{shard_of_message(found.id)}"


def delivery_request(wallet):
    return wallet.seal(PICKUP + "delivery-request", {"limit": MAILBOX_MESSAGES * 2})


def test_a_mailbox_filled_from_both_nodes_while_a_replica_restarts_keeps_what_it_accepted(site):
    wallet, replica = Agent.enrolled(site.a), site.cluster.servers[2]
    stream = stream_of(wallet)
    site.lead(stream, site.cluster.servers[0])
    wallet.receive_mail("oldest")

    def send(number):
        sender = wallet.at((site.a, site.b)[number % 2])
        return insist(sender, sender.wrap(wallet.did, letter(number))).status

    with ThreadPoolExecutor(8) as threads:
        sends = [threads.submit(send, number) for number in range(2 * MAILBOX_MESSAGES)]
        sends[10].result()
        replica.kill()
        replica.start()
    statuses = [sent.result() for sent in sends]
    accepted = [number for number, status in enumerate(statuses) if status == 200]
    assert (len(accepted), set(statuses)) == (MAILBOX_MESSAGES - 1, {200, 429})

    eventually(site.is_whole, 90, 0.2)
    for server in site.cluster.servers:
        site.lead(stream, server)
        oldest, *rest = labels(letters(insist(wallet, delivery_request(wallet)).message))
        assert (oldest, sorted(rest)) == ("oldest", accepted)


def test_leader_changes_in_the_middle_of_a_drain_lose_and_repeat_nothing(site):
    wallet, collected = Agent.enrolled(site.a), []
    stream = stream_of(wallet)
    wallet.receive_mail(*range(12))
    for server in site.cluster.servers * 2:
        batch = letters(insist(wallet, wallet.seal(PICKUP + "delivery-request", {"limit": 2})).message)
        site.lead(stream, server)
        received = {"message_id_list": [item.id for item in batch]}
        assert insist(wallet, wallet.seal(PICKUP + "messages-received", received)).status == 200
        collected += labels(batch)
    assert (collected, wallet.count()) == (list(range(12)), 0)


def test_pickups_succeed_while_a_server_that_leads_nothing_hangs(site):
    first, _, hanging = site.cluster.servers
    wallet = Agent.enrolled(site.a)
    for stream in (stream_of(wallet), "mediator_REGISTRY", "mediator_JOURNAL"):
        site.lead(stream, first)
    wallet.receive_mail(1, 2, 3)
    with paused(hanging):
        # It may have led the cluster itself. Reads fail during that election, and only its winner answers this.
        eventually(lambda: ask(first, "STREAM.NAMES").get("streams"), 90)
        # A new consumer lands on the hanging server one time in three.
        for _ in range(4):
            assert labels(wallet.fetch()) == [1, 2, 3]


def test_a_leader_that_is_cut_off_does_not_answer_from_its_own_copy(site):
    lonely = site.cluster.servers[0]
    awaiting, done = Agent.enrolled(site.a), Agent.enrolled(site.a)
    for stream in (stream_of(awaiting), stream_of(done), "mediator_REGISTRY"):
        site.lead(stream, lonely)
    done.receive_mail("acknowledged")
    received = {"message_id_list": [item.id for item in done.fetch()]}

    with broken(site.cluster.routes_of(lonely), Proxy.blackhole):
        assert insist(awaiting.at(site.b), awaiting.wrap(awaiting.did, letter("new"))).status == 200
        assert insist(done.at(site.b), done.seal(PICKUP + "messages-received", received)).status == 200
        newcomer = Agent(site.b)
        assert insist(newcomer, newcomer.seal(MEDIATION + "mediate-request")).status == 200
        # Long enough for the server to pass from believing that it leads to knowing that nobody does.
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            answers = [wallet.post(delivery_request(wallet)) for wallet in (awaiting, done)]
            answers.append(awaiting.forward(newcomer.did, "mail"))
            assert [answer.status for answer in answers] == [503] * 3
            assert not site.a.is_ready()
            time.sleep(0.2)
    assert labels(letters(insist(awaiting, delivery_request(awaiting)).message)) == ["new"]
    assert letters(insist(done, delivery_request(done)).message) == []


def test_a_node_leaves_a_server_that_is_cut_off_from_the_others(site, cleanup):
    lonely, *others = site.cluster.servers
    detour = Proxy(others[0].port)
    cleanup.callback(detour.close)
    detour.cut()
    node = make_node(
        site.a.folder.parent, "c", f"{lonely.url},{detour.nats_url}", cleanup, **SETTINGS
    ).start()
    detour.heal()
    wallet = Agent.enrolled(node)
    with broken(site.cluster.routes_of(lonely), Proxy.cut):
        assert insist(wallet, wallet.wrap(wallet.did, letter("mail"))).status == 200
        assert labels(letters(insist(wallet, delivery_request(wallet)).message)) == ["mail"]


def test_a_node_starts_and_finds_everything_while_one_server_is_down(site, cleanup):
    wallet, dids = Agent.enrolled(site.a), [Agent(site.a).did for _ in range(5)]
    assert {wallet.update(did, "add") for did in dids} == {"success"}
    wallet.receive_mail("before")
    down = site.cluster.servers[2]
    down.kill()
    cleanup.callback(down.start)
    wallet = wallet.at(make_node(site.a.folder.parent, "d", site.cluster.url, cleanup, **SETTINGS).start())
    listed = insist(wallet, wallet.seal(MEDIATION + "recipient-query")).message.body["dids"]
    assert [item["recipient_did"] for item in listed] == dids
    assert insist(wallet, wallet.wrap(dids[0], letter("after"))).status == 200
    assert labels(letters(insist(wallet, delivery_request(wallet)).message)) == ["before", "after"]
