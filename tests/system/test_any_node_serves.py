"""Whatever a wallet does on one node holds on the other, on one server and on three."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from faults.system import Cluster, make_node, proxy, start_together

from mediator.didcomm.identity import Identity
from mediator.didcomm.v2.rotation import make_from_prior
from support.agent import MEDIATION, PICKUP, Agent, labels, letter, letters
from support.jetstream import api, mail_streams
from support.nats_server import NatsServer
from support.node import Node
from support.proxy import Proxy
from support.waiting import eventually

MAILBOX_MESSAGES = 30


@dataclass
class Pair:
    a: Node
    b: Node
    link_of_b: Proxy
    nats_url: str


@pytest.fixture(scope="module", params=["one server", pytest.param("three", marks=pytest.mark.cluster)])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    with ExitStack() as cleanup:
        if request.param == "three":
            first, _, last = Cluster(folder, cleanup).start().servers
        else:
            first = last = NatsServer(folder / "nats").start()
            cleanup.callback(first.kill)
        link = proxy(last.port, cleanup, nats=True)
        settings = {"MAILBOX_MAX_MESSAGES": MAILBOX_MESSAGES, "RATE_LIMIT": 0}
        urls = {"a": first.url, "b": link.nats_url}
        nodes = start_together([make_node(folder, *named, cleanup, **settings) for named in urls.items()])
        yield Pair(*nodes, link, first.url)


def live_mail(wallet, socket, count):
    return [item for _ in range(count) for item in letters(wallet.next_message(socket))]


def warm(agent, did):
    """Forwards in quick succession, after which the agent's node answers for this DID from its cache."""
    for number in range(3):
        assert agent.forward(did, f"warm-{number}").status == 200


def test_a_socket_gets_mail_sent_to_the_other_node_once_and_in_order(pair):
    wallet, names = Agent.enrolled(pair.a), [str(number) for number in range(20)]
    with wallet.socket() as socket:
        wallet.go_live(socket)
        wallet.at(pair.b).receive_mail(*names)
        wallet.receive_mail("last")
        assert labels(live_mail(wallet, socket, 21)) == [*names, "last"]


def test_a_socket_gets_mail_whose_wake_up_was_lost(pair, cleanup):
    wallet, drop = Agent.enrolled(pair.a), pair.link_of_b.drop("mediator.wake")
    cleanup.callback(pair.link_of_b.heal)
    with wallet.socket() as socket:
        wallet.go_live(socket)
        # A new listener may look once of its own accord, so only the later rounds rest on finding the gap.
        for name in ("first", "second", "third"):
            wallet.at(pair.b).receive_mail(name)
            assert labels(live_mail(wallet, socket, 1)) == [name]
    assert drop.dropped == 3


def test_sockets_of_one_wallet_on_both_nodes_get_the_same_ids(pair):
    wallet = Agent.enrolled(pair.a)
    with wallet.socket() as on_a, wallet.socket(pair.b.port) as on_b:
        wallet.go_live(on_a)
        wallet.go_live(on_b)
        wallet.receive_mail("one", "two")
        assert live_mail(wallet, on_a, 2) == live_mail(wallet, on_b, 2) == wallet.at(pair.b).fetch()


def test_an_ack_on_one_node_clears_what_the_other_delivered(pair):
    wallet = Agent.enrolled(pair.a)
    wallet.receive_mail(*map(str, range(20)))
    for first in range(0, 20, 2):
        batch = wallet.fetch(2)
        assert labels(batch) == [str(first), str(first + 1)]
        assert wallet.at(pair.b).ack(batch) == 18 - first
    assert wallet.fetch() == []


def test_mail_is_found_on_the_other_node_as_soon_as_it_is_accepted(pair):
    wallet = Agent.enrolled(pair.a)
    elsewhere = wallet.at(pair.b)
    for number in range(30):
        elsewhere.receive_mail(number)
        assert labels(batch := wallet.fetch()) == [number]
        assert elsewhere.ack(batch) == 0


def test_a_retry_on_the_other_node_is_stored_once(pair):
    wallet = Agent.enrolled(pair.a)
    envelope = wallet.wrap(wallet.did, letter("once"))
    assert [wallet.at(node).post(envelope).status for node in (pair.a, pair.b)] == [200, 200]
    assert wallet.drain() == ["once"]


def test_additions_and_removals_hold_on_the_other_node_at_once(pair):
    wallet, sender, did = Agent.enrolled(pair.a), Agent(pair.b), Identity.generate().did
    for _ in range(4):
        assert sender.forward(did, "refused").status == 404
        assert wallet.update(did, "add") == "success"
        warm(sender, did)
        assert wallet.update(did, "remove") == "success"
    assert sender.forward(did, "refused").status == 404
    assert "refused" not in wallet.drain()


def test_a_takeover_holds_on_the_other_node_at_once(pair):
    squatter, holder, sender = Agent.enrolled(pair.a), Agent(pair.a), Agent(pair.b)
    assert squatter.update(holder.did, "add") == "success"
    warm(sender, holder.did)
    assert holder.ask(MEDIATION + "mediate-request").type.endswith("/mediate-grant")
    assert sender.forward(holder.did, "after").status == 200
    assert holder.at(pair.b).drain() == ["after"]
    assert squatter.at(pair.b).drain() == ["warm-0", "warm-1", "warm-2"]


def test_a_rotation_holds_on_the_other_node_at_once(pair):
    old, new = Agent.enrolled(pair.b), Agent(pair.a)
    warm(old, old.did)
    assert old.count() == 3
    new.ask(PICKUP + "status-request", from_prior=make_from_prior(old.identity, new.did))
    assert old.request(PICKUP + "delivery-request", {"limit": 10}).problem == (403, "e.p.req.not_enroll")
    assert len(new.at(pair.b).drain()) == 3


def test_a_replayed_update_is_refused_on_the_other_node(pair):
    wallet, did = Agent.enrolled(pair.a), Identity.generate().did
    addition = wallet.seal(
        MEDIATION + "recipient-update", {"updates": [{"recipient_did": did, "action": "add"}]}
    )
    assert wallet.post(addition).status == 200
    assert wallet.update(did, "remove") == "success"
    assert wallet.at(pair.b).post(addition).problem == (409, "e.p.crypto.message.dejavu")
    assert wallet.at(pair.b).forward(did, "mail").status == 404


def test_a_did_claimed_on_both_nodes_at_once_goes_to_one_account(pair):
    rivals = [Agent.enrolled(pair.a), Agent.enrolled(pair.b)]
    with ThreadPoolExecutor(2) as threads:
        for did in (Identity.generate().did for _ in range(10)):
            results = list(threads.map(Agent.update, rivals, [did] * 2, ["add"] * 2))
            assert sorted(results) == ["client_error", "success"]
            assert rivals[0].forward(did, "mail").status == 200
            assert rivals[results.index("success")].drain() == ["mail"]


def test_updates_on_both_nodes_at_once_are_all_listed(pair):
    wallet, dids = Agent.enrolled(pair.a), [Identity.generate().did for _ in range(20)]

    def register(node, own):
        return {wallet.at(node).update(did, "add") for did in own}

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(register, (pair.a, pair.b), (dids[:10], dids[10:]))) == [{"success"}] * 2
    listed = wallet.ask(MEDIATION + "recipient-query").body["dids"]
    assert sorted(item["recipient_did"] for item in listed) == sorted(dids)


def test_mail_that_a_full_mailbox_refused_is_stored_when_it_is_sent_again(pair):
    wallet = Agent.enrolled(pair.a)
    wallet.receive_mail(*range(MAILBOX_MESSAGES))
    envelope = wallet.wrap(wallet.did, letter("again"))
    assert wallet.post(envelope).problem == (429, "e.p.me.res.storage.mailbox_full")
    wallet.ack(wallet.fetch(1))
    assert wallet.at(pair.b).post(envelope).status == 200
    assert wallet.drain() == [*range(1, MAILBOX_MESSAGES), "again"]


def test_accounts_sockets_and_empty_polls_leave_no_consumers(pair):
    streams = [stream["config"] for stream in mail_streams(pair.nats_url)]

    def consumers(*, of_whole_streams):
        lists = [api(pair.nats_url, f"CONSUMER.LIST.{stream['name']}")["consumers"] for stream in streams]
        filters = {one["name"]: one["config"]["filter_subject"] for listed in lists for one in listed}
        return {name for name, subject in filters.items() if subject.endswith("*") == of_whole_streams}

    # An abandoned batch's consumer lingers for half a minute, and so does a cluster's spare one.
    before, seconds = consumers(of_whole_streams=False), 60 if streams[0]["num_replicas"] > 1 else 15
    with ExitStack() as sockets:
        for node in (pair.a, pair.b) * 8:
            wallet = Agent.enrolled(node)
            wallet.receive_mail("one", "two", "three")
            assert len(wallet.drain(2)) == 3
            wallet.go_live(sockets.enter_context(wallet.socket()))
        eventually(lambda: consumers(of_whole_streams=False) <= before, seconds, every=0.5)
        # Each of the two nodes follows a stream once, as the bookkeeper or to keep its cache warm.
        eventually(lambda: len(consumers(of_whole_streams=True)) <= 2 * len(streams), 60, every=0.5)


def test_deleting_a_consumer_removes_no_mail_and_fails_no_pickup(pair):
    wallet = Agent.enrolled(pair.a)
    wallet.receive_mail(*range(6))
    wallet.ack(wallet.fetch(2))
    deleted = []
    for stream in (stream["config"]["name"] for stream in mail_streams(pair.nats_url)):
        for consumer in api(pair.nats_url, f"CONSUMER.LIST.{stream}")["consumers"]:
            if consumer["config"]["ack_policy"] == "explicit":
                deleted.append(api(pair.nats_url, f"CONSUMER.DELETE.{stream}.{consumer['name']}"))
    assert any(answer.get("success") for answer in deleted)
    assert wallet.drain(2) == [2, 3, 4, 5]
