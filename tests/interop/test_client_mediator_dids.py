"""Which of the mediator's three DIDs each client can use."""

import pytest
from interop_wallets import ClientError

pytest_plugins = ["interop_wallets"]
pytestmark = pytest.mark.interop


@pytest.mark.parametrize(
    ("client", "which", "options"),
    [
        ("didcomm-node", "nist_did", {"curve": "P-256"}),
        ("sicpa", "nist_did", {"curve": "P-256"}),
        ("sicpa", "nist_did", {"curve": "P-384"}),
        ("indicio", "nist_did", {}),
        ("veramo", "nist_did", {}),
        ("indicio", "web_did", {}),
        ("dif-demo", "web_did", {}),
    ],
    ids=str,
)
def test_mail_through_another_did_of_the_mediator(enrolled, mediator, client, which, options):
    alice, bob = (enrolled(client, mediator_did=mediator.about[which], **options) for _ in range(2))
    alice.mail(bob, "hello")
    bob.pickup()
    assert (bob.letters(), bob.queued()) == (["hello"], 0)


@pytest.mark.parametrize(
    ("client", "error"),
    [("identus", "could resolve the DID"), ("dif-demo", "Unsupported prefix|Unable parse multibase")],
)
def test_nist_keys_in_the_main_did_would_break(enrolled, mediator, client, error):
    with pytest.raises(ClientError, match=error):
        enrolled(client, mediator_did=mediator.about["nist_did"])


def test_didcomm_node_has_no_p384(enrolled, mediator):
    with pytest.raises(ClientError, match="NoCompatibleCrypto"):
        enrolled("didcomm-node", mediator_did=mediator.about["nist_did"], curve="P-384")


def test_a_wallet_outlives_a_change_of_the_public_url(enrolled, start_mediator):
    node = start_mediator()
    old_did = node.did
    wallets = [enrolled(client, at=node) for client in ("identus", "veramo", "indicio", "dif-demo")]
    node.restart(PUBLIC_URL=node.url.replace("127.0.0.1", "localhost"))
    assert node.did != old_did
    for wallet in wallets:
        wallet.mail(wallet, "still here")
        wallet.pickup()
        assert (wallet.letters(), wallet.queued()) == (["still here"], 0)
