"""Mail sent by each library to a wallet of each. Where it is not read, the cause lies between those two."""

import re

import pytest
from interop_wallets import COMMANDS, ClientError

pytest_plugins = ["interop_wallets"]
pytestmark = pytest.mark.interop

AUTH, ANON = "authcrypt", "anoncrypt"
# Identus always names its sender.
CASES = [
    (sender, recipient, form)
    for sender in COMMANDS
    for recipient in COMMANDS
    for form in (AUTH, ANON)
    if (sender, form) != ("identus", ANON)
]

# The sender fails before it posts anything, with this error.
CANNOT_SEND = {
    ("identus", "dif-demo"): "could resolve the DID 'did:peer:4",
    ("veramo", "dif-demo"): "could not resolve DID document for 'did:peer:4",
    # It passes over a service whose accept list is empty, and then finds none.
    ("indicio", "identus"): "IndexError",
}

# The mail is delivered, and the recipient fails with this error.
CANNOT_OPEN = {
    # Veramo sends no apv.
    **{
        ("veramo", recipient, form): error
        for recipient, error in {
            "identus": "missing field `apv`",
            "didcomm-node": "missing field `apv`",
            "indicio": "Missing apv header",
            "sicpa": "INVALID_MESSAGE",
        }.items()
        for form in (AUTH, ANON)
    },
    # Veramo opens only its own form of authcrypt, and only the standard typ.
    **{(sender, "veramo", AUTH): "unable to decrypt" for sender in ("identus", "didcomm-node", "sicpa")},
    ("indicio", "veramo", AUTH): "unable to determine message type",
    # Neither resolves the sender's did:peer:4.
    ("dif-demo", "identus", AUTH): "could resolve the DID 'did:peer:4",
    ("dif-demo", "veramo", AUTH): "could not resolve DID document for 'did:peer:4",
    # Indicio's anoncrypt has its epk in the recipient's header.
    ("indicio", "didcomm-node", ANON): "missing field `epk`",
    ("indicio", "dif-demo", ANON): "missing field `epk`",
}

SENDABLE = [case for case in CASES if case[:2] not in CANNOT_SEND]


@pytest.mark.parametrize(
    ("sender", "recipient", "form"), [case for case in SENDABLE if case not in CANNOT_OPEN]
)
def test_mail_is_read(enrolled, sender, recipient, form):
    alice, bob = enrolled(sender), enrolled(recipient)
    alice.mail(bob, "héllo ✉", anonymous=form == ANON)
    bob.pickup()
    assert (bob.letters(), bob.queued()) == (["héllo ✉"], 0)


@pytest.mark.parametrize(("sender", "recipient", "form"), CANNOT_OPEN)
def test_mail_is_delivered_but_cannot_be_opened(enrolled, sender, recipient, form):
    alice, bob = enrolled(sender), enrolled(recipient)
    alice.mail(bob, "hello", anonymous=form == ANON)
    assert bob.queued() == 1
    try:
        bob.pickup()
        [error] = bob.read_errors()
    except ClientError as raised:
        error = str(raised)
    assert CANNOT_OPEN[sender, recipient, form] in error
    assert bob.letters() == []


@pytest.mark.parametrize(("sender", "recipient"), CANNOT_SEND)
def test_the_sender_cannot_use_the_recipients_did(enrolled, sender, recipient):
    alice, bob = enrolled(sender), enrolled(recipient)
    with pytest.raises(ClientError, match=re.escape(CANNOT_SEND[sender, recipient])):
        alice.mail(bob, "hello")
