"""A stand-in for the Identus Kotlin SDK, on Nimbus JOSE and Java's own HTTP and WebSocket clients."""

import pytest
from interop_wallets import eventually

pytest_plugins = ["interop_wallets"]
pytestmark = pytest.mark.interop


@pytest.mark.parametrize("other", ["identus", "didcomm-node"])
def test_mail_both_ways_by_polling(enrolled, other):
    alice, bob = enrolled("kotlin-stand-in"), enrolled(other)
    for sender, recipient in (alice, bob), (bob, alice):
        sender.mail(recipient, "héllo ✉")
        recipient.pickup()
        assert (recipient.letters(), recipient.queued()) == (["héllo ✉"], 0)


def test_live_mode_gets_the_backlog_and_new_mail_in_text_frames(enrolled):
    alice, bob = enrolled("kotlin-stand-in"), enrolled("kotlin-stand-in")
    alice.mail(bob, "early")
    bob.listen()
    alice.mail(bob, "late")
    eventually(bob.letters, ["early", "late"])
    assert (bob.queued(), bob.problems()) == (0, [])


def test_a_problem_report_can_be_read(enrolled, mediator):
    alice, bob = enrolled("kotlin-stand-in"), enrolled("veramo")
    assert mediator.run("mailbox", "remove", "--yes", bob.did).returncode == 0
    alice.mail(bob, "too late")
    assert alice.problems() == ["e.p.req.not_enroll"]
