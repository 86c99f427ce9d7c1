import itertools
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException

import pytest

from support.agent import PICKUP, Agent, labels
from support.proxy import Proxy
from support.waiting import eventually

UNAVAILABLE = (503, "e.p.me.res.net")


@pytest.mark.parametrize("victims", ["node", "server", "both"])
def test_kill_9_loses_nothing_that_got_a_200(start_mediator, victims):
    node = start_mediator(RATE_LIMIT=0)
    bob, did, accepted = Agent.enrolled(node), node.did, []
    bob.receive_mail("gone 1", "gone 2", "gone 3", "kept", "gone 4")
    first = bob.fetch()
    bob.ack(first[:3] + first[4:])

    def send(sender):
        with suppress(OSError, HTTPException):
            for number in range(200):
                if bob.forward(bob.did, label := f"{sender}-{number}").status != 200:
                    return
                accepted.append(label)

    with ThreadPoolExecutor(4) as pool:
        sending = pool.map(send, range(4))
        eventually(lambda: len(accepted) >= 40, every=0.001)
        server = node.embedded_process
        if victims != "node":
            server.kill()
        if victims != "server":
            node.kill()
        list(sending)
    if victims != "server":
        node.start()
    eventually(lambda: node.is_ready() and node.embedded_process.pid != server.pid)
    assert node.did == did
    assert bob.fetch(1) == [first[3]]
    collected = bob.drain(limit=100)
    assert set(accepted) <= set(collected)
    assert len(collected) == len(set(collected))
    assert not [label for label in collected if label.startswith("gone")]


@pytest.mark.long
def test_an_old_ack_deletes_nothing_in_a_restored_store(start_mediator, tmp_path):
    node = start_mediator()
    bob = Agent.enrolled(node)
    bob.receive_mail("in the copy")
    node.stop()
    shutil.copytree(node.data_dir, tmp_path / "copy")
    node.start()
    bob.receive_mail("after the copy")
    old = bob.fetch()
    node.stop()
    shutil.rmtree(node.data_dir)
    shutil.copytree(tmp_path / "copy", node.data_dir)
    node.start()
    bob.receive_mail("after the restore")
    new = bob.fetch()
    assert new[1].id[:12] == old[1].id[:12], "the sequence was issued again"
    assert bob.ack(old) == 1
    assert bob.drain() == ["after the restore"]


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
@pytest.mark.long
def test_an_outage_is_reported_and_ends_without_a_restart(start_mediator, nats_server, cleanup, outage):
    proxy = Proxy(nats_server.port)
    cleanup.callback(proxy.close)
    node = start_mediator(NATS_URL=f"nats://127.0.0.1:{proxy.port}")
    bob = Agent.enrolled(node)
    bob.receive_mail("before")
    batch = bob.fetch()
    with bob.socket() as socket:
        bob.go_live(socket)
        nats_server.kill() if outage == "stopped" else proxy.blackhole()
        requests = [
            lambda: bob.forward(bob.did, "during"),
            lambda: bob.request(PICKUP + "delivery-request", {"limit": 1}),
            lambda: bob.request(PICKUP + "status-request"),
            lambda: bob.request(PICKUP + "messages-received", {"message_id_list": ["x" + batch[0].id]}),
        ]
        for request in itertools.chain(requests, requests):
            answer = request()
            assert (answer.problem, answer.headers["retry-after"]) == (UNAVAILABLE, "2")
        assert (node.get("/readyz")[0], node.get("/healthz")[0]) == (503, 200)

        nats_server.start() if outage == "stopped" else proxy.heal()
        eventually(node.is_ready)
        bob.receive_mail("during")
        assert bob.next_message(socket).type.endswith("/delivery")
    assert labels(bob.fetch()) == ["before", "during"]
    assert node.stop(signal.SIGINT) == 0
