"""RATE_LIMIT_EXEMPT lifts one address's limits, and not the process's."""

import socket

import pytest

from bench.ports import free_port
from support.agent import MEDIATION, Agent, letter
from support.crowding import HOG, OTHER, Crowd, at
from support.nats_agent import NatsAgent
from support.waiting import eventually

CLOSE_FRAME = b"\x88"


def enrolments(node, address):
    return {Agent(node, **at(address)).request(MEDIATION + "mediate-request").status for _ in range(8)}


def test_an_exempt_address_behind_a_proxy(start_mediator):
    # The proxy is exempt itself, which its clients do not inherit.
    exempt = f"{HOG}, 2001:db8::1, 127.0.0.0/8"
    node = start_mediator(RATE_LIMIT=1, MAX_SOCKETS=4, TRUSTED_PROXIES="127.0.0.1", RATE_LIMIT_EXEMPT=exempt)
    assert enrolments(node, HOG) == enrolments(node, "2001:db8::1") == {200}
    assert enrolments(node, OTHER) == enrolments(node, "2001:db8::2") == {200, 429}
    assert enrolments(node, f"{HOG}, 192.0.2.3") == {200, 429}, "a client wrote the first hop"
    assert {Agent(node, **at(HOG)).post(b"{}").status for _ in range(20)} == {400}

    with Crowd(node) as crowd:
        *_, fifth = (crowd.socket() for _ in range(5))
        assert fifth.recv(1, socket.MSG_PEEK) == CLOSE_FRAME
        eventually(lambda: crowd.answered(CLOSE_FRAME) == 1)


def test_clients_of_nats_are_not_exempt(start_mediator):
    node = start_mediator(RATE_LIMIT=1, RATE_LIMIT_EXEMPT="0.0.0.0/0, ::/0")
    bob = Agent.enrolled(node)
    bundle = bob.wrap(bob.did, *map(letter, range(10)))
    assert [bob.post(bundle).status for _ in range(3)] == [200] * 3
    assert [NatsAgent(node).post(bundle).status for _ in range(2)] == [200, 429]


def test_an_exempt_ipv4_address_on_a_port_for_both_versions(make_mediator):
    if not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    node = make_mediator(RATE_LIMIT=1, RATE_LIMIT_EXEMPT="127.0.0.1")
    node.port = free_port()
    node.env["LISTEN"] = f"[::]:{node.port}"
    assert enrolments(node.start(), OTHER) == {200}
