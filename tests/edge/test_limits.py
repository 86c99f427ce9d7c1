import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.exceptions import ConnectionClosed

from bridge.names import SHARDS
from mediator.didcomm.identity import Identity
from support.agent import Agent, labels, letter
from support.jetstream import mail_streams

MIB = 2**20
TOO_BIG = (413, "e.p.me.res.storage.message_too_big")
MAILBOX_FULL = (429, "e.p.me.res.storage.mailbox_full")
STORE_FULL = (503, "e.p.me.res.storage.full")


def envelope_of(agent, size):
    """As large a message as fits, in an envelope of exactly this size."""
    envelope = agent.wrap(agent.did, letter("large", size * 3 // 4 - 2000))
    assert size - 2000 < len(envelope) <= size
    return envelope.ljust(size)


@pytest.mark.parametrize("chunked", [False, True])
def test_envelope_size_over_http(mediator, chunked):
    bob = Agent.enrolled(mediator)
    envelope = envelope_of(bob, MIB)

    def body(data):
        return iter([data[:1000], data[1000:]]) if chunked else data

    refusal = bob.post(body(envelope + b" "))
    assert refusal.problem == TOO_BIG
    assert "out of band" in refusal.message.body["comment"]
    assert bob.post(body(envelope)).status == 200
    assert bob.drain() == ["large"]


@pytest.mark.parametrize(
    "start",
    [
        b"content-length: 9000000000\r\n\r\n",
        b"transfer-encoding: chunked\r\n\r\nfffffff\r\n" + b"x" * (MIB + 1),
    ],
    ids=["declared", "chunked"],
)
def test_an_oversize_body_is_refused_before_it_ends(mediator, start):
    with socket.create_connection(("127.0.0.1", mediator.port), timeout=30) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\nhost: x\r\n" + start)
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("excess", [1, 8 * MIB])
@pytest.mark.parametrize("fragmented", [False, True])
def test_envelope_size_on_a_socket(mediator, excess, fragmented):
    bob = Agent.enrolled(mediator)
    envelope = envelope_of(bob, MIB)
    with bob.socket() as connection:
        connection.send(envelope)
        connection.send(bob.seal("messagepickup/3.0/status-request"))
        assert bob.next_message(connection).body["message_count"] == 1
        oversize = envelope + b" " * excess
        with pytest.raises(ConnectionClosed) as closed:
            try:
                connection.send([oversize[:1000], oversize[1000:]] if fragmented else oversize)
            finally:
                report = bob.next_message(connection)
            connection.recv(30)
    assert report.body["code"] == TOO_BIG[1]
    assert closed.value.rcvd.code == 1009


def test_the_default_mailbox_holds_1000_messages(mediator):
    bob = Agent.enrolled(mediator)
    for start in range(0, 1000, 100):
        assert bob.post(bob.wrap(bob.did, *map(letter, range(start, start + 100)))).status == 200
    refusal = bob.forward(bob.did, "extra")
    assert (refusal.problem, refusal.headers["retry-after"]) == (MAILBOX_FULL, "60")
    assert bob.forward(bob.did, 999).status == 200, "a retry of what is stored"
    batch = bob.fetch(1000)
    assert labels(batch) == list(range(1000))
    assert bob.ack(batch[::-1]) == 0
    bob.receive_mail("extra")
    assert bob.drain() == ["extra"]


def test_limits_of_one_account(start_mediator):
    node = start_mediator(MAILBOX_MAX_MESSAGES=10, MAILBOX_MAX_BYTES=10_000, ACCOUNT_MAX_DIDS=2)

    # Where only some attachments fit, the retry completes the rest.
    bob = Agent.enrolled(node)
    bob.receive_mail(*range(8))
    envelope = bob.wrap(bob.did, *map(letter, "abc"))
    assert bob.post(envelope).problem == MAILBOX_FULL
    bob.ack(bob.fetch(1))
    assert bob.post(envelope).status == 200
    assert bob.drain() == [*range(1, 8), "a", "b", "c"]

    # Bytes count to the last one, small messages too, and across a restart.
    assert bob.forward(bob.did, "never fits", 10_001).problem == TOO_BIG
    bob.receive_mail("large", size=9_900)
    node.restart()
    assert bob.forward(bob.did, "over", 101).problem == MAILBOX_FULL
    bob.receive_mail("exact", size=100)
    assert bob.forward(bob.did, "large", 9_900).status == 200, "a retry of what is stored"
    assert bob.status()["total_bytes"] == 10_000
    assert bob.drain() == ["large", "exact"]

    with ThreadPoolExecutor(16) as pool:
        statuses = list(pool.map(lambda number: bob.forward(bob.did, f"n{number}", 2500).status, range(32)))
    assert sorted(statuses) == [200] * 4 + [429] * 28

    dids = [Identity.generate().did for _ in range(3)]
    assert [bob.update(did, "add") for did in dids] == ["success", "success", "client_error"]
    bob.update(dids[0], "remove")
    assert bob.update(dids[2], "add") == "success"


def stuff(agent, sizes):
    for size in sizes:
        number = 0
        while (answer := agent.forward(agent.did, f"{size}-{number}", size)).status == 200:
            number += 1
        assert answer.problem in (STORE_FULL, MAILBOX_FULL)
        assert answer.headers["retry-after"]


@pytest.mark.slow
def test_stuffed_mailboxes_leave_room_for_the_others(start_mediator):
    node = start_mediator(STORE_MAX_BYTES="16MiB", ENVELOPE_MAX_BYTES="128KiB", RATE_LIMIT=0)
    for _ in range(5 * SHARDS):
        stuff(Agent.enrolled(node), (90_000, 10_000, 1000))
    assert max(stream["state"]["bytes"] for stream in mail_streams(node.nats_url)) > MIB
    for _ in range(3 * SHARDS):
        Agent.enrolled(node).receive_mail("ordinary", size=2000)


def test_a_full_store_refuses_keeps_its_mail_and_can_be_drained(start_mediator):
    node = start_mediator(STORE_MAX_BYTES="1MiB", ENVELOPE_MAX_BYTES="64KiB", RATE_LIMIT=0)
    holders = []
    while (answer := (last := Agent.enrolled(node)).forward(last.did, "held", 40_000)).status == 200:
        holders.append(last)
    assert answer.problem == STORE_FULL
    assert [holder.drain() for holder in holders] == [["held"]] * len(holders)
    last.receive_mail("held", size=40_000)
    assert last.drain() == ["held"]
