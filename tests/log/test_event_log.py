import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from mediator.didcomm.identity import Identity
from support.agent import MEDIATION, Agent, labels, letter
from support.jetstream import events, stored_mail
from support.waiting import eventually

DAY = 86_400
FAILED = "delivery.failed"


def about(node, message_id):
    return [
        (event["type"], event["data"].get("reason")) for event in events(node.nats_url, message=message_id)
    ]


def refusals(node, reason):
    return sum(event["data"]["count"] for event in events(node.nats_url, FAILED, reason=reason))


def test_a_message_is_followed_from_acceptance_to_its_ack(mediator):
    bob = Agent.enrolled(mediator)
    bob.receive_mail("a", size=100)
    [item] = bob.fetch()
    eventually(lambda: len(about(mediator, item.id)) == 3)
    bob.ack([item])
    eventually(lambda: len(about(mediator, item.id)) == 4)
    timeline = sorted(events(mediator.nats_url, message=item.id), key=lambda event: event["time"])
    kinds = ["accepted", "waiting", "delivered", "acknowledged"]
    assert {event["type"] for event in timeline} == {f"mediator.delivery.{kind}.v1" for kind in kinds}
    assert {event["specversion"] for event in timeline} == {"1.0"}
    assert timeline[0]["data"]["bytes"] == 100
    [mailbox] = {event["subject"] for event in timeline}
    assert mailbox in {event["subject"] for event in events(mediator.nats_url, "mediation.granted")}


def test_mail_waits_only_once_its_live_socket_has_gone(mediator):
    bob, carol = Agent.enrolled(mediator), Agent.enrolled(mediator)
    waiting = ("mediator.delivery.waiting.v1", None)

    def pass_through_the_log(label):
        carol.receive_mail(label)
        [item] = carol.fetch()
        eventually(lambda: waiting in about(mediator, item.id))
        carol.ack([item])

    with bob.socket() as socket:
        bob.go_live(socket)
        pass_through_the_log("first")
        bob.receive_mail("a")
        message_id = bob.next_message(socket).attachments[0].id
        pass_through_the_log("second")
        assert waiting not in about(mediator, message_id)
    eventually(lambda: waiting in about(mediator, message_id))


def test_fetching_without_an_ack_is_reported_once_and_the_mail_is_kept(mediator):
    bob = Agent.enrolled(mediator)
    bob.receive_mail("a")
    for _ in range(30):
        [item] = bob.fetch()
    bob.ack([item])
    eventually(lambda: events(mediator.nats_url, "delivery.acknowledged", message=item.id))
    counts = Counter(about(mediator, item.id))
    assert counts["mediator.delivery.failed.v1", "unacknowledged"] == 1
    delivered = events(mediator.nats_url, "delivery.delivered", message=item.id)
    assert [event["data"]["attempt"] for event in delivered] == list(range(1, 11))


def test_refusals_are_reported_and_a_flood_of_them_is_coalesced(start_mediator):
    bob = Identity.generate()
    limits = {"MAILBOX_MAX_MESSAGES": 1, "ENVELOPE_MAX_BYTES": "16KiB", "RATE_LIMIT": 0}
    eve = Identity.generate()
    node = start_mediator(REGISTRATION="allowlist", REGISTRATION_ALLOWLIST=f"{bob.did},{eve.did}", **limits)
    bob, eve = Agent.enrolled(node, identity=bob), Agent.enrolled(node, identity=eve)
    bob.receive_mail("a")
    bob.forward(bob.did, "b")
    bob.forward(bob.did, "c", 20_000)
    eve.update(bob.did, "add")
    Agent(node).ask(MEDIATION + "mediate-request")
    began = time.monotonic()
    for number in range(500):
        bob.forward(f"did:example:{number}", "a")
    eventually(lambda: refusals(node, "unknown_recipient") == 500)
    assert (
        len(events(node.nats_url, FAILED, reason="unknown_recipient")) <= 2 + (time.monotonic() - began) / 2
    )
    assert (refusals(node, "mailbox_full"), refusals(node, "too_large")) == (1, 1)
    assert [len(events(node.nats_url, kind)) for kind in ("mediation.denied", "registration.conflict")] == [
        1,
        1,
    ]


def test_a_senders_expiry_is_honoured_and_the_wallet_is_told(mediator):
    bob = Agent.enrolled(mediator)
    bob.forward(bob.did, "brief", expires_time=int(time.time()) + 3)
    bob.forward(bob.did, "far off, in milliseconds", expires_time=int(time.time() + DAY) * 1000)
    status = eventually(lambda: (status := bob.status())["message_count"] == 1 and status, every=0)
    assert status["expired_count"] == 1
    assert bob.forward(bob.did, "brief").status == 200, "no retry of what has expired"
    assert bob.drain() == ["far off, in milliseconds", "brief"]


@pytest.mark.long
def test_retention_removes_old_mail_and_a_longer_one_keeps_new_mail(start_mediator):
    node = start_mediator(RETENTION_DAYS=4 / DAY)
    bob = Agent.enrolled(node)
    bob.receive_mail("old")
    [expired] = eventually(lambda: events(node.nats_url, FAILED, reason="expired"))
    assert expired["data"]["waited_seconds"] >= 3.99
    eventually(lambda: stored_mail(node.nats_url) == 0)
    node.restart(RETENTION_DAYS=14)
    bob.receive_mail("new")
    assert (labels(bob.fetch()), bob.status()["expired_count"]) == (["new"], 1)
    assert bob.drain() == ["new"]


@pytest.mark.long
def test_mail_that_aged_out_while_no_node_ran_has_an_outcome_of_its_own(start_mediator, nats_server):
    node = start_mediator(NATS_URL=nats_server.url, RETENTION_DAYS=6 / DAY)
    bob = Agent.enrolled(node)
    bob.post(bob.wrap(bob.did, *map(letter, "abcd")))
    first, *rest = bob.fetch()
    bob.ack([first])
    eventually(lambda: len(events(node.nats_url, "delivery.accepted")) == 4)
    node.kill()
    eventually(lambda: stored_mail(nats_server.url) == 0, 60, every=0.5)
    for _ in range(2):
        node.restart()
        # It answers once the new bookkeeper has compared the streams with its books.
        eventually(lambda: node.run("status").returncode == 0)
    reports = events(nats_server.url, FAILED)
    assert sorted(event["data"]["message"] for event in reports) == [item.id for item in rest]
    assert {event["data"]["reason"] for event in reports} == {"expired"}
    assert bob.status()["expired_count"] == 3


@pytest.mark.long
def test_every_accepted_message_has_one_outcome_or_is_waiting(start_mediator):
    """Acks race with expiry, and the node is killed in between."""
    node = start_mediator(RATE_LIMIT=0)
    wallets = [Agent.enrolled(node) for _ in range(6)]
    purged, kept, *racing = wallets
    for wallet in (purged, kept):
        wallet.post(wallet.wrap(wallet.did, *map(letter, range(20))))
    purged_id = purged.fetch(1)[0].id
    mailbox = eventually(lambda: events(node.nats_url, message=purged_id))[0]["subject"]
    eventually(lambda: node.run("mailbox", "purge", mailbox, "--yes").returncode == 0)
    expiry = int(time.time()) + 5
    for wallet in racing:
        assert (
            wallet.post(wallet.wrap(wallet.did, *map(letter, range(50)), expires_time=expiry)).status == 200
        )

    def race(wallet):
        batch = wallet.fetch(40)
        eventually(lambda: time.time() > expiry - 0.1, every=0.01)
        for item in batch:
            wallet.ack([item])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(race, racing))
    node.kill()
    node.start()

    eventually(lambda: stored_mail(node.nats_url) == 20)
    eventually(lambda: sum(event["id"].endswith(".outcome") for event in events(node.nats_url)) >= 220)
    log = events(node.nats_url)
    assert len({event["id"] for event in log}) == len(log)
    counts = Counter(event["data"].get("reason") or event["type"].split(".")[2] for event in log)
    assert (counts["accepted"], counts["purged"], kept.count()) == (240, 20, 20)
    assert counts["accepted"] == kept.count() + counts["acknowledged"] + counts["expired"] + counts["purged"]
    assert counts["expired"] >= 40
    eventually(lambda: sum(wallet.status()["expired_count"] for wallet in racing) == counts["expired"])
