"""What one address can take of the registry, the mail store and the handshakes, through a real node."""

from functools import partial

import pytest
from hogs import stores
from hogs.stores import HOG, PART_TAKEN, add_name, until_refused

from mediator.didcomm.identity import Identity
from mediator.didcomm.v2.rotation import make_from_prior
from support.agent import MEDIATION, Agent
from support.jetstream import api
from support.operator_tools import Operator
from support.v1_agent import V1Agent

OTHER = {"X-Forwarded-For": "192.0.2.2"}
DEVICE = "push-notifications-fcm/1.0/set-device-info"


@pytest.fixture
def start(start_mediator):
    return partial(start_mediator, TRUSTED_PROXIES="127.0.0.1")


def fill_of(node, role):
    info = api(node.nats_url, f"STREAM.INFO.mediator_{role}")
    return info["state"]["bytes"] / info["config"]["max_bytes"]


def is_served(node):
    wallet = Agent.enrolled(node, **OTHER)
    assert wallet.update(did := Identity.generate().did, "add") == "success"
    assert wallet.forward(did, "small", 2000).status == 200
    return wallet.drain() == ["small"]


@pytest.mark.long
def test_one_address_leaves_the_registry_to_the_others_even_across_restarts(start):
    with stores.registry(start) as node:
        for _ in range(2):
            assert stores.take_registry(node.restart()).problem == PART_TAKEN
        assert 0.5 < fill_of(node, "REGISTRY") < 0.7
        assert is_served(node)
        V1Agent.enrolled(node, **OTHER)


@pytest.mark.long
def test_every_write_of_an_older_account_counts_and_pickup_goes_on(start):
    node = start(**stores.SMALL_STORES | stores.NO_RATES)
    old, v1 = Agent.enrolled(node, **HOG), V1Agent.connected(node, **HOG)
    assert old.update("did:example:old", "add") == "success"
    stores.take_registry(node)
    old.receive_mail("waiting")
    assert add_name(old, 2000).problem == PART_TAKEN
    assert old.request(DEVICE, {"device_token": "t" * 4000}).problem == PART_TAKEN
    assert v1.request("coordinate-mediation/1.0/mediate-request").problem == PART_TAKEN
    new = Agent(node, **HOG)
    rotation = new.request("trust-ping/2.0/ping", from_prior=make_from_prior(old.identity, new.did))
    assert rotation.problem == PART_TAKEN
    assert old.drain() == ["waiting"]
    assert old.update("did:example:old", "remove") == "success"


@pytest.mark.long
def test_one_address_leaves_every_shard_to_the_others(start):
    with stores.mail(start) as node:
        assert all(fill_of(node, f"MAIL_{shard}") < 0.75 for shard in range(8))
        assert all(is_served(node) for _ in range(24))


@pytest.mark.long
def test_one_address_pushes_out_no_handshake(start):
    with stores.handshakes(start) as node:
        assert api(node.nats_url, "STREAM.INFO.mediator_HANDSHAKES")["state"]["first_seq"] == 1
        assert fill_of(node, "HANDSHAKES") < 0.8
        V1Agent.enrolled(node, **OTHER)


def test_without_limits_by_address_clients_still_leave_the_operator_room(start):
    node = start(**stores.SMALL_STORES, RATE_LIMIT=0)
    operator = Operator(node).ready()
    hog, mailbox = operator.enrol()
    while add_name(hog, 8000).status == 200:
        pass
    refusal = until_refused(lambda: Agent(node).request(MEDIATION + "mediate-request"))
    assert refusal.problem == (503, "e.p.me.res.storage.full")
    assert 0.93 < fill_of(node, "REGISTRY") < 0.97
    assert operator.call("POST", f"/mailboxes/{mailbox}/block").status == 200
    operator.with_token("colleague", "read")
    assert operator.call("DELETE", f"/mailboxes/{mailbox}").status == 200
    assert is_served(node)
