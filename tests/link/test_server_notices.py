"""What a node does when its NATS server says that it is leaving, or hangs up at once."""

import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from bench.ports import free_port
from support.agent import Agent
from support.nats_server import NatsServer
from support.waiting import eventually


@pytest.mark.logs_errors("(?i)maximum subscriptions exceeded")
def test_a_server_that_hangs_up_is_named_and_not_hammered(tmp_path, cleanup, make_mediator):
    accounts = {"A": {"jetstream": "enabled", "users": [{"user": "a"}], "limits": {"max_subs": 10}}}
    server = NatsServer(tmp_path / "nats", accounts=accounts, no_auth_user="a", debug=True)
    cleanup.callback(server.stop)
    node = make_mediator(NATS_URL=server.start().url).launch()
    eventually(lambda: "maximum subscriptions exceeded" in node.log.lower(), 90)
    assert " error " in node.log

    # The pauses double, so the third attempt is seen before there can have been many more.
    def attempts():
        return (tmp_path / "nats" / "server.log").read_text().count("Client connection created")

    before = attempts()
    eventually(lambda: attempts() >= before + 2, 60, every=0.2)
    assert attempts() < before + 8


def test_a_server_in_lame_duck_mode_is_left_before_it_closes(tmp_path, cleanup, make_mediator):
    # The store stands behind two leaf nodes, so that no stream changes its leader meanwhile.
    leaves = f"127.0.0.1:{free_port()}"
    hub = NatsServer(tmp_path / "hub", leafnodes={"listen": leaves}, jetstream={"domain": "hub"})
    cleanup.callback(hub.stop)
    hub.start()
    first, second = (leaf_node(tmp_path / name, leaves, cleanup) for name in ("first", "second"))
    start_joined(first)
    node = make_mediator(NATS_URL=f"{first.url},{second.url}", NATS_DOMAIN="hub").start()
    start_joined(second)
    bob, done = Agent.enrolled(node), Event()

    def keep_sending():
        sent = 0
        while not done.is_set() or not sent:
            bob.receive_mail(sent)
            assert bob.drain() == [sent]
            sent += 1

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(keep_sending)
        try:
            first.process.send_signal(signal.SIGUSR2)
            eventually(lambda: "connected to NATS again" in node.log)
        finally:
            done.set()
        sending.result()
    assert "lame duck" in node.log and "lost the connection" not in node.log


def leaf_node(folder, hub, cleanup):
    lame_duck = {"lame_duck_grace_period": "20s", "lame_duck_duration": "30s"}
    server = NatsServer(
        folder, server_name=folder.name, leafnodes={"remotes": [{"url": f"nats://{hub}"}]}, **lame_duck
    )
    del server.config["jetstream"]
    cleanup.callback(server.kill)
    return server


def start_joined(leaf):
    leaf.start()
    eventually(lambda: "JetStream using domains" in (leaf.folder / "server.log").read_text())
