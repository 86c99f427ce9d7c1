import time

import pytest

from bridge.mail.reader import DELIVERY_BYTES
from mediator.didcomm.identity import Identity
from support.agent import PICKUP, Agent, labels, letter, letters

PICKUP_4 = "message-pickup/4.0/"


@pytest.fixture
def bob(mediator):
    return Agent.enrolled(mediator)


def test_an_empty_mailbox_answers_with_a_status(bob):
    reply = bob.ask(PICKUP + "delivery-request", {"limit": 5}, id="poll-1")
    assert (reply.type.rpartition("/")[2], reply.thid, reply.body["message_count"]) == ("status", "poll-1", 0)


def test_status_has_every_optional_field(bob):
    before = int(time.time())
    bob.receive_mail("a", "b", "c", size=100)
    status = bob.status()
    assert (status["message_count"], status["total_bytes"], status["live_delivery"]) == (3, 300, False)
    assert before <= status["oldest_received_time"] <= status["newest_received_time"] <= time.time()
    assert 0 <= status["longest_waited_seconds"] <= time.time() - before
    assert "expired_count" not in status


def test_mail_comes_again_under_the_same_ids_until_it_is_acknowledged(bob):
    bob.receive_mail(*"abcde")
    first = bob.fetch(3)
    assert labels(first) == list("abc")
    assert [bob.fetch(3) for _ in range(4)] == [first] * 4
    assert bob.ack([first[1]]) == 4
    assert labels(bob.fetch(3)) == list("acd")


@pytest.mark.parametrize("acknowledged", ["a", "ab", "bc", "ac", "abd", "abcd"])
def test_an_ack_removes_exactly_what_it_names(bob, acknowledged):
    bob.receive_mail(*"abcde")
    batch = [item for item in bob.fetch(4) if item.label in acknowledged]
    for _ in range(2):
        assert bob.ack([*batch, *batch, "unknown", "", "0" * 32]) == 5 - len(acknowledged)
    assert bob.drain() == [label for label in "abcde" if label not in acknowledged]


def test_recipient_did_narrows_status_and_delivery(bob):
    alias = Identity.generate().did
    bob.update(alias, "add")
    for label, did in zip("abcd", (bob.did, alias, bob.did, alias), strict=True):
        bob.forward(did, label)
    assert bob.status(recipient_did=alias).items() >= {"recipient_did": alias, "message_count": 2}.items()
    delivery = bob.ask(PICKUP + "delivery-request", {"limit": 9, "recipient_did": alias})
    assert (delivery.body, labels(letters(delivery))) == ({"recipient_did": alias}, ["b", "d"])
    bob.ack(letters(delivery))
    assert bob.drain() == ["a", "c"]


def test_a_delivery_is_bounded_in_bytes(bob):
    bob.receive_mail(*range(7), size=700_000)
    pages = []
    while batch := bob.fetch(100):
        assert sum(len(item.raw) for item in batch) <= DELIVERY_BYTES
        pages.append(labels(batch))
        bob.ack(batch)
    assert pages == [[0, 1], [2, 3], [4, 5], [6]]


def test_a_message_larger_than_a_delivery_comes_alone(start_mediator):
    bob = Agent.enrolled(start_mediator(ENVELOPE_MAX_BYTES="4MiB"))
    bob.receive_mail("a", "b", size=3_000_000)
    assert labels(bob.fetch()) == ["a"]
    assert bob.drain() == ["a", "b"]


@pytest.mark.parametrize("body", [{}, {"limit": -1}, {"limit": "many"}, {"limit": 1, "recipient_did": "x"}])
def test_a_bad_request_is_a_clear_error(bob, body):
    assert bob.request(PICKUP + "delivery-request", body).status == 400


def test_odd_but_clear_limits_are_served(bob):
    bob.receive_mail("a", "b")
    assert [len(bob.fetch(limit)) for limit in (0, "1", 10**12)] == [0, 1, 2]


def test_version_4_is_served_from_the_same_mailbox(bob):
    empty = bob.ask(PICKUP_4 + "delivery-request", {"message_count_limit": 5})
    assert (empty.type, empty.attachments) == (f"https://didcomm.org/{PICKUP_4}delivery", [])
    bob.receive_mail("a", "b")
    status = bob.ask(PICKUP_4 + "status-request").body
    assert status["oldest_received_time"] // 1000 == bob.status()["oldest_received_time"]
    assert "longest_waited_seconds" not in status
    batch = letters(bob.ask(PICKUP_4 + "delivery-request", {"message_count_limit": 1}))
    assert batch == bob.fetch(1)
    answer = bob.request(PICKUP_4 + "messages-received", {"message_id_list": [batch[0].id]})
    assert (answer.status, answer.raw) == (200, b"")
    assert bob.drain() == ["b"]


@pytest.mark.parametrize("limit", [1, 2, 10, 1000])
def test_good_mail_gets_past_mail_that_is_never_acknowledged(bob, limit):
    """The wallet acknowledges nothing of a batch that holds a bad message."""
    sent = ["good 1", "bad 1", "good 2", "bad 2", "bad 3", *(f"good {number}" for number in range(3, 20))]
    bob.post(bob.wrap(bob.did, *map(letter, sent)))
    good, received = [label for label in sent if label.startswith("good")], []
    for _ in range(len(sent) + 3 * 8):
        batch = bob.fetch(limit)
        if all(label.startswith("good") for label in labels(batch)):
            received += labels(batch)
            bob.ack(batch)
    assert received == good
    assert {label for _ in range(6) for label in labels(bob.fetch(limit))} == {"bad 1", "bad 2", "bad 3"}
    bob.receive_mail("behind")
    assert "behind" in labels(bob.fetch(limit) + bob.fetch(limit))
