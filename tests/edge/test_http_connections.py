"""Requests as they come over a bare connection: pipelined, in pieces, and with each way of ending."""

import signal
import socket
from http.client import HTTPResponse

import pytest

from support.agent import Agent, letter
from support.waiting import until_closed


@pytest.fixture
def connection(mediator):
    with socket.create_connection(("127.0.0.1", mediator.port), timeout=100) as opened:
        yield opened


def head(body, *lines, version="1.1"):
    return "\r\n".join([f"POST / HTTP/{version}", f"content-length: {len(body)}", *lines, "\r\n"]).encode()


def answer(connection):
    response = HTTPResponse(connection)
    response.begin()
    response.read()
    return response


def test_pipelined_posts_are_answered_in_order(mediator, connection):
    bob = Agent.enrolled(mediator)
    first, large, last = (bob.wrap(bob.did, letter(*one)) for one in (["a"], ["b", 100_000], ["c"]))
    requests = [head(body) + body for body in (first, b"{}", large)]
    connection.sendall(b"".join([*requests, head(last, "connection: close"), last]))
    statuses = [part[:3] for part in until_closed(connection).split(b"HTTP/1.1 ")[1:]]
    assert statuses == [b"200", b"400", b"200", b"200"]
    assert bob.drain() == ["a", "b", "c"]


@pytest.mark.parametrize(("version", "lines"), [("1.0", []), ("1.1", ["connection: close"])])
def test_a_client_that_wants_one_answer_is_told_that_the_connection_ends(
    mediator, connection, version, lines
):
    bob = Agent.enrolled(mediator)
    envelope = bob.wrap(bob.did, letter("only"))
    connection.sendall(head(envelope, *lines, version=version) + envelope)
    response = answer(connection)
    assert (response.status, response.getheader("connection")) == (200, "close")
    assert response.getheader("date") and response.getheader("mediator-receipt")
    assert until_closed(connection) == b""


def test_a_client_that_waits_for_leave_to_send_gets_it_each_time(mediator, connection):
    bob = Agent.enrolled(mediator)
    for label in "ab":
        envelope = bob.wrap(bob.did, letter(label))
        connection.sendall(head(envelope, "expect: 100-continue"))
        assert connection.recv(4096) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(envelope)
        assert answer(connection).status == 200
    assert bob.drain() == ["a", "b"]


def test_other_requests_keep_their_place_between_posts(mediator, connection):
    bob = Agent.enrolled(mediator)
    envelope, get = bob.wrap(bob.did, letter("a")), b"GET /nowhere/at/all HTTP/1.1\r\n\r\n"
    connection.sendall(get + head(envelope) + envelope + get + head(b"{}", "connection: close") + b"{}")
    statuses = [part[:3] for part in until_closed(connection).split(b"HTTP/1.1 ")[1:]]
    assert statuses == [b"404", b"200", b"404", b"400"]


@pytest.mark.parametrize("size", [10, 300_000])
def test_a_chunked_body_is_read_whole(mediator, connection, size):
    bob = Agent.enrolled(mediator)
    envelope = bob.wrap(bob.did, letter("chunked", size))
    connection.sendall(b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\nexpect: 100-continue\r\n\r\n")
    assert connection.recv(4096) == b"HTTP/1.1 100 Continue\r\n\r\n"
    for start in range(0, len(envelope), 700):
        connection.sendall(b"%x\r\n%b\r\n" % (len(chunk := envelope[start : start + 700]), chunk))
    connection.sendall(b"0\r\n\r\n")
    assert answer(connection).status == 200
    assert bob.drain() == ["chunked"]


def test_a_body_that_its_sender_breaks_off_is_not_taken(mediator, connection):
    bob = Agent.enrolled(mediator)
    envelope = bob.wrap(bob.did, letter("broken off"))
    connection.sendall(head(envelope + b" ") + envelope)
    connection.shutdown(socket.SHUT_WR)
    assert until_closed(connection) == b""
    bob.receive_mail("whole")
    assert bob.drain() == ["whole"]


def statuses_of(received):
    return [int(part[:3]) for part in received.split(b"HTTP/1.1 ")[1:]]


def test_a_long_pipeline_is_answered_whole_before_the_junk_behind_it_is_refused(connection):
    connection.sendall(b"GET /healthz HTTP/1.1\r\n\r\n" * 500 + b"no HTTP\r\n\r\n")
    assert statuses_of(until_closed(connection)) == [200] * 500 + [400]


def test_leave_to_send_comes_after_the_answers_to_earlier_requests(connection):
    connection.sendall(head(b"{}") + b"{}" + head(b"{}", "expect: 100-continue", "connection: close"))
    received = b""
    while b"100 Continue" not in received:
        received += connection.recv(4096)
    connection.sendall(b"{}")
    assert statuses_of(received + until_closed(connection)) == [400, 100, 400]


def test_the_head_of_a_page_has_its_length_and_no_body(connection):
    connection.sendall(b"HEAD /healthz HTTP/1.1\r\nconnection: close\r\n\r\n")
    lines, _, body = until_closed(connection).partition(b"\r\n\r\n")
    assert (b"\r\ncontent-length: 3\r\n" in lines, body) == (True, b"")


def test_an_endless_trailer_is_cut_off(connection):
    connection.sendall(
        b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\nx: " + b"x" * 40_000
    )
    assert statuses_of(until_closed(connection, or_reset=True)) == [431]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP])
def test_a_stop_ends_idle_connections_and_finishes_a_request_that_has_begun(start_mediator, cleanup, how):
    node = start_mediator()
    idle, busy = (cleanup.enter_context(socket.create_connection(("127.0.0.1", node.port), 30)) for _ in "ab")
    busy.sendall(head(b"{}", "expect: 100-continue"))
    assert statuses_of(busy.recv(4096)) == [100]
    node.process.send_signal(how)
    assert until_closed(idle) == b""
    busy.sendall(b"{}")
    response = answer(busy)
    assert (response.status, response.getheader("connection")) == (400, "close")
    assert node.process.wait(30) == 0


@pytest.mark.slow
def test_a_connection_that_stays_idle_after_an_answer_is_closed(connection):
    connection.sendall(head(b"{}") + b"{}")
    assert answer(connection).status == 400
    # The read gives up after 100 s, which is past the limit on idling and short of that on a whole request.
    assert until_closed(connection) == b""
