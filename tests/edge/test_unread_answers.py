"""Answers that a client does not read take only so much memory, and cost no mail."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from support.agent import PICKUP, Agent, labels, letters
from support.crowding import HOG, OTHER, Crowd, at, frame, wallet_with_mail
from support.v1_agent import PICKUP_1, V1Agent
from support.waiting import eventually

MIB = 2**20
pytestmark = pytest.mark.slow


@pytest.fixture
def node(start_mediator):
    return start_mediator(TRUSTED_PROXIES="127.0.0.1")


class Growth:
    def __init__(self, node):
        self._process = psutil.Process(node.process.pid)
        self._before, self.most = self._process.memory_info().rss, 0

    def until(self, condition):
        def look():
            self.most = max(self.most, self._process.memory_info().rss - self._before)
            return condition()

        eventually(look, 60)


@pytest.mark.parametrize("transport", ["http", "socket"])
def test_deliveries_that_are_not_read(node, transport):
    hog, growth = wallet_with_mail(node, 3, 690_000), Growth(node)
    # With `after`, the redelivery schedule does not make the batches smaller.
    request = hog.seal(PICKUP + "delivery-request", {"limit": 10, "after": ""})
    with Crowd(node) as crowd:
        for _ in range(200):
            crowd.post(request) if transport == "http" else crowd.socket(frame(request))
        growth.until(lambda: crowd.answered() >= 10)
        for address, size in (OTHER, 690_000), (HOG, 2000):
            wallet = Agent.enrolled(node, **at(address))
            wallet.receive_mail("past the hog", size=size)
            if address == OTHER or transport == "http":
                assert wallet.drain() == ["past the hog"]
        growth.until(lambda: crowd.answered() == 200)
    assert growth.most < 150 * MIB
    assert sorted(hog.drain()) == [0, 1, 2]


def test_a_crowd_at_one_address_that_reads_is_refused_nothing(node):
    """Together they ask for more than the address's part."""
    wallets = [wallet_with_mail(node, 1, 690_000) for _ in range(120)]
    with ThreadPoolExecutor(len(wallets)) as pool:
        assert list(pool.map(Agent.drain, wallets)) == [[0]] * len(wallets)


def test_live_deliveries_that_are_not_read(node):
    hog = Agent.enrolled(node, **at(HOG))
    with Crowd(node) as crowd:
        for _ in range(200):
            live = crowd.socket(frame(hog.seal(PICKUP + "live-delivery-change", {"live_delivery": True})))
            assert live.recv(4096)
        with hog.socket(additional_headers=at(HOG)) as reading:
            hog.go_live(reading)
            growth = Growth(node)
            hog.receive_mail(0, 1, size=690_000)
            growth.until(lambda: crowd.answered() == 200)
            assert [labels(letters(hog.next_message(reading, 60))) for _ in range(2)] == [[0], [1]]
    assert growth.most < 150 * MIB


def test_large_answers_that_hold_no_mail(node):
    hog = Agent.enrolled(node, **at(HOG))
    for first in range(0, 200, 50):
        updates = [
            {"recipient_did": f"did:example:{number}{'x' * 4000}", "action": "add"}
            for number in range(first, first + 50)
        ]
        hog.ask("coordinate-mediation/3.0/recipient-update", {"updates": updates})
    growth, query = Growth(node), hog.seal("coordinate-mediation/3.0/recipient-query")
    with Crowd(node) as crowd:
        for number in range(1, 251):
            crowd.post(query)
            growth.until(lambda number=number: crowd.answered() > number - 8)
        growth.until(lambda: crowd.answered() == 250)
    assert growth.most < 150 * MIB


def test_mail_stays_when_its_delivery_is_cut_off(node):
    """Pickup 1.0 deletes what has been written."""
    wallet, hog = wallet_with_mail(node, 2, 690_000, V1Agent), wallet_with_mail(node, 3, 690_000)
    request = hog.seal(PICKUP + "delivery-request", {"limit": 10, "after": ""})
    with Crowd(node) as crowd:
        unread = crowd.post(wallet.seal(PICKUP_1 + "batch-pickup", {"batch_size": 10}))
        eventually(crowd.answered)
        for _ in range(60):
            crowd.post(request)
        eventually(lambda: crowd.answered() == 61)
        received = 0
        while chunk := unread.recv(MIB):
            received += len(chunk)
    assert 0 < received < 2 * 690_000
    assert wallet.count() == 2


def test_whole_frames_that_wait_behind_an_unread_answer(node):
    hog, growth = wallet_with_mail(node, 1, 400_000), Growth(node)
    request = hog.seal(PICKUP + "delivery-request", {"limit": 1, "after": ""})
    with Crowd(node) as crowd:
        for _ in range(260):
            crowd.socket(frame(request)).recv(1)
            with suppress(ConnectionError):
                crowd.connections[-1].sendall(frame(bytes(MIB)))
        growth.until(lambda: True)
    assert growth.most < 240 * MIB
