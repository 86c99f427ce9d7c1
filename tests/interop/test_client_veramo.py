"""Veramo: Coordinate Mediation 2.0 and 3.0, under its own form of authcrypt."""

import pytest
from interop_wallets import ClientError

from support.agent import MEDIATION
from support.tagless import Forger

pytest_plugins = ["interop_wallets"]
pytestmark = pytest.mark.interop


@pytest.mark.parametrize("version", ["2.0", "3.0"])
def test_grant_forward_and_pickup(enrolled, mediator, version):
    alice, bob = enrolled("veramo"), enrolled("veramo", version=version)
    assert bob.routing_dids() == [mediator.did]
    alice.mail(bob, "a", "b", "c")
    assert bob.queued() == 3
    bob.pickup()
    assert (sorted(bob.letters()), bob.queued()) == (["a", "b"], 1)
    bob.pickup()
    assert (bob.letters()[2:], bob.queued()) == (["c"], 0)


@pytest.mark.parametrize("enc", ["A256GCM", "A256CBC-HS512", "XC20P"])
def test_each_cipher_is_answered_in_a_form_it_opens(enrolled, enc):
    assert enrolled("veramo", enc=enc).queued() == 0


def test_recipients_are_listed_and_never_removed(enrolled):
    alice, bob = enrolled("veramo"), enrolled("veramo")
    with pytest.raises(ClientError, match="Forbidden"):
        bob.update(action="remove")
    assert bob.query()["dids"] == [{"recipient_did": bob.did}]
    alice.mail(bob, "still routed")
    assert bob.queued() == 1


@pytest.mark.parametrize(("version", "harm"), [("2.0", "recipient-update"), ("3.0", "mediate-request")])
def test_a_contact_that_veramo_has_written_to_does_no_harm_in_its_name(enrolled, mediator, version, harm):
    alice, bob, forger = enrolled("veramo"), enrolled("veramo", version=version), Forger(mediator)
    forger.capture(bob.pack(to=forger.did, content="Hello"))
    removal = {"updates": [{"recipient_did": bob.did, "action": "remove"}]}
    assert forger.request("trust-ping/2.0/ping").status == 200
    assert forger.request(MEDIATION + harm, removal).status == 403
    alice.mail(bob, "a")
    bob.pickup()
    assert bob.letters() == ["a"]


def test_the_switch_refuses_tagless_authcrypt_and_no_other(enrolled, start_mediator):
    strict = start_mediator(ACCEPT_TAGLESS_AUTHCRYPT="false")
    with pytest.raises(ClientError, match="Bad Request"):
        enrolled("veramo", at=strict)
    bob = enrolled("didcomm-node", at=strict)
    enrolled("veramo").mail(bob, "a forward is anoncrypt")
    assert bob.queued() == 1
