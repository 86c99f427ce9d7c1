import psutil
import pytest

from support.agent import PICKUP, Agent, labels, letter, letters
from support.jetstream import mail_streams
from support.waiting import eventually


@pytest.fixture
def bob(mediator):
    return Agent.enrolled(mediator)


def live_mail(agent, socket):
    return labels(letters(agent.next_message(socket)))


def nothing_came_before_a_ping(agent, socket):
    socket.send(agent.seal("trust-ping/2.0/ping").decode())
    return agent.next_message(socket).type.endswith("/ping-response")


@pytest.mark.parametrize("protocol", [PICKUP, "message-pickup/4.0/"])
def test_new_mail_is_delivered_once_and_the_queue_is_left_alone(bob, protocol):
    bob.receive_mail("queued")
    with bob.socket() as socket:
        assert bob.go_live(socket, protocol).body["message_count"] == 1
        bob.receive_mail("a", "b")
        first = bob.next_message(socket)
        assert (first.type, labels(letters(first))) == (f"https://didcomm.org/{protocol}delivery", ["a"])
        assert live_mail(bob, socket) == ["b"]
        assert nothing_came_before_a_ping(bob, socket)
        assert bob.ack(letters(first)) == 2
    assert bob.drain() == ["queued", "b"]


def test_mail_sent_to_a_socket_that_died_is_still_there(bob):
    with bob.socket() as socket:
        bob.go_live(socket)
        bob.receive_mail("a")
        delivered = letters(bob.next_message(socket))
        socket.socket.close()
    assert bob.fetch() == delivered


@pytest.mark.slow
def test_an_unacknowledged_live_delivery_is_repeated_and_an_acknowledged_one_is_not(bob):
    with bob.socket() as socket:
        bob.go_live(socket)
        bob.receive_mail("acknowledged", "ignored")
        bob.ack(letters(bob.next_message(socket)))
        ignored = letters(bob.next_message(socket))
        assert letters(bob.next_message(socket, seconds=90)) == ignored


def test_live_mode_can_be_turned_off(bob):
    with bob.socket() as socket:
        bob.go_live(socket)
        socket.send(bob.seal(PICKUP + "live-delivery-change", {"live_delivery": False}).decode())
        assert bob.next_message(socket).body["live_delivery"] is False
        bob.receive_mail("while off")
        bob.go_live(socket)
        bob.receive_mail("while on")
        assert live_mail(bob, socket) == ["while on"]


def test_two_sockets_of_one_account_both_stay_and_get_the_mail(bob):
    with bob.socket() as one, bob.socket() as other:
        for socket in (one, other, one):
            bob.go_live(socket)
        bob.receive_mail("a")
        for socket in (one, other):
            assert live_mail(bob, socket) == ["a"]
            assert nothing_came_before_a_ping(bob, socket)


def test_live_mode_needs_a_socket(bob):
    answer = bob.request(PICKUP + "live-delivery-change", {"live_delivery": "true"})
    assert answer.problem == (400, "e.m.live-mode-not-supported")


def test_a_socket_carries_every_request_and_survives_refusals(bob):
    with bob.socket() as socket:
        for frame, code in (("{", "e.p.msg"), (bob.wrap(bob.did + "x", b"{}"), "e.p.req.not_enroll")):
            socket.send(frame)
            assert bob.next_message(socket).body["code"] == code
        socket.send(bob.wrap(bob.did, b'{"label": "a"}'))
        socket.send(bob.seal(PICKUP + "delivery-request", {"limit": 1}))
        assert live_mail(bob, socket) == ["a"]


@pytest.mark.long
def test_a_reader_that_stalls_costs_bounded_memory_and_delays_nobody(start_mediator):
    node = start_mediator(RATE_LIMIT=0, MAILBOX_MAX_BYTES="200MiB", STORE_MAX_BYTES="8GiB")
    stalled, healthy = Agent.enrolled(node), Agent.enrolled(node)
    process = psutil.Process(node.process.pid)
    # Sealed beforehand, since the mediator closes a socket that stalls for a minute.
    forwards = [stalled.wrap(stalled.did, letter(number, 700_000)) for number in range(140)]
    # A client that does not read would miss the answers to its own pings.
    stalling = {"max_queue": 1, "close_timeout": 0, "ping_interval": None}
    with stalled.socket(**stalling) as unread, healthy.socket() as socket:
        stalled.go_live(unread)
        healthy.go_live(socket)
        assert {stalled.post(forward).status for forward in forwards[:20]} == {200}
        before = process.memory_info().rss
        assert {stalled.post(forward).status for forward in forwards[20:]} == {200}
        healthy.receive_mail("a")
        assert live_mail(healthy, socket) == ["a"]
        assert process.memory_info().rss - before < 120 * 700_000 / 3
        assert [live_mail(stalled, unread)[0] for _ in range(140)] == list(range(140))


def test_idle_sockets_and_drained_mailboxes_hold_no_consumer(start_mediator, cleanup):
    node = start_mediator()
    for _ in range(20):
        agent = Agent.enrolled(node)
        agent.receive_mail("a", "b", "c")
        agent.go_live(cleanup.enter_context(agent.socket()))
        assert agent.drain(limit=2) == ["a", "b", "c"]
    # The bookkeeper reads each stream through one.
    eventually(
        lambda: {stream["state"]["consumer_count"] for stream in mail_streams(node.nats_url)} == {1}, 10
    )


def test_a_wave_of_sockets_goes_live_without_a_refusal(start_mediator, cleanup):
    bob = Agent.enrolled(start_mediator(MAX_REQUESTS=4))
    sockets = [cleanup.enter_context(bob.socket()) for _ in range(50)]
    frame = bob.seal(PICKUP + "live-delivery-change", {"live_delivery": True})
    for socket in sockets:
        socket.send(frame)
    assert [bob.next_message(socket).body.get("live_delivery") for socket in sockets] == [True] * 50
