"""The Identus SDK: Coordinate Mediation 2.0, polling and live mode."""

import pytest
from interop_wallets import ClientError, eventually

pytest_plugins = ["interop_wallets"]
pytestmark = pytest.mark.interop


def test_the_grant_is_stored(enrolled, mediator):
    assert enrolled("identus").routing_dids() == [mediator.did]


def test_polling_drains_a_backlog_longer_than_one_batch_in_order(enrolled):
    alice, bob = enrolled("identus"), enrolled("identus")
    letters = [f"letter {n}" for n in range(12)]
    alice.mail(bob, *letters)
    bob.poll(period_ms=100)
    eventually(bob.letters, letters)
    assert [len(batch) for batch in bob.batches()] == [10, 2]
    assert (bob.queued(), bob.problems()) == (0, [])


def test_live_mode_gets_the_backlog_it_never_asks_for_and_then_new_mail(enrolled):
    alice, bob = enrolled("identus"), enrolled("identus")
    alice.mail(bob, "early 1", "early 2")
    bob.listen()
    eventually(lambda: sorted(bob.letters()), ["early 1", "early 2"])
    alice.mail(bob, "late")
    eventually(lambda: bob.letters()[2:], ["late"])
    assert [len(batch) for batch in bob.batches()] == [1, 1, 1]
    assert (bob.queued(), bob.problems()) == (0, [])


def test_a_refused_forward_raises(enrolled, mediator):
    alice, bob = enrolled("identus"), enrolled("veramo")
    assert mediator.run("mailbox", "remove", "--yes", bob.did).returncode == 0
    with pytest.raises(ClientError, match="404"):
        alice.mail(bob, "too late")


def test_polling_and_live_mode_outlast_an_outage_of_the_store(enrolled, start_mediator, nats_server):
    node = start_mediator(NATS_URL=nats_server.url)
    polling, live = enrolled("identus", at=node), enrolled("identus", at=node)
    live.listen()
    nats_server.stop()
    polling.poll(period_ms=100)
    eventually(lambda: set(polling.problems()), {"e.p.me.res.net"})
    with pytest.raises(ClientError, match="503"):
        live.mail(polling, "a forward still fails openly")
    nats_server.start()
    eventually(node.is_ready, True)
    for wallet in (polling, live):
        wallet.mail(wallet, "after the outage")
        eventually(wallet.letters, ["after the outage"])
