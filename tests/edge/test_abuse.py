import http.client
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode

from mediator.edge.clients import Proxies, client_key
from mediator.protocols import rates
from mediator.protocols.problems import Problem
from support.agent import MEDIATION, Agent, letter
from support.jetstream import events
from support.waiting import eventually, until_closed

LIMITED = (429, "e.p.me.res.rate_limit")


def behind_proxy(address):
    return {"x-forwarded-for": f"198.51.100.99, {address}"}


def passed_before_the_limit(attempt, most=500):
    for count in range(most):
        if (answer := attempt(count)).status != 200:
            assert answer.problem == LIMITED
            assert int(answer.headers["retry-after"]) >= 1
            return count
    raise AssertionError("never limited")


def test_rate_limits_count_by_client_and_never_stop_a_drain(start_mediator):
    node = start_mediator(RATE_LIMIT=1, TRUSTED_PROXIES="127.0.0.1")
    wallets = [Agent.enrolled(node, **behind_proxy(f"192.0.2.{number}")) for number in range(10)]

    enrolling = behind_proxy("203.0.113.1")
    assert (
        2
        <= passed_before_the_limit(lambda _: Agent(node, **enrolling).request(MEDIATION + "mediate-request"))
        < 10
    )

    sender = Agent(node, **behind_proxy("203.0.113.2"))
    assert 20 <= passed_before_the_limit(lambda n: sender.forward(wallets[n % 8].did, n)) < 60

    uploader = Agent(node, **behind_proxy("203.0.113.3"))
    assert 2 <= passed_before_the_limit(lambda n: uploader.forward(wallets[8].did, n, 250_000)) < 6

    # Resending one stored message uses up only what this address may send to the recipient.
    repeater = Agent(node, **behind_proxy("203.0.113.4"))
    assert 10 <= passed_before_the_limit(lambda _: repeater.forward(wallets[9].did, "again")) < 30
    assert Agent(node, **behind_proxy("203.0.113.5")).forward(wallets[9].did, "another's").status == 200

    # Each attachment counts, even for a recipient that does not exist.
    bundler = Agent(node, **behind_proxy("203.0.113.6"))
    bundle = bundler.wrap("did:example:nobody", *map(letter, range(15)))
    assert [bundler.post(bundle).status for _ in range(2)] == [404, 429]
    logged = eventually(lambda: [e for e in events(node.nats_url, reason="rate_limited") if "subject" in e])
    assert all(event["data"]["count"] >= 1 for event in logged)

    # All of them now stand behind the address that is over its limit.
    for wallet in wallets:
        wallet.http_headers = sender.http_headers
        assert wallet.drain(limit=1)
        assert wallet.count() == 0


def test_forwarded_for_is_ignored_unless_the_proxy_is_named(start_mediator):
    node = start_mediator(RATE_LIMIT=0.5)

    def ping(number):
        return Agent(node, **behind_proxy(f"192.0.2.{number % 250}")).request("trust-ping/2.0/ping")

    assert 10 <= passed_before_the_limit(ping) < 30


def test_an_ipv6_client_is_its_whole_network():
    assert client_key("2001:db8::1") == client_key("2001:db8::ffff:2") != client_key("2001:db8:1::1")
    assert client_key("::ffff:192.0.2.1") == client_key("192.0.2.1")


@pytest.mark.parametrize(
    ("forwarded_for", "client"),
    [
        ("198.51.100.9, 192.0.2.1, 10.0.0.2", "192.0.2.1"),
        ("192.0.2.1:4711,10.0.0.2:80", "192.0.2.1"),
        ("[2001:db8::1]:4711", "2001:db8::1"),
        ("2001:db8::1", "2001:db8::1"),
        ("192.0.2.1, ::ffff:10.0.0.2", "192.0.2.1"),
        ("10.0.0.3, 10.0.0.2", "10.0.0.3"),
        ("192.0.2.1, unknown", "unknown"),
        ("", ""),
    ],
)
def test_the_client_is_the_last_hop_that_is_no_proxy(forwarded_for, client):
    assert Proxies(["10.0.0.0/8"]).client_in(forwarded_for) == client


def test_the_limiter_forgets_old_clients_but_not_a_busy_one():
    limiter = rates.Rates(0.001)
    for number in range(150_000):
        limiter.charge(rates.REQUESTS, str(number))
    for remembered in ("50000", "149999"):
        with pytest.raises(Problem):
            limiter.charge(rates.REQUESTS, remembered)
    limiter.charge(rates.REQUESTS, "49999")


def test_sockets_past_the_cap_are_closed_with_a_reason(start_mediator):
    bob = Agent.enrolled(start_mediator(MAX_SOCKETS=2, RATE_LIMIT=0))
    with bob.socket() as first, bob.socket() as second:
        bob.go_live(first)
        bob.go_live(second)
        with bob.socket() as third, pytest.raises(ConnectionClosed) as closed:
            third.recv(30)
        assert (closed.value.rcvd.code, "too many" in closed.value.rcvd.reason) == (1013, True)
        assert bob.count() == 0

    def admitted():
        with bob.socket() as later, suppress(ConnectionClosed):
            return bob.go_live(later)

    eventually(admitted)


@pytest.mark.parametrize(
    "settings", [{"MAX_REQUESTS": 2, "RATE_LIMIT": 0}, {"MAX_REQUESTS": 4}], ids=["all", "one address"]
)
def test_requests_past_the_cap_are_refused_at_once(start_mediator, cleanup, settings):
    node = start_mediator(**settings)
    bob = Agent.enrolled(node)
    envelopes = [bob.wrap(bob.did, letter(number)) for number in range(5)]
    node.embedded_process.suspend()
    cleanup.callback(node.embedded_process.resume)
    with ThreadPoolExecutor(5) as pool:
        codes = sorted(answer.problem for answer in pool.map(bob.post, envelopes))
    assert codes == [(503, "e.p.me.res.compute")] * 3 + [(503, "e.p.me.res.net")] * 2


def connect(node, cleanup):
    return cleanup.enter_context(socket.create_connection(("127.0.0.1", node.port), timeout=40))


@pytest.mark.long
def test_silent_connections_are_capped_and_then_dropped(start_mediator, cleanup):
    node = start_mediator(MAX_SOCKETS=1, MAX_REQUESTS=1, RATE_LIMIT=0)
    connections = [connect(node, cleanup) for _ in range(8)]
    connections[0].sendall(b"POST / HTTP/1.1\r\nhost: slow")
    answers = [until_closed(connection, or_reset=True)[:12] for connection in connections]
    assert answers[0] == b""
    assert answers.count(b"HTTP/1.1 503") >= 3
    assert node.is_ready()


def test_an_endless_header_is_cut_off(mediator, cleanup):
    connection = connect(mediator, cleanup)
    connection.sendall(b"POST / HTTP/1.1\r\nx: " + b"x" * 40_000)
    assert until_closed(connection, or_reset=True).startswith(b"HTTP/1.1 431")


@pytest.mark.parametrize(
    "sent",
    [b"POST / HTTP/1.1\r\nx: " + b"x" * 40_000, b"no HTTP\r\n\r\n", b"CONNECT example:1 HTTP/1.1\r\n\r\n"],
    ids=["long", "junk", "connect"],
)
def test_a_refusal_before_the_application_can_be_read_in_a_browser(mediator, cleanup, sent):
    connection = connect(mediator, cleanup)
    connection.sendall(sent)
    answer = until_closed(connection, or_reset=True)
    assert answer.startswith(b"HTTP/1.1 4")
    assert b"\r\naccess-control-allow-origin: *\r\n" in answer


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_of_http_2_is_declined_and_the_body_is_kept(mediator, chunked):
    bob = Agent.enrolled(mediator)
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAB"}
    with closing(http.client.HTTPConnection("127.0.0.1", mediator.port, timeout=30)) as connection:
        for label, size in (("small", 0), ("large", 100_000)):
            envelope = bob.wrap(bob.did, letter(label, size))
            connection.request("POST", "/", iter([envelope]) if chunked else envelope, offer)
            answer = connection.getresponse()
            assert (answer.status, answer.read()) == (200, b"")
    assert bob.drain() == ["small", "large"]


def test_unfinished_frames_share_a_budget(start_mediator, cleanup):
    node = start_mediator(ENVELOPE_MAX_BYTES="8MiB")
    bob = Agent.enrolled(node)
    almost_whole = Frame(Opcode.BINARY, bytes(8 * 2**20)).serialize(mask=True)[:-100]
    sockets = [cleanup.enter_context(bob.socket(close_timeout=0, ping_interval=None)) for _ in range(36)]
    for connection in sockets:
        with suppress(OSError):
            connection.socket.sendall(almost_whole)
    eventually(lambda: sum(connection.close_code == 1013 for connection in sockets) >= 4)
    with bob.socket() as small:
        bob.go_live(small)
