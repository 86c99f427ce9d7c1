"""Nodes that start together, stop, die and hang."""

import http.client
import signal
import socket
import stat
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from faults.kinds import paused
from faults.system import Cluster, make_node, proxy
from websockets.exceptions import ConnectionClosed

from support.agent import Agent, labels, letter, letters
from support.jetstream import api, events, stored_mail
from support.waiting import eventually


def replicas(url):
    return {stream["config"]["num_replicas"] for stream in api(url, "STREAM.LIST")["streams"]}


def assert_one_mediator(nodes):
    assert len({node.did for node in nodes}) == 1
    wallet = Agent.enrolled(nodes[0])
    for number, node in enumerate(nodes):
        wallet.at(node).receive_mail(number)
    assert wallet.at(nodes[-1]).drain() == list(range(len(nodes)))


def test_nodes_that_start_together_make_one_store(nats_server, start_nodes):
    assert_one_mediator(start_nodes(4, nats_server.url))
    assert replicas(nats_server.url) == {1}


@pytest.mark.cluster
def test_nodes_wait_for_a_cluster_that_is_still_starting_and_keep_three_copies(tmp_path, cleanup):
    cluster = Cluster(tmp_path, cleanup)
    first, second, third = cluster.servers
    first.start()
    nodes = [make_node(tmp_path, name, cluster.url, cleanup).launch() for name in "abc"]
    eventually(lambda: all("waiting for NATS" in node.log or node.process.poll() for node in nodes), 60)
    second.start()
    third.start()
    assert_one_mediator([node.wait_until_serving() for node in nodes])
    assert replicas(first.url) == {3}


def test_a_link_that_breaks_during_the_start_only_delays_it(nats_server, tmp_path, cleanup):
    link = proxy(nats_server.port, cleanup, nats=True)
    creation = link.drop("$JS.API.STREAM.CREATE.*")
    node = make_node(tmp_path, "a", link.nats_url, cleanup).launch()
    eventually(lambda: creation.dropped, 60)
    link.cut()
    time.sleep(1)  # The length of the outage.
    link.heal()
    assert_one_mediator([node.wait_until_serving()])


@pytest.mark.long
def test_nodes_share_the_keys_that_the_command_makes_and_take_no_others(nats_server, make_mediator, tmp_path):
    shared = {"NATS_URL": nats_server.url, "PUBLIC_URL": "https://mediator.example"}
    node, keys = make_mediator(**shared, KEYS_FILE=tmp_path / "keys.json"), tmp_path / "keys.json"
    made = node.run("keys")
    content = keys.read_bytes()
    assert stat.S_IMODE(keys.stat().st_mode) == 0o600
    assert "Kept" in node.run("keys").stdout and keys.read_bytes() == content
    assert node.start().did in made.stdout.split()

    stranger = make_mediator(**shared)
    without = stranger.run("serve")
    assert without.returncode and "Copy it from another node" in without.stderr
    assert stranger.run("keys").returncode == 0
    mismatched = stranger.run("serve")
    assert mismatched.returncode and "does not match the store" in mismatched.stderr


def is_listening(node):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", node.port)) == 0


@pytest.mark.long
def test_a_stopping_node_fails_readiness_first_and_finishes_what_it_began(nats_server, start_nodes):
    a, b = start_nodes(2, nats_server.url, SHUTDOWN_DELAY_SECONDS=4)
    wallet = Agent.enrolled(a)
    envelope = wallet.wrap(wallet.did, letter("begun"))
    with closing(http.client.HTTPConnection("127.0.0.1", a.port, timeout=30)) as slow:
        slow.request("POST", "/", envelope[:100], {"content-length": str(len(envelope))})
        a.process.send_signal(signal.SIGTERM)
        eventually(lambda: a.get("/readyz") == (503, "stopping\n"))
        wallet.receive_mail("meanwhile")
        eventually(lambda: not is_listening(a))
        slow.send(envelope[100:])
        assert slow.getresponse().status == 200
    assert a.process.wait(30) == 0
    assert wallet.at(b).drain() == ["meanwhile", "begun"]
    b.kill()


@pytest.mark.long
def test_a_rolling_restart_gives_sockets_a_reason_and_loses_nothing(nats_server, start_nodes):
    a, b = start_nodes(2, nats_server.url)
    wallets = [Agent.enrolled(a) for _ in range(30)]
    for leaving, staying in ((a, b), (b, a)):
        with ExitStack() as stack, ThreadPoolExecutor(8) as threads:
            sockets = [stack.enter_context(wallet.socket(leaving.port)) for wallet in wallets]
            for wallet, live in zip(wallets, sockets, strict=True):
                wallet.go_live(live)
            names = [f"{staying.port}-{number}" for number in range(5)]
            sending = [threads.submit(wallet.at(staying).receive_mail, *names) for wallet in wallets]
            assert leaving.stop() == 0
            for wallet, live, sent in zip(wallets, sockets, sending, strict=True):
                with pytest.raises(ConnectionClosed) as closed:
                    while True:
                        live.recv(30)
                assert (closed.value.rcvd.code, closed.value.rcvd.reason) == (
                    1012,
                    "This node is stopping. Connect again.",
                )
                sent.result()
                assert (
                    wallet.go_live(stack.enter_context(wallet.socket(staying.port))).body["message_count"]
                    == 5
                )
                assert wallet.at(staying).drain() == names
        if leaving is a:
            a.start()


def test_when_a_node_dies_its_wallets_resume_elsewhere_or_are_reported_as_waiting(nats_server, start_nodes):
    (b,), (a,) = start_nodes(1, nats_server.url), start_nodes(1, nats_server.url)
    returning, away = Agent.enrolled(a), Agent.enrolled(a)
    with returning.socket() as first, away.socket() as second:
        returning.go_live(first)
        away.go_live(second)
        returning.receive_mail("live")
        (unacknowledged,) = letters(returning.next_message(first))
        returning.receive_mail("just accepted")
        a.kill()
    away.at(b).receive_mail("unseen")

    returning = returning.at(b)
    with returning.socket() as live:
        returning.go_live(live)
        backlog = returning.fetch()
        assert (backlog[0], labels(backlog)) == (unacknowledged, ["live", "just accepted"])
        returning.receive_mail("later")
        assert labels(letters(returning.next_message(live))) == ["later"]
    (unseen,) = away.at(b).fetch()
    eventually(lambda: events(nats_server.url, "delivery.waiting", message=unseen.id), 60, 0.5)


@pytest.mark.parametrize("fate", ["killed", "paused"])
@pytest.mark.long
def test_each_expired_message_has_one_event_though_the_bookkeeper_is_lost_midway(
    nats_server, start_nodes, cleanup, fate
):
    url, link = nats_server.url, proxy(nats_server.port, cleanup, nats=True)
    (keeper,) = start_nodes(1, link.nats_url)
    wallets = [Agent.enrolled(keeper) for _ in range(4)]
    eventually(lambda: events(url, "mediation.granted"))
    (other,) = start_nodes(1, url)
    # The bookkeeper is caught between logging that mail has expired and deleting it.
    deletions = link.drop("$JS.API.STREAM.MSG.DELETE.*")
    for wallet in wallets:
        for lifetime in (3, 4, 6):
            payloads = [letter(f"{lifetime}-{number}") for number in range(10)]
            envelope = wallet.wrap(wallet.did, *payloads, expires_time=int(time.time()) + lifetime)
            assert wallet.at(other).post(envelope).status == 200
    assert len(eventually(lambda: events(url, "delivery.failed", reason="expired"))) < 120
    eventually(lambda: deletions.dropped)
    assert stored_mail(url) == 120

    if fate == "killed":
        keeper.kill()
    else:
        with paused(keeper):
            link.heal()
            eventually(lambda: stored_mail(url) == 0, 60, 0.2)
        eventually(lambda: "taken over the books" in keeper.log, 60)
    eventually(lambda: stored_mail(url) == 0, 60, 0.2)
    expired = Counter(event["data"].get("message") for event in events(url, "delivery.failed"))
    assert expired == Counter(event["data"]["message"] for event in events(url, "delivery.accepted"))
    assert list(expired.values()) == [1] * 120
    assert [wallet.at(other).status()["expired_count"] for wallet in wallets] == [30] * 4
