"""Indicio's didcomm-messaging, through its quickstart helpers."""

import pytest
from interop_wallets import eventually

pytest_plugins = ["interop_wallets"]
pytestmark = pytest.mark.interop


def test_relay_set_up_and_fetch(enrolled):
    alice, bob = enrolled("indicio"), enrolled("indicio")
    bob.pickup()
    alice.mail(bob, "a", "b", "c")
    bob.pickup()
    assert (bob.letters(), bob.queued()) == (["a", "b", "c"], 0)


def test_bare_live_deliveries_stay_queued_until_they_are_fetched(enrolled):
    alice, bob = enrolled("indicio"), enrolled("indicio")
    bob.listen()
    alice.mail(bob, "a", "b")
    eventually(bob.letters, ["a", "b"])
    assert (bob.batches(), bob.queued()) == ([], 2)
    bob.pickup()
    assert (bob.letters(), bob.queued()) == (["a", "b", "a", "b"], 0)


def test_live_deliveries_go_on_although_none_is_acknowledged(enrolled):
    alice, bob = enrolled("indicio"), enrolled("indicio")
    bob.listen()
    letters = [f"letter {n}" for n in range(80)]
    alice.mail(bob, *letters)
    eventually(bob.letters, letters)
