"""Faults that show only with worn connections, old clients or long use."""

import base64
import json

import psutil
import pytest

from mediator.didcomm.identity import Identity
from mediator.didcomm.keys import PrivateKey
from support.agent import MEDIATION, Agent, labels, letters
from support.proxy import Proxy


def test_mail_sent_into_a_socket_that_only_looks_open_arrives_later(mediator, cleanup):
    bob, proxy = Agent.enrolled(mediator), Proxy(mediator.port)
    cleanup.callback(proxy.close)
    bob.go_live(cleanup.enter_context(bob.socket(proxy.port, close_timeout=0)))
    proxy.blackhole()
    bob.receive_mail("into the void")
    with bob.socket() as again:
        assert bob.go_live(again).body["message_count"] == 1
        bob.receive_mail("after")
        assert labels(letters(bob.next_message(again))) == ["after"]
    assert bob.drain() == ["into the void", "after"]


@pytest.mark.parametrize("fragment", [slice(1, None), slice(1, 9)], ids=["whole key", "eight characters"])
def test_the_old_spelling_of_did_peer_2_completes_mediation(mediator, fragment):
    key = PrivateKey.generate("X25519")
    services = [{"t": "dm", "s": "https://wallet.example/a", "r": [], "a": ["didcomm/v2"]}]
    padded = base64.urlsafe_b64encode(json.dumps(services).encode()).decode()
    assert padded.endswith("=")
    did = f"did:peer:2.E{key.public.multikey}.S{padded}"
    bob = Agent(mediator, Identity(did, {f"{did}#{key.public.multikey[fragment]}": key}))
    assert bob.ask(MEDIATION + "mediate-request").to == [did]
    assert bob.forward(did.rstrip("="), "a").status == 200
    assert bob.drain() == ["a"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_socket_churn_leaves_resident_memory_flat(start_mediator):
    node = start_mediator(RATE_LIMIT=0)
    bob, process = Agent.enrolled(node), psutil.Process(node.process.pid)

    def churn(rounds):
        for number in rounds:
            with bob.socket() as socket:
                bob.go_live(socket)
                bob.receive_mail(number, size=20_000)
                bob.ack(letters(bob.next_message(socket)))
        return process.memory_info().rss

    warm = churn(range(300))
    # A socket that was never freed would cost over 40 kB, and a message 20 kB.
    assert churn(range(300, 900)) - warm < 600 * 12_000
