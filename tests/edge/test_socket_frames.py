"""WebSockets frame by frame: the handshake, fragments, pings, and frames that break the protocol."""

import socket
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode

from support.agent import PICKUP, Agent
from support.waiting import until_closed

UPGRADE = (
    b"GET /ws HTTP/1.1\r\nhost: x\r\nupgrade: websocket\r\nconnection: upgrade\r\n"
    b"sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


def masked(opcode, data, fin=True):
    return Frame(opcode, data, fin).serialize(mask=True)


def close_frame(code):
    return masked(Opcode.CLOSE, code.to_bytes(2))


def exchange(node, sent):
    """All that comes back until the node closes the connection."""
    with socket.create_connection(("127.0.0.1", node.port), timeout=100) as connection:
        connection.sendall(sent)
        return until_closed(connection)


def test_an_upgrade_keeps_its_place_between_a_request_and_frames(mediator):
    frames = masked(Opcode.PING, b"hello") + close_frame(1000)
    page, upgrade = exchange(mediator, b"GET /healthz HTTP/1.1\r\n\r\n" + UPGRADE + frames).split(b"ok\n")
    assert page.startswith(b"HTTP/1.1 200") and upgrade.startswith(b"HTTP/1.1 101")
    assert upgrade.endswith(b"\r\n\r\n\x8a\x05hello\x88\x02\x03\xe8")


@pytest.mark.parametrize("change", [(b"version: 13", b"version: 8"), (b"AAAA==", b"\xff")])
def test_a_bad_handshake_is_refused(mediator, change):
    assert exchange(mediator, UPGRADE.replace(*change)).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        (masked(Opcode.TEXT, b"\xff"), 1007),
        (masked(Opcode.CONT, b"{}"), 1002),
        (Frame(Opcode.TEXT, b"{}").serialize(mask=False), 1002),
    ],
    ids=["not UTF-8", "continues nothing", "unmasked"],
)
def test_a_frame_that_breaks_the_protocol_closes_the_socket(mediator, frame, code):
    with Agent(mediator).socket() as connection, pytest.raises(ConnectionClosed) as closed:
        connection.socket.sendall(frame)
        connection.recv(30)
    assert closed.value.rcvd.code == code


def test_a_message_may_come_in_fragments_with_pings_between(mediator):
    bob = Agent.enrolled(mediator)
    with bob.socket() as connection:
        for _ in range(2):
            request = bob.seal(PICKUP + "status-request", {})
            connection.socket.sendall(
                masked(Opcode.TEXT, request[:100], fin=False)
                + masked(Opcode.PING, b"")
                + masked(Opcode.CONT, b"", fin=False)
                + masked(Opcode.CONT, request[100:])
            )
            assert bob.next_message(connection).body["message_count"] == 0


def test_whole_frames_leave_the_budget_for_unfinished_ones(start_mediator):
    node = start_mediator(ENVELOPE_MAX_BYTES="8MiB", RATE_LIMIT=0)
    with Agent(node).socket() as connection:
        for _ in range(34):
            connection.send(bytes(8 * 2**20))
            assert connection.recv(30)


@pytest.mark.slow
def test_only_a_socket_that_leaves_a_ping_unanswered_is_closed(mediator):
    bob = Agent.enrolled(mediator)
    with bob.socket(ping_interval=None) as answering:
        bob.go_live(answering)
        frames = exchange(mediator, UPGRADE).partition(b"\r\n\r\n")[2]
        assert frames.startswith(b"\x89") and frames.endswith((1011).to_bytes(2) + b"Pings went unanswered.")
        with suppress(TimeoutError):
            answering.recv(2)
        bob.receive_mail("still live")
        assert bob.next_message(answering).attachments
