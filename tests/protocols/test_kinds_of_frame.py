"""Some wallets read only text frames and others only binary ones. A socket keeps to one kind."""

import time

import pytest

from support.agent import MEDIATION, PICKUP, Agent, labels, letters

GO_LIVE = PICKUP + "live-delivery-change", {"live_delivery": True}
PING = "trust-ping/2.0/ping"


def enrolled_with(mediator, version):
    wallet = Agent(mediator)
    wallet.ask(f"coordinate-mediation/{version}/mediate-request")
    return wallet


def exchange(socket, envelope):
    socket.send(envelope.decode())
    return socket.recv(30)


@pytest.mark.parametrize("return_route", [None, "all"])
def test_identus_gets_text_and_its_backlog_with_or_without_return_route(mediator, return_route):
    bob = enrolled_with(mediator, "2.0")
    bob.receive_mail("early")
    with bob.socket() as socket:
        frames = [exchange(socket, bob.seal(*GO_LIVE, return_route=return_route)), socket.recv(30)]
        bob.receive_mail("late")
        frames.append(socket.recv(30))
    assert [type(frame) for frame in frames] == [str] * 3
    assert [labels(letters(bob.open(frame).message)) for frame in frames] == [[], ["early"], ["late"]]


@pytest.mark.parametrize(("first", "later", "kind"), [("all", None, str), (None, "all", bytes)])
def test_the_first_message_decides_for_the_sockets_life(mediator, first, later, kind):
    bob = enrolled_with(mediator, "3.0")
    with bob.socket() as socket:
        socket.send(bob.wrap(bob.did, b"{}").decode())
        frames = [
            exchange(socket, envelope)
            for envelope in (
                bob.seal(PING, return_route=first),
                bob.seal(*GO_LIVE, return_route=later),
                bob.seal("unknown/1.0/unknown", return_route=later),
                b"{",
            )
        ]
        bob.receive_mail("live")
        frames.append(socket.recv(30))
    assert [type(frame) for frame in frames] == [kind] * 5
    assert labels(letters(bob.open(frames[-1]).message)) == ["live"]


def test_a_refusal_decides_too(mediator):
    bob = enrolled_with(mediator, "3.0")
    with bob.socket() as socket:
        assert [type(exchange(socket, sent)) for sent in (b"{", bob.seal(PING, return_route=None))] == [
            str,
            str,
        ]


@pytest.mark.parametrize(
    ("name", "unit", "kind"),
    [
        (PING, 1, str),
        (PING, 1000, bytes),
        ("coordinate-mediation/2.0/mediate-request", 1, str),
        (MEDIATION + "mediate-request", 1, bytes),
    ],
)
def test_a_wallet_that_has_no_account_yet(mediator, name, unit, kind):
    bob = Agent(mediator)
    with bob.socket() as socket:
        sent = bob.seal(name, return_route=None, created_time=int(time.time() * unit))
        assert type(exchange(socket, sent)) is kind
