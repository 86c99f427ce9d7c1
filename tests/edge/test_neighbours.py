"""One address cannot keep another waiting. How long the other does wait is in the benchmark."""

import asyncio
import http.client
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

from websockets.frames import Frame, Opcode

from bridge import timing
from mediator.config.shared import BYTES_IN
from mediator.edge.clients import Budget
from mediator.protocols import dispatch
from mediator.protocols.request import Conduct, Peer, Response
from mediator.protocols.shares import SMALL_BYTES, Share
from support.agent import PICKUP, Agent, letter
from support.site import until
from support.waiting import eventually

LIMITED = (429, "e.p.me.res.rate_limit")


def connection_from(address, node):
    return closing(
        http.client.HTTPConnection("127.0.0.1", node.port, timeout=60, source_address=(address, 0))
    )


def post(connection, body):
    connection.request("POST", "/", body)
    answer = connection.getresponse()
    answer.read()
    return answer


def test_a_wallet_overtakes_a_flood_of_frames(mediator, cleanup):
    bob, frames, answered = Agent.enrolled(mediator), 200_000, [0] * 4
    pool = cleanup.enter_context(ThreadPoolExecutor(8))

    def count_answers(number, raw):
        with suppress(OSError):
            while chunk := raw.recv(2**16):
                answered[number] += chunk.count(b'{"payload"')

    for number in range(4):
        raw = socket.create_connection(("127.0.0.1", mediator.port), source_address=("127.0.0.2", 0))
        cleanup.callback(raw.close)
        cleanup.callback(raw.shutdown, socket.SHUT_RDWR)
        raw.sendall(
            b"GET /ws HTTP/1.1\r\nhost: x\r\nupgrade: websocket\r\nconnection: upgrade\r\n"
            b"sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        )
        assert raw.recv(4096).startswith(b"HTTP/1.1 101")
        pool.submit(count_answers, number, raw)
        pool.submit(raw.sendall, Frame(Opcode.TEXT, b"{}").serialize(mask=True) * frames)

    eventually(lambda: all(answered))
    before = sum(answered)
    bob.receive_mail("past the flood")
    assert bob.drain() == ["past the flood"]
    # One read holds 30,000 of these frames, and the round takes dozens of turns of the event loop.
    assert sum(answered) - before < frames / 4
    assert "lost the connection" not in mediator.log


def test_useless_envelopes_are_charged_and_others_behind_the_address_still_drain(start_mediator):
    node = start_mediator(RATE_LIMIT=2)
    bob, neighbour = Agent.enrolled(node), Agent.enrolled(node)
    neighbour.receive_mail("kept")
    with connection_from("127.0.0.2", node) as hostile, connection_from("127.0.0.2", node) as innocent:
        answers = [post(hostile, b"{}") for _ in range(30)]
        assert [answer.status for answer in answers[:10]] == [400] * 10
        assert (answers[-1].status, int(answers[-1].headers["retry-after"]) >= 1) == (429, True)
        assert post(innocent, neighbour.seal(PICKUP + "delivery-request", {"limit": 1})).status == 200
    with connection_from("127.0.0.3", node) as elsewhere:
        assert post(elsewhere, b"{}").status == 400
        assert post(elsewhere, bob.wrap(bob.did, letter("from elsewhere"))).status == 200


def test_many_wallets_behind_one_address_all_drain(mediator):
    wallets = [Agent.enrolled(mediator) for _ in range(40)]

    def round_of(wallet):
        wallet.receive_mail(*"abc")
        return wallet.drain(limit=1)

    with ThreadPoolExecutor(len(wallets)) as pool:
        assert list(pool.map(round_of, wallets)) == [list("abc")] * len(wallets)


async def test_work_is_let_through_in_turns():
    hostile, other, order = Share(limited=True), Share(limited=True), []

    async def work(name, steps):
        for _ in range(steps):
            time.sleep(0.004)  # Stands for work that holds the event loop.
            await asyncio.sleep(0)
        order.append(name)

    async def request(share, name, steps):
        await share.timed(share.run(lambda: work(name, steps)))

    await asyncio.gather(*(request(hostile, "hostile", 1) for _ in range(60)), request(other, "other", 3))
    assert order.count("hostile") == 60
    assert order.index("other") < 20


def test_one_address_holds_at_most_half_of_the_memory_for_large_envelopes():
    budget, hostile, other = Budget(), Share(limited=True), Share(limited=True)
    assert budget.resize(hostile, 0, BYTES_IN.whole // 2)
    assert budget.resize(hostile, 0, SMALL_BYTES)
    assert not budget.resize(hostile, 0, SMALL_BYTES + 1)
    budget.resize(hostile, SMALL_BYTES + 1, 0)
    assert budget.resize(other, 0, BYTES_IN.whole // 2)


class Held:
    """A dispatcher's only version of DIDComm. It opens no envelope until `release` is set."""

    def __init__(self):
        settings = SimpleNamespace(rate_limit=0, max_requests=100, envelope_max_bytes=2**20)
        self.dispatcher = dispatch.Dispatcher(Mock(settings=settings), [self], None)
        self.begun, self.release = [], asyncio.Event()

    def send(self, client, size):
        async def status():
            peer = Peer(client, self.dispatcher.shares[client], Conduct())
            return (await self.dispatcher.handle(bytes(size), peer)).status

        return asyncio.create_task(status())

    def recognises(self, envelope):
        return True

    async def open(self, envelope, peer):
        self.begun.append((peer.client, len(envelope)))
        # Outlasts the deadline on handling, so that the envelope keeps its turn.
        with suppress(asyncio.CancelledError):
            await self.release.wait()
        await self.release.wait()
        return Mock(key_generation=None, receipts=[], answer=AsyncMock(return_value=Response()))

    def refusal(self, problem):
        return Response(problem.status)


async def test_a_clients_large_envelopes_take_turns_and_hold_up_no_other():
    held, large = Held(), SMALL_BYTES + 1
    sent = [*[("one", large)] * 6, ("one", SMALL_BYTES), ("other", large)]
    answers = [held.send(*one) for one in sent]
    await until(lambda: asyncio.sleep(0, ("other", large) in held.begun))
    assert held.begun == sent[2:]
    assert held.dispatcher.in_flight == len(sent), "a node that stops must also finish those that wait"
    held.release.set()
    assert await asyncio.gather(*answers) == [200] * len(sent)


async def test_a_large_envelope_whose_turn_does_not_come_is_refused(monkeypatch):
    monkeypatch.setattr(timing, "DEADLINE_SECONDS", 0.01)
    held = Held()
    *first, late = [held.send("one", SMALL_BYTES + 1) for _ in range(5)]
    assert await late == 503
    held.release.set()
    assert await asyncio.gather(*first, held.send("one", SMALL_BYTES + 1)) == [200] * 5
