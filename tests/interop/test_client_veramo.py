"""Veramo: Coordinate Mediation 2.0 and 3.0, under its own form of authcrypt."""

import pytest
from interop_wallets import ClientError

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


def test_recipients_are_listed_and_removed(enrolled):
    alice, bob = enrolled("veramo"), enrolled("veramo")
    assert bob.query()["dids"] == [{"recipient_did": bob.did}]
    assert bob.update(action="remove")["updated"][0]["result"] == "success"
    assert bob.query()["dids"] == []
    with pytest.raises(ClientError, match="Not Found"):
        alice.mail(bob, "too late")


def test_the_switch_refuses_tagless_authcrypt_and_no_other(enrolled, start_mediator):
    strict = start_mediator(ACCEPT_TAGLESS_AUTHCRYPT="false")
    with pytest.raises(ClientError, match="Bad Request"):
        enrolled("veramo", at=strict)
    bob = enrolled("didcomm-node", at=strict)
    enrolled("veramo").mail(bob, "a forward is anoncrypt")
    assert bob.queued() == 1
