"""A contact of a Veramo wallet can write to the mediator in its name. Nothing that it writes may do harm."""

import pytest

from mediator.didcomm.identity import Identity
from mediator.didcomm.v2.rotation import make_from_prior
from support.agent import MEDIATION, PICKUP, Agent, labels, letters
from support.tagless import TaglessAgent, contact_of, new_did

FCM = "push-notifications-fcm/1.0/"


@pytest.fixture
def bob(mediator):
    return TaglessAgent.enrolled(mediator)


def updates(action, *dids):
    return {"updates": [{"recipient_did": did, "action": action} for did in dids]}


def refusal(wallet, answer):
    """Only the wallet can read the answer, whoever asked."""
    report = wallet.open(answer.raw).message.body
    assert (answer.status, report["code"]) == (403, "e.p.trust")
    assert "older form of authcrypt" in report["comment"]
    return report["comment"]


def test_the_wallet_itself_enrols_adds_a_name_collects_and_acknowledges(bob):
    assert bob.update(did := new_did(), "add") == "success"
    assert bob.forward(did, "a").status == 200
    assert bob.drain() == ["a"]


def test_a_forger_gets_no_bare_live_mail(bob):
    forger = contact_of(bob)
    forger.typ = "application/didcomm+encrypted"
    with forger.socket() as socket:
        socket.send(forger.seal(PICKUP + "live-delivery-change", {"live_delivery": True}))
        assert bob.next_message(socket).body["live_delivery"]
        bob.receive_mail("a")
        assert labels(letters(bob.next_message(socket))) == ["a"]
    assert bob.drain() == ["a"]


def test_a_forger_removes_no_name(bob):
    bob.update(did := new_did(), "add")
    for name in (did, bob.did):
        answer = contact_of(bob).request(MEDIATION + "recipient-update", updates("remove", name))
        assert "remove a name" in refusal(bob, answer)
        assert bob.forward(name, "still routed").status == 200


def test_a_forger_takes_no_registered_did_into_another_mailbox(bob, mediator):
    pairwise = TaglessAgent(mediator)
    bob.update(pairwise.did, "add")
    forger = contact_of(bob, pairwise.identity)
    assert "another account holds" in refusal(pairwise, forger.request(MEDIATION + "mediate-request"))
    own = Agent.enrolled(mediator)
    answer = forger.request(PICKUP + "status-request", from_prior=make_from_prior(own.identity, pairwise.did))
    assert "take over an account" in refusal(pairwise, answer)
    assert bob.forward(pairwise.did, "a").status == 200
    assert (bob.drain(), own.drain()) == (["a"], [])


def test_a_forger_sets_and_drops_no_device(mediator):
    # Its device was set in the specified form, or before the older one was restricted.
    bob, device = Agent.enrolled(mediator), {"device_token": "own", "device_platform": "android"}
    bob.ask(FCM + "set-device-info", device)
    reader = TaglessAgent(mediator, bob.identity)
    for token in ("the forger's", None):
        answer = contact_of(bob).request(FCM + "set-device-info", {"device_token": token})
        assert "device" in refusal(reader, answer)
    assert bob.ask(FCM + "get-device-info").body == device


def test_a_forger_opens_no_account_whose_mail_is_posted(mediator):
    bob = TaglessAgent(mediator, Identity.generate(["http://127.0.0.1:1/agent"]))
    assert contact_of(bob).request(MEDIATION + "mediate-request", return_route="none").status == 403
    assert bob.request(PICKUP + "status-request").problem == (403, "e.p.req.not_enroll")


def test_a_forger_cannot_use_up_the_room_for_names(start_mediator):
    node = start_mediator(ACCOUNT_MAX_DIDS=5)
    bob = TaglessAgent.enrolled(node)
    forger, ask = contact_of(bob), MEDIATION + "recipient-update"
    many = forger.request(ask, updates("add", *(new_did() for _ in range(5))))
    assert "more than 1 name" in refusal(bob, many)
    statuses = [forger.request(ask, updates("add", new_did())).status for _ in range(6)]
    assert statuses == [200] + [409] * 5
    assert [bob.update(new_did(), "add") for _ in range(4)] == ["success"] * 4


def test_a_forger_pushes_no_reserved_name_out(start_mediator):
    node = start_mediator(ACCOUNT_MAX_DIDS=1)
    bob, did = Agent.enrolled(node), new_did()
    assert [bob.update(did, action) for action in ("add", "remove")] == ["success"] * 2
    assert contact_of(bob).request(MEDIATION + "recipient-update", updates("add", new_did())).status == 403
    assert Agent.enrolled(node).update(did, "add") == "client_error"
