"""One address takes all that it can of each store. Each function starts a mediator by `start(**settings)`."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from bridge.limits import HANDSHAKES_BYTES
from bridge.names import SHARDS
from mediator.didcomm.v1.documents import peer_4
from support.agent import MEDIATION, Agent
from support.jetstream import with_nats
from support.v1_agent import V1Agent

HOG = {"X-Forwarded-For": "192.0.2.1"}
PART_TAKEN = (429, "e.p.me.res.storage.full.address")
SMALL_STORES = {"REGISTRY_MAX_BYTES": "1MiB", "STORE_MAX_BYTES": "2MiB", "ENVELOPE_MAX_BYTES": "64KiB"}
NO_RATES = {"RATE_LIMIT": 1_000_000}


def until_refused(request):
    """Returns the refusal."""
    while (answer := request()).status == 200:
        pass
    return answer


def add_name(agent, length):
    did = "did:example:" + os.urandom(length // 2).hex()
    return agent.request(
        MEDIATION + "recipient-update", {"updates": [{"recipient_did": did, "action": "add"}]}
    )


def take_registry(node):
    """With long names, then short ones, then accounts."""
    hog = Agent(node, **HOG)
    if hog.request(MEDIATION + "mediate-request").status == 200:
        until_refused(lambda: add_name(hog, 8000))
        until_refused(lambda: add_name(hog, 20))
    return until_refused(lambda: Agent(node, **HOG).request(MEDIATION + "mediate-request"))


def take_mail(node):
    """Stuffs new mailboxes, until so many in a row have taken nothing that every shard must have been tried."""
    labels, in_vain = itertools.count(), 0
    while in_vain < 8 * SHARDS:
        hog, in_vain = Agent.enrolled(node, **HOG), in_vain + 1
        for size in (30_000, 3000, 100):
            while (answer := hog.forward(hog.did, next(labels), size)).status == 200:
                in_vain = 0
    return answer


def take_handshakes(node):
    """With the longest endpoint. Three quarters of the stream are filled directly, to save time."""

    async def fill(client):
        for number in range(96):
            await client.request(f"mediator.handshake.{number}", bytes(HANDSHAKES_BYTES // 128), timeout=10)

    def shake_hands():
        hog = V1Agent(node, endpoint="http://127.0.0.1:1/" + "x" * 2000, **HOG)
        did = peer_4(hog.key.public, [hog.endpoint])
        return hog.request("didexchange/1.1/request", {"did": did, "~transport": {"return_route": "all"}})

    with_nats(node.nats_url, fill)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(until_refused, [shake_hands] * 2))
    return until_refused(shake_hands)


@contextmanager
def registry(start):
    node = start(**SMALL_STORES | NO_RATES)
    assert take_registry(node).problem == PART_TAKEN
    yield node


@contextmanager
def mail(start):
    node = start(**SMALL_STORES | NO_RATES | {"REGISTRY_MAX_BYTES": "8MiB"})
    assert take_mail(node).problem == PART_TAKEN
    yield node


@contextmanager
def handshakes(start):
    node = start(**NO_RATES)
    refusal = take_handshakes(node)
    assert refusal.status == 429
    assert "handshakes" in refusal.message["explain"]
    yield node
