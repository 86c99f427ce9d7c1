"""Identus, Indicio and Veramo acknowledge nothing of a batch that holds an envelope they cannot open."""

from contextlib import suppress

import pytest
from interop_wallets import ClientError, eventually

pytest_plugins = ["interop_wallets"]
pytestmark = pytest.mark.interop

ORDINARY_DELIVERIES = 5


@pytest.fixture
def fill(enrolled):
    """Sends a letter for each dot of a pattern and an unreadable envelope for each x. Returns the letters."""
    sender = enrolled("didcomm-node")

    def send(wallet, pattern, prefix="letter"):
        letters = []
        for position, kind in enumerate(pattern):
            if kind == "x":
                sender.send_unreadable(to=wallet.did)
            else:
                letters.append(f"{prefix} {position}")
                sender.mail(wallet, letters[-1], anonymous=True)
        return letters

    return send


def pick_up_until_only(unreadable, wallet, at_most):
    for _ in range(at_most):
        with suppress(ClientError):  # Indicio's fetch raises at the envelope that it cannot open.
            wallet.pickup()
        if wallet.queued() == unreadable:
            return
    pytest.fail(f"Good mail is still queued after {at_most} pickups")


@pytest.mark.parametrize(
    ("client", "pattern", "at_most"),
    [
        *((client, "x..", 9) for client in ("identus", "indicio", "veramo")),
        *((client, "..x", 8) for client in ("identus", "indicio")),
        *((client, "xxx.", 10) for client in ("identus", "indicio")),
        *((client, "..x..x...........", 16) for client in ("identus", "indicio")),
    ],
)
def test_good_mail_gets_past_unreadable_mail_and_nothing_is_deleted(enrolled, fill, client, pattern, at_most):
    bob = enrolled(client)
    letters = fill(bob, pattern)
    pick_up_until_only(pattern.count("x"), bob, at_most)
    assert set(bob.letters()) == set(letters)

    # Later mail is not held up all over again.
    later = fill(bob, "..", prefix="later")
    pick_up_until_only(pattern.count("x"), bob, at_most=2)
    assert set(bob.letters()) == {*letters, *later}


@pytest.mark.parametrize("client", ["identus", "indicio"])
def test_the_first_five_deliveries_are_the_same_whole_batch(enrolled, fill, client):
    bob = enrolled(client)
    fill(bob, "..x......")
    pick_up_until_only(1, bob, at_most=20)
    first, *rest = bob.batches()
    assert len(first) == 9
    assert rest[: ORDINARY_DELIVERIES - 1] == [first] * (ORDINARY_DELIVERIES - 1)


def test_the_polling_loop_of_identus_gets_past(enrolled, fill):
    bob = enrolled("identus")
    letters = fill(bob, "..x..")
    bob.poll(period_ms=20)
    eventually(lambda: sorted(bob.letters()), letters)
    assert bob.queued() == 1


def test_live_identus_gets_past(enrolled, fill):
    bob = enrolled("identus")
    letters = fill(bob, ".x.", prefix="early")
    bob.listen()
    letters += fill(bob, "x" * 40 + ".", prefix="late")
    eventually(lambda: sorted(bob.letters()), letters)
    assert bob.queued() == 41


def test_live_indicio_gets_past(enrolled, fill):
    sender, bob = enrolled("indicio"), enrolled("indicio")
    bob.listen()
    sender.mail(bob, "before")
    fill(bob, "x")
    sender.mail(bob, "behind")
    eventually(bob.letters, ["before", "behind"])
    assert bob.queued() == 3
