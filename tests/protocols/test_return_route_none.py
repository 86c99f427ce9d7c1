"""An agent that says `return_route: none` is answered at its endpoint, and may get its mail there too."""

from contextlib import closing

import pytest

from mediator.didcomm.v2.rotation import make_from_prior
from support.agent import MEDIATION, PICKUP, Agent, letter
from support.identities import with_service
from support.node import Node
from support.waiting import eventually
from support.web_server import HANG, WebServer

PING = "trust-ping/2.0/ping"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("posting"), OUTBOUND_ALLOW="127.0.0.1/32").start()
    yield node
    node.stop()


@pytest.fixture
def endpoint():
    with closing(WebServer()) as server:
        yield server


def next_post(endpoint):
    return eventually(lambda: endpoint.received and endpoint.received.pop(0))


def ask_by_post(agent, endpoint, name, body=None, status=200, **headers):
    answer = agent.request(name, body, return_route="none", **headers)
    assert (answer.status, answer.raw) == (status, b"")
    post = next_post(endpoint)
    assert post.headers["content-type"] == "application/didcomm-encrypted+json"
    return agent.open(post.body).message


def test_replies_and_reports_are_posted(node, endpoint):
    agent = Agent(node, with_service(endpoint.url))
    assert ask_by_post(agent, endpoint, PING, id="asked").thid == "asked"
    report = ask_by_post(agent, endpoint, PICKUP + "status-request", status=403)
    assert report.body["code"] == "e.p.req.not_enroll"


def test_an_endpoint_that_hangs_does_not_fail_the_request(node, endpoint):
    endpoint.answer = lambda _: HANG
    assert ask_by_post(Agent(node, with_service(endpoint.url)), endpoint, PING, id="asked").thid == "asked"


def test_an_agent_that_enrols_so_gets_its_mail_by_post(node, endpoint):
    agent = Agent(node, with_service(endpoint.url))
    assert ask_by_post(agent, endpoint, MEDIATION + "mediate-request").type.endswith("/mediate-grant")
    agent.receive_mail("a", "b")
    assert [next_post(endpoint).body for _ in "ab"] == [letter("a"), letter("b")]
    eventually(lambda: agent.count() == 0)


def test_an_account_that_exists_goes_on_collecting(node, endpoint):
    agent = Agent.enrolled(node, identity=with_service(endpoint.url))
    ask_by_post(agent, endpoint, MEDIATION + "mediate-request")
    agent.receive_mail("a")
    assert ask_by_post(agent, endpoint, PICKUP + "status-request").body["message_count"] == 1
    assert (agent.drain(), endpoint.received) == (["a"], [])


def test_the_endpoint_follows_a_rotation(node, endpoint):
    old = Agent(node, with_service(endpoint.url + "/old"))
    ask_by_post(old, endpoint, MEDIATION + "mediate-request")
    moved = Agent(node, with_service(endpoint.url + "/new"))
    moved.ask(PING, from_prior=make_from_prior(old.identity, moved.did))
    moved.receive_mail("posted")
    assert next_post(endpoint).path == "/new"
    eventually(lambda: moved.count() == 0)

    collecting = Agent(node)
    collecting.ask(PING, from_prior=make_from_prior(moved.identity, collecting.did))
    collecting.receive_mail("collected")
    ask_by_post(old, endpoint, PING)
    assert (collecting.drain(), endpoint.received) == (["collected"], [])


@pytest.mark.parametrize("as_routing_key", [True, False])
def test_a_reply_is_wrapped_for_the_agents_own_mediator(node, endpoint, as_routing_key):
    theirs = Agent(node, with_service(endpoint.url))
    service = (endpoint.url, [f"{theirs.did}#key-1"]) if as_routing_key else (theirs.did,)
    agent = Agent(node, with_service(*service))
    assert agent.request(MEDIATION + "mediate-request", return_route="none").status == 200
    forward = theirs.open(next_post(endpoint).body).message
    assert forward.body == {"next": agent.did}
    assert agent.open(forward.attachments[0].json_bytes()).message.type.endswith("/mediate-grant")


def test_nothing_is_posted_to_the_mediator_itself_or_for_an_unproven_sender(node, endpoint):
    wallets = [Agent(node, with_service(uri)) for uri in (node.did, node.url, "did:example:unresolvable")]
    for wallet in wallets:
        assert wallet.request(MEDIATION + "mediate-request", return_route="none").status == 200
        wallet.receive_mail("a")
    claimed = Agent(node, with_service(endpoint.url))
    assert claimed.request(PING, anonymous=True, from_=claimed.did, return_route="none").raw == b""
    assert ask_by_post(claimed, endpoint, PING, id="proven").thid == "proven"
    assert ([wallet.drain() for wallet in wallets], endpoint.received) == ([["a"]] * 3, [])
    assert "OUTBOUND_ALLOW" not in node.log and "not posted" not in node.log
