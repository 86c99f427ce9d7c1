"""SICPA's two libraries, didcomm and didcomm-node, as senders."""

import pytest
from interop_wallets import ClientError

pytest_plugins = ["interop_wallets"]
pytestmark = pytest.mark.interop


def test_didcomm_node_forwards_under_every_cipher(enrolled):
    alice, bob = enrolled("didcomm-node"), enrolled("didcomm-node")
    ciphers = ["A256cbcHs512EcdhEsA256kw", "A256gcmEcdhEsA256kw", "Xc20pEcdhEsA256kw"]
    for cipher in ciphers:
        alice.mail(bob, cipher, options={"enc_alg_anon": cipher})
    bob.pickup()
    assert bob.letters() == ciphers


def test_didcomm_hides_its_sender_on_request(enrolled):
    alice, bob = enrolled("sicpa"), enrolled("didcomm-node")
    alice.mail(bob, "who?", protect_sender=True)
    bob.pickup()
    assert bob.letters() == ["who?"]


def test_didcomm_is_refused_when_its_resolver_lists_no_routing_key(enrolled):
    """It then posts the recipient's envelope with no forward around it."""
    alice, bob = enrolled("sicpa"), enrolled("sicpa")
    with pytest.raises(ClientError, match="400"):
        alice.mail(bob, "unwrapped", list_routing_keys=False)
    assert bob.queued() == 0
