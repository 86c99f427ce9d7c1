import base64
import http.client
import json
from contextlib import closing

import pytest

from mediator.didcomm.document import Document
from mediator.didcomm.identity import Identity
from mediator.didcomm.resolver import Resolver
from support.agent import MEDIATION, Agent


def web_agent(node):
    """Knows the document that the node serves now, as a wallet that has resolved the did:web does."""
    document = json.loads(node.get("/.well-known/did.json")[1])
    agent = Agent(node, mediator_did=document["id"])
    agent.resolver = Resolver(known=[Document.from_json(document)])
    return agent


def test_the_did_is_printed_and_served_in_every_form(mediator):
    invitation = json.loads(mediator.get("/invitation")[1])
    encoded = mediator.about["invitation_url"].partition("?_oob=")[2]
    assert json.loads(base64.urlsafe_b64decode(encoded + "==")) == invitation
    assert (invitation["type"], invitation["from"]) == (
        "https://didcomm.org/out-of-band/2.0/invitation",
        mediator.did,
    )
    assert mediator.get("/did") == (200, mediator.did)
    page = mediator.get(f"/?_oob={encoded}", accept="text/html")[1]
    assert "<svg" in page
    assert mediator.did in page
    for printed in (mediator.did, mediator.about["invitation_url"], "envelope 1 MiB", "retention 14 days"):
        assert printed in mediator.log


def test_a_browser_may_call_it_from_any_origin(mediator):
    asking = {"origin": "https://wallet.example", "access-control-request-method": "POST"}
    with closing(http.client.HTTPConnection("127.0.0.1", mediator.port)) as connection:
        connection.request(
            "OPTIONS", "/", headers=asking | {"access-control-request-headers": "content-type"}
        )
        preflight = connection.getresponse()
        assert (preflight.status, preflight.headers["access-control-allow-origin"]) == (200, "*")
    refusal = Agent(mediator).post(b"{}")
    assert refusal.headers["access-control-allow-origin"] == "*"
    assert (
        refusal.headers["access-control-expose-headers"] == "retry-after, mediator-receipt, mediator-rotated"
    )


@pytest.mark.parametrize(
    ("match", "count"),
    [
        ("*", 11),
        ("https://didcomm.org/coordinate-mediation/*", 2),
        ("*pickup/*.0", 2),
        ("https://didcomm.org/", 0),
    ],
)
def test_features_are_matched_by_wildcard(mediator, match, count):
    reply = Agent(mediator).ask(
        "discover-features/2.0/queries", {"queries": [{"feature-type": "protocol", "match": match}]}
    )
    assert len(reply.body["disclosures"]) == count


def test_the_size_limit_is_disclosed(mediator):
    query = {"queries": [{"feature-type": "constraint", "match": "max_receive_bytes"}]}
    [limit] = Agent(mediator).ask("discover-features/2.0/queries", query).body["disclosures"]
    assert limit["max_receive_bytes"] == "1048576"


def test_pings_and_unknown_messages(mediator):
    stranger = Agent(mediator)
    assert stranger.ask("trust-ping/2.1/ping", id="p").thid == "p"
    assert stranger.request("trust-ping/2.0/ping", {"response_requested": False}).raw == b""
    assert stranger.request("report-problem/2.0/problem-report", {"code": "e.p.x"}).raw == b""
    for unknown in ("trust-ping/3.0/ping", "basicmessage/2.0/message"):
        assert stranger.request(unknown).problem == (400, "e.p.msg.unsupported")


@pytest.mark.parametrize("curve", ["P-256", "P-384"])
def test_a_wallet_with_only_a_nist_key_is_served(mediator, curve):
    bob = Agent(mediator, Identity.generate(curve=curve), mediator.about["nist_did"])
    bob.ask(MEDIATION + "mediate-request")
    bob.receive_mail("a")
    assert bob.drain() == ["a"]


def test_changing_the_public_url_strands_no_wallet(start_mediator):
    node = start_mediator(PUBLIC_URL="https://old.example")
    wallets = [Agent(node), web_agent(node)]
    assert wallets[1].mediator_did == "did:web:old.example"
    for wallet in wallets:
        wallet.ask(MEDIATION + "mediate-request")
        wallet.receive_mail("before")
    node.restart(PUBLIC_URL="https://new.example/didcomm/")
    assert json.loads(node.get("/didcomm/did.json")[1])["id"] == "did:web:new.example:didcomm"
    for wallet in wallets:
        assert wallet.mediator_did != node.did
        wallet.receive_mail("after")
        grant = wallet.request(MEDIATION + "mediate-request").opened
        assert (grant.sender, grant.message.body["routing_did"]) == (
            wallet.mediator_did,
            [wallet.mediator_did],
        )
        assert Agent(node, wallet.identity).count() == 2
        assert wallet.drain() == ["before", "after"]
