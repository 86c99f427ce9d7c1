"""Implicit delivery and Pickup 1.0 have no ack. A ping behind the mail stands in for one."""

import re
from contextlib import ExitStack, suppress

import pytest

from support.jetstream import events
from support.operator_tools import Operator
from support.v1_agent import MEDIATION, PICKUP, PICKUP_1, PING, V1Agent, is_ping, split_batch
from support.waiting import eventually

REPLAYED = "e.p.crypto.message.dejavu"
BACKLOG = [str(number) for number in range(20)]


def stored(agent):
    return agent.ask(PICKUP_1 + "status-request")["message_count"]


def split(agent, batch):
    """The labels of a batch's mail, and its pings."""
    mail, pings = split_batch(agent, batch)
    return [item.label for item in mail], pings


def pick_up(agent, size=10):
    return split(agent, agent.ask(PICKUP_1 + "batch-pickup", {"batch_size": size}))


def next_ping(agent, socket):
    ping = agent.open(socket.recv(30))
    assert is_ping(ping), ping
    return ping


def proven_socket(agent, stack):
    socket = stack.enter_context(agent.socket())
    agent.go_implicit(socket)
    assert agent.answer(next_ping(agent, socket)).status == 200
    return socket


def take(agent, socket, count):
    """Reads so many messages as Credo does, and answers pings until the mailbox is empty."""
    agent.answers_pings, taken = True, []

    def read_on():
        with suppress(TimeoutError):
            taken.append(agent.next_label(socket, 0.05))
        return len(taken) >= count and stored(agent) == 0

    eventually(read_on, every=0)
    return taken


def assert_no_mail(agent, socket):
    """A reply comes behind all that was delivered live before it."""
    socket.send(agent.seal("discover-features/1.0/query", {"query": "none"}))
    assert "label" not in agent.next_message(socket)


@pytest.fixture
def silent(mediator):
    """A wallet that has never answered a ping or acknowledged mail."""
    return V1Agent.enrolled(mediator)


@pytest.fixture
def bob(silent):
    silent.ack([])
    return silent


def test_implicit_mail_is_deleted_when_the_ping_behind_it_is_answered_and_no_sooner(bob, mediator, cleanup):
    socket = proven_socket(bob, cleanup)
    bob.receive_mail("a")
    assert bob.open(socket.recv(30))["label"] == "a"
    first = next_ping(bob, socket)
    assert re.fullmatch("[-_./a-zA-Z0-9]{8,64}", first["@id"]) and first["response_requested"] is True
    bob.receive_mail("b")
    assert bob.open(socket.recv(30))["label"] == "b"
    # The second ping is sent only after the socket has answered the ping frame behind the first.
    second = next_ping(bob, socket)
    assert stored(bob) == 2
    assert V1Agent.enrolled(mediator).answer(second).status == 200
    assert stored(bob) == 2
    assert bob.answer(second).status == 200
    assert stored(bob) == 1
    socket.send(bob.seal(PING + "_response", thid=first["@id"]))
    eventually(lambda: stored(bob) == 0)
    eventually(lambda: events(mediator.nats_url, "delivery.acknowledged", by="ping"))


@pytest.mark.parametrize("thid", ["", "no ping of ours", "A" * 64, "ü" * 900])
def test_an_answer_to_no_ping_deletes_nothing(bob, thid):
    bob.receive_mail("a")
    assert bob.request(PING + "_response", thid=thid).status == 200
    assert stored(bob) == 1


@pytest.mark.parametrize("wallet", ["silent", "bob"])
@pytest.mark.parametrize(
    ("name", "fields"), [(PING, {}), (PICKUP_1 + "noop", {}), (PICKUP_1 + "batch-pickup", {"batch_size": 50})]
)
def test_a_recorded_request_deletes_nothing_and_gets_no_bare_mail(request, wallet, name, fields):
    bob = request.getfixturevalue(wallet)
    recorded = bob.seal(name, fields)
    assert bob.post(recorded).status == 200
    bob.receive_mail(*BACKLOG)
    with bob.socket() as socket:
        socket.send(recorded)
        reply = bob.next_message(socket)
        assert reply["@type"].endswith("/batch") if fields else reply["description"]["code"] == REPLAYED
        assert "label" not in bob.post(recorded).message
    assert stored(bob) == len(BACKLOG)
    assert bob.drain() == BACKLOG


def test_the_ping_that_ends_a_handshake_cannot_be_replayed_once_there_is_an_account(mediator):
    bob = V1Agent.connected(mediator)
    recorded = bob.seal(PING)
    assert bob.post(recorded).status == 200
    bob.ask(MEDIATION + "mediate-request")
    with bob.socket() as socket:
        socket.send(recorded)
        assert bob.next_message(socket)["description"]["code"] == REPLAYED


@pytest.mark.parametrize("name", [PING, PICKUP_1 + "noop", PICKUP_1 + "batch-pickup"])
def test_a_request_that_met_a_block_cannot_be_replayed_once_that_is_lifted(silent, mediator, name):
    operator, recorded = Operator(mediator).ready(), silent.seal(name, {"batch_size": 10})
    mailbox = operator.lookup(silent.did).json["mailbox"]
    silent.receive_mail("a")
    operator.call("POST", f"/mailboxes/{mailbox}/block")
    assert silent.post(recorded).problem == (403, "e.p.req.blocked")
    operator.call("POST", f"/mailboxes/{mailbox}/unblock")
    with silent.socket() as socket:
        socket.send(recorded)
        reply = silent.next_message(socket)
        assert reply.get("description", {}).get("code") == (None if "batch" in name else REPLAYED)
        assert_no_mail(silent, socket)
    assert pick_up(silent)[0] == ["a"]


def test_a_request_from_before_the_wallets_first_ack_cannot_be_replayed_after_it(silent):
    silent.post(recorded := silent.seal(PICKUP_1 + "noop"))
    silent.ack([])
    silent.receive_mail("a")
    with silent.socket() as socket:
        socket.send(recorded)
        assert silent.next_message(socket).get("description", {}).get("code") == REPLAYED


def test_a_silent_wallets_poll_is_remembered_through_hundreds_of_later_ones(silent):
    recorded = silent.seal(PICKUP_1 + "batch-pickup", {"batch_size": 10})
    silent.post(recorded)
    for _ in range(300):
        pick_up(silent)
    silent.receive_mail("a")
    assert split(silent, silent.post(recorded).message)[0] == ["a"]
    assert pick_up(silent)[0] == ["a"]


def test_a_request_that_never_arrived_keeps_no_mail_from_the_wallets_socket(bob, cleanup):
    intercepted, own = bob.seal(PING, {"response_requested": False}), proven_socket(bob, cleanup)
    bob.receive_mail("first")
    assert take(bob, own, 1) == ["first"]
    with bob.socket(max_queue=None) as strangers:
        strangers.send(intercepted)
        next_ping(bob, strangers)
        bob.receive_mail(*BACKLOG)
        assert take(bob, own, len(BACKLOG)) == BACKLOG


def test_a_batch_ends_in_a_ping_whose_answer_deletes_it_and_brings_the_next(bob):
    bob.receive_mail(*BACKLOG[:7])
    mail, [ping] = pick_up(bob, 4)
    assert (mail, stored(bob)) == (BACKLOG[:4], 7)
    assert pick_up(bob) == ([], [])
    answer = bob.seal(PING + "_response", thid=ping["@id"])
    mail, [ping] = split(bob, bob.post(answer).message)
    assert (mail, stored(bob)) == (BACKLOG[4:7], 3)
    assert (bob.post(answer).raw, stored(bob)) == (b"", 3)
    assert (bob.answer(ping).raw, stored(bob)) == (b"", 0)


def test_a_large_batch_has_several_pings_and_the_last_answer_brings_the_next(bob):
    labels = [str(number) for number in range(61)]
    bob.receive_mail(*labels)
    mail, pings = pick_up(bob, 60)
    assert mail == labels[:60] and len(pings) > 1 and all(len(ping["@id"]) <= 64 for ping in pings)
    *earlier, last = [bob.answer(ping) for ping in reversed(pings)]
    assert [answer.raw for answer in earlier] == [b""] * len(earlier)
    assert split(bob, last.message)[0] == labels[60:]


def test_a_noop_over_http_brings_a_confirming_wallet_a_batch(bob):
    bob.receive_mail("a")
    mail, [ping] = split(bob, bob.ask(PICKUP_1 + "noop"))
    bob.answer(ping)
    assert (mail, stored(bob)) == (["a"], 0)


@pytest.mark.parametrize("wallet", ["silent", "bob"])
def test_only_the_newest_socket_takes_mail_and_an_older_one_never_resumes(request, wallet, cleanup):
    bob = request.getfixturevalue(wallet)

    def open_socket(stack):
        if wallet == "bob":
            return proven_socket(bob, stack)
        bob.go_implicit(socket := stack.enter_context(bob.socket()))
        next_ping(bob, socket)
        return socket

    def taken(socket):
        return take(bob, socket, 1) if wallet == "bob" else [bob.next_label(socket)]

    older = [open_socket(cleanup) for _ in range(2)]
    with ExitStack() as running:
        newest = open_socket(running)
        bob.receive_mail("a")
        assert taken(newest) == ["a"]
        eventually(lambda: stored(bob) == 0)
    bob.receive_mail("b")
    assert taken(open_socket(cleanup)) == ["b"]
    for socket in older:
        assert_no_mail(bob, socket)
    # A new ping makes an old socket the newest, as when Bifold returns to the foreground.
    eventually(lambda: stored(bob) == 0)
    bob.go_implicit(older[0])
    ping = next_ping(bob, older[0])
    if wallet == "bob":
        bob.answer(ping)
    bob.receive_mail("c")
    assert taken(older[0]) == ["c"]


@pytest.mark.long
def test_a_long_backlog_comes_once_and_in_order(bob, cleanup):
    labels = [str(number) for number in range(130)]
    bob.receive_mail(*labels)
    assert take(bob, proven_socket(bob, cleanup), len(labels)) == labels


@pytest.mark.long
def test_a_replay_from_another_address_keeps_no_batch_from_the_wallet(start_mediator):
    bob = V1Agent.enrolled(start_mediator(TRUSTED_PROXIES="127.0.0.1"), **{"X-Forwarded-For": "192.0.2.1"})
    stranger = bob.at(bob.node)
    stranger.http_headers["X-Forwarded-For"] = "192.0.2.2"
    bob.ack([])
    bob.post(recorded := bob.seal(PICKUP_1 + "batch-pickup", {"batch_size": 10}))
    bob.receive_mail("a")
    assert split(bob, stranger.post(recorded).message)[0] == ["a"]
    assert pick_up(bob)[0] == ["a"]


@pytest.mark.long
def test_each_step_may_fall_on_another_node_and_a_restart_forgets_nothing(nats_server, start_nodes, cleanup):
    first, second = start_nodes(2, nats_server.url)
    here, silent = V1Agent.enrolled(first), V1Agent.enrolled(first)
    there = here.at(second)
    older, newer = proven_socket(here, cleanup), proven_socket(there, cleanup)
    here.receive_mail("a")
    assert take(here, newer, 1) == ["a"]
    assert_no_mail(here, older)
    newer.close()

    here.receive_mail("b")
    mail, [ping] = pick_up(here)
    # A trip to NATS by each node lets the first one's notice reach the second.
    assert (stored(here), stored(there)) == (1, 1)
    assert (mail, pick_up(there)) == (["b"], ([], []))
    silent.post(recorded := silent.seal(PICKUP_1 + "batch-pickup", {"batch_size": 10}))
    silent.receive_mail("kept")
    second.stop()
    first.restart()

    for wallet, request, label in ((here, here.seal(PICKUP_1 + "noop"), "b"), (silent, recorded, "kept")):
        assert split(wallet, wallet.post(request).message)[0] == [label]
    second.start()
    assert (stored(here), stored(silent)) == (1, 1)
    there.answer(ping)
    assert here.ask(PICKUP + "status-request")["message_count"] == 0
