"""A wallet that behaves as the DIF browser demo does."""

import pytest
from interop_wallets import eventually

pytest_plugins = ["interop_wallets"]
pytestmark = pytest.mark.interop


def test_requests_without_return_route_are_answered_in_the_response(enrolled):
    alice, bob = enrolled("dif-demo"), enrolled("dif-demo")
    assert bob.did.startswith("did:peer:4")
    alice.mail(bob, "a", "b")
    bob.pickup()
    assert (bob.letters(), bob.queued()) == (["a", "b"], 0)


def test_live_mode_uses_binary_frames_and_leaves_the_backlog_to_the_wallet(enrolled):
    alice, bob = enrolled("dif-demo"), enrolled("dif-demo")
    alice.mail(bob, "early")
    bob.listen()
    eventually(bob.queued, 0)
    alice.mail(bob, "late")
    eventually(bob.queued, 0)
    assert (bob.letters(), bob.problems()) == (["early", "late"], [])
