"""Senders and wallets. Each is one thread, picks a node at random, and writes what it sees into the history."""

import http.client
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from websockets.exceptions import WebSocketException

from support.agent import PICKUP, Agent, letter, letters
from support.waiting import eventually

from .history import ABSENT

PATIENCE_SECONDS = 90
_SENDERS = 4
_SEND_TRIES = 3
_PAUSE_SECONDS = 0.1


class Client:
    def __init__(self, name, nodes, history, seed):
        self.name, self.nodes, self.history = name, nodes, history
        self.random = random.Random(f"{seed} {name}")
        self.agent = Agent(nodes[0])
        self._numbers = itertools.count()

    def post(self, envelope, node=None):
        """The answer, if it is a success."""
        self.agent.node = node or self.random.choice(self.nodes)
        try:
            answer = self.agent.post(envelope)
        except (OSError, http.client.HTTPException):
            answer, outcome = None, "none"
        else:
            outcome = "200" if answer.status == 200 else "{} {}".format(*answer.problem)
        self.history.answers.append(outcome)
        return answer if outcome == "200" else None

    def send(self, wallet, size=0, node=None, tries=_SEND_TRIES):
        label = f"{wallet.name}/{self.name}/{next(self._numbers)}"
        expiry = {"expires_time": int(time.time()) + 5} if wallet.name == ABSENT else {}
        envelope = self.agent.wrap(wallet.agent.did, letter(label, size), **expiry)
        for attempt in range(tries):
            self.history.sends[label] = attempt + 1
            if self.post(envelope, node):
                self.history.mark(self.history.accepted, [label])
                return True
        return False


class Wallet(Client):
    def enrol(self, version="3.0"):
        request = self.agent.seal(f"coordinate-mediation/{version}/mediate-request")
        eventually(lambda: self.post(request), PATIENCE_SECONDS)
        return self

    def fetch(self, limit, node=None):
        """None if the request failed."""
        asked = time.monotonic()
        if not (answer := self.post(self.agent.seal(PICKUP + "delivery-request", {"limit": limit}), node)):
            return None
        self.history.received(self.name, batch := letters(answer.message), asked)
        if not batch:
            self.history.found_empty.append((self.name, asked, time.monotonic()))
        return batch

    def ack(self, batch):
        ids = [item.id for item in batch]
        self.history.mark(self.history.ack_sent, ids)
        if confirmed := self.post(self.agent.seal(PICKUP + "messages-received", {"message_id_list": ids})):
            self.history.mark(self.history.ack_confirmed, ids)
        return confirmed

    def collect(self, limit=50, node=None):
        """One batch. Returns whether the mailbox was empty."""
        if batch := self.fetch(limit, node):
            self.ack(batch)
        return batch == []

    def drain(self):
        eventually(self.collect, PATIENCE_SECONDS)

    def is_empty(self):
        answer = self.post(self.agent.seal(PICKUP + "status-request"))
        return answer and answer.message.body["message_count"] == 0

    def poll(self, stop):
        while not stop.wait(self.random.uniform(0, 4 * _PAUSE_SECONDS)):
            limit = self.random.choice((1, 10, 50))
            if self.random.random() < 0.1:
                self.fetch(limit)  # As a wallet that is closed before it acknowledges.
            else:
                self.collect(limit)

    def listen(self, stop):
        """Takes pushes and never asks for mail. It keeps a socket for as long as the mediator does."""
        while not stop.wait(_PAUSE_SECONDS):
            opened, port = time.monotonic(), self.random.choice(self.nodes).port
            with suppress(OSError, WebSocketException), self.agent.socket(port, ping_interval=None) as socket:
                socket.send(
                    self.agent.seal(PICKUP + "live-delivery-change", {"live_delivery": True}).decode()
                )
                self._take_pushes(socket, opened, stop)

    def _take_pushes(self, socket, opened, stop):
        unconfirmed = []
        while not stop.is_set():
            try:
                message = self.agent.next_message(socket, _PAUSE_SECONDS)
            except TimeoutError:
                if unconfirmed and self.ack(unconfirmed):
                    unconfirmed = []
                continue
            if message.type.endswith("/problem-report"):
                return
            self.history.received(self.name, batch := letters(message), opened)
            unconfirmed += batch


class Traffic:
    def __init__(self, nodes, history, seed, cleanup):
        self._setting = nodes, history, seed
        self.polling = [self.wallet(f"polling-{number}") for number in range(4)]
        # A wallet that enrols with mediation 2.0 has its backlog pushed too.
        self.live = [self.wallet(f"live-{number}", "2.0") for number in range(2)]
        self.dormant, self.absent, self.probe = map(self.wallet, ("dormant", ABSENT, "probe"))
        self.hoarders = []
        self._stop_sending, self._stop_collecting = threading.Event(), threading.Event()
        threads = cleanup.enter_context(ThreadPoolExecutor(16))
        cleanup.callback(self._stop_sending.set)
        cleanup.callback(self._stop_collecting.set)
        self._senders = [threads.submit(self._send, f"sender-{number}") for number in range(_SENDERS)]
        self._collectors = [threads.submit(wallet.poll, self._stop_collecting) for wallet in self.polling]
        self._collectors += [threads.submit(wallet.listen, self._stop_collecting) for wallet in self.live]

    def wallet(self, name, version="3.0"):
        return Wallet(name, *self._setting).enrol(version)

    def _send(self, name):
        sender = Client(name, *self._setting)
        wallets = [*self.polling, *self.live] * 5 + [self.dormant, self.absent]
        while not self._stop_sending.wait(sender.random.uniform(0, 2 * _PAUSE_SECONDS)):
            sender.send(sender.random.choice(wallets))

    def stop_sending(self):
        _finish(self._stop_sending, self._senders)

    def stop_collecting(self):
        _finish(self._stop_collecting, self._collectors)


def _finish(stop, jobs):
    stop.set()
    for job in jobs:
        job.result()
