"""Senders and wallets. Each picks a node at random for every request, and writes what it sees into the history."""

import copy
import http.client
import itertools
import json
import random
import time
from contextlib import suppress

from websockets.exceptions import WebSocketException

from mediator.didcomm.encoding import new_id
from mediator.didcomm.v1.keys import Verkey
from support import v1_agent
from support.agent import PICKUP, Agent, Letter, letter, letters
from support.v1_agent import PICKUP_1, PING, V1Agent, is_ping, split_batch
from support.waiting import eventually

from .history import ABSENT, Request, addressee

PATIENCE_SECONDS = 90
PAUSE_SECONDS = 0.1
_SEND_TRIES = 3


class Client:
    def __init__(self, name, nodes, history, seed):
        self.name, self.nodes, self.history = name, nodes, history
        self.random = random.Random(f"{seed} {name}")
        self.agent = Agent(nodes[0])
        self._numbers = itertools.count()

    def record(self, envelope, **details):
        return self.history.record(self.name, Request(envelope, **details))

    def post(self, envelope, node=None, agent=None, label=None):
        """The answer, if it is a success."""
        request = self.record(envelope, label=label)
        agent = copy.copy(agent or self.agent)
        agent.node = node or self.random.choice(self.nodes)
        try:
            answer = agent.post(envelope)
        except (OSError, http.client.HTTPException):
            answer, outcome = None, "none"
        else:
            outcome = str(answer.status)
            if answer.status != 200:
                outcome += " v1" if isinstance(agent, V1Agent) else f" {answer.problem[1]}"
        self.history.answers.append(outcome)
        request.answered = outcome == "200"
        return answer if request.answered else None

    def insist(self, envelope):
        return eventually(lambda: self.post(envelope), PATIENCE_SECONDS)

    def enrol_in_v1(self):
        self.agent = agent = V1Agent(self.nodes[0])
        agent.take_response(self.insist(agent.handshake_request()).message)
        grant = self.insist(agent.seal(v1_agent.MEDIATION + "mediate-request")).message
        agent.routing_key = Verkey.parse(grant["routing_keys"][0])
        return self

    def send(self, wallet, size=0, node=None, tries=_SEND_TRIES):
        label = f"{wallet.name}/{self.name}/{next(self._numbers)}"
        expiry = {"expires_time": int(time.time()) + 5} if wallet.name == ABSENT else {}
        envelope = wallet.agent.wrap(wallet.agent.did, letter(label, size), **expiry)
        for _ in range(tries):
            self.history.sent(label)
            if self.post(envelope, node, wallet.agent, label):
                self.history.mark(self.history.accepted, [label])
                return True
        return False

    def receive(self, count):
        for _ in range(count):
            eventually(lambda: self.send(self), PATIENCE_SECONDS)


class Wallet(Client):
    """DIDComm v2, with Pickup 3.0."""

    protocol, letters_in = PICKUP, staticmethod(letters)

    def enrol(self, version="3.0"):
        self.insist(self.agent.seal(f"coordinate-mediation/{version}/mediate-request"))
        return self

    def fetch(self, limit, node=None):
        """None if the request failed."""
        asked, request = (
            time.monotonic(),
            self.agent.seal(self.protocol + "delivery-request", {"limit": limit}),
        )
        if not (answer := self.post(request, node)):
            return None
        self.history.received(self.name, batch := self.letters_in(answer.message), asked)
        if not batch:
            self.history.found_empty.append((self.name, asked, time.monotonic()))
        return batch

    def ack(self, batch):
        ids = [item.id for item in batch]
        self.history.mark(self.history.ack_sent, ids)
        request = self.agent.seal(self.protocol + "messages-received", {"message_id_list": ids})
        if confirmed := self.post(request):
            self.history.mark(self.history.ack_confirmed, ids)
        return confirmed

    def collect(self, limit=50, node=None):
        """One batch. Returns whether the mailbox was empty."""
        if batch := self.fetch(limit, node):
            self.ack(batch)
        return batch == []

    def drain(self):
        eventually(self.collect, PATIENCE_SECONDS)

    def poll(self, stop):
        while not stop.wait(self.random.uniform(0, 4 * PAUSE_SECONDS)):
            limit = self.random.choice((1, 10, 50))
            if self.random.random() < 0.1:
                self.fetch(limit)  # As a wallet that is closed before it acknowledges.
            else:
                self.collect(limit)


class LiveWallet(Wallet):
    """Takes live deliveries and never asks for mail. It keeps a socket for as long as the mediator does."""

    def has_all(self):
        answer = self.post(self.agent.seal(PICKUP + "status-request"))
        return answer and answer.message.body["message_count"] == 0

    def listen(self, stop):
        while not stop.wait(PAUSE_SECONDS):
            opened, port = time.monotonic(), self.random.choice(self.nodes).port
            with suppress(OSError, WebSocketException), self.agent.socket(port, ping_interval=None) as socket:
                request = self.record(
                    self.agent.seal(PICKUP + "live-delivery-change", {"live_delivery": True})
                )
                socket.send(request.envelope.decode())
                self._take_live_mail(socket, request, opened, stop)

    def _take_live_mail(self, socket, request, opened, stop):
        unconfirmed = []
        while not stop.is_set():
            try:
                message = self.agent.next_message(socket, PAUSE_SECONDS)
            except TimeoutError:
                if unconfirmed and self.ack(unconfirmed):
                    unconfirmed = []
                continue
            if message.type.endswith("/problem-report"):
                return
            request.answered = True
            self.history.received(self.name, batch := letters(message), opened)
            unconfirmed += batch


class V1Wallet(Wallet):
    """DIDComm v1, with Pickup 2.0."""

    protocol, letters_in = v1_agent.PICKUP, staticmethod(v1_agent.letters)

    def enrol(self):
        return self.enrol_in_v1()


class _WithoutAcks(Client):
    """It is given mail as it was sent, so it sees no ids. Its labels stand in for them."""

    def took(self, message):
        self.history.received(self.name, [Letter(message["label"], json.dumps(message))], time.monotonic())

    def has_all(self):
        received = self.history.delivered()
        return all(
            label in received for label in list(self.history.accepted) if addressee(label) == self.name
        )


class SilentWallet(_WithoutAcks):
    """DIDComm v1: after a ping, mail comes down the socket. It answers none of the mediator's pings."""

    confirms = False

    def enrol(self):
        return self.enrol_in_v1()

    def answer(self, ping):
        pass

    def listen(self, stop):
        while not stop.wait(PAUSE_SECONDS):
            port = self.random.choice(self.nodes).port
            with suppress(OSError, WebSocketException), self.agent.socket(port, ping_interval=None) as socket:
                # Repeated when the socket falls silent, since a ping that met an outage has no answer.
                while not stop.wait(PAUSE_SECONDS):
                    with suppress(TimeoutError):
                        self._ping_and_take_mail(socket)

    def _ping_and_take_mail(self, socket):
        envelope = self.agent.seal(PING, {"@id": (thread := new_id())})
        request = self.record(envelope, unconfirming_wallet=None if self.confirms else self.agent)
        socket.send(envelope)
        while "description" not in (message := self.agent.open(socket.recv(2))):
            if "label" in message:
                self.took(message)
            elif is_ping(message):
                self.answer(message)
            else:
                request.answered |= message["~thread"]["thid"] == thread


class CredoWallet(SilentWallet):
    """Answers each ping once, over HTTP. It either listens, as Bifold does, or polls with Pickup 1.0."""

    confirms = True

    def enrol(self):
        """An empty ack stands for the first ping that it has answered."""
        self.enrol_in_v1().insist(
            self.agent.seal(v1_agent.PICKUP + "messages-received", {"message_id_list": []})
        )
        return self

    def answer(self, ping):
        return self.post(self.agent.seal(PING + "_response", thid=ping["@id"]))

    def collect(self):
        """The reply to a batch's last answer is the next batch."""
        replies = [self.post(self.agent.seal(PICKUP_1 + "batch-pickup", {"batch_size": 10}))]
        while replies:
            if (reply := replies.pop()) and reply.raw:
                mail, pings = split_batch(self.agent, reply.message)
                for item in mail:
                    self.took(json.loads(item.raw))
                replies += map(self.answer, pings)

    def drain(self):
        """An empty batch may only mean that another is under way."""

        def is_empty():
            self.collect()
            status = self.post(self.agent.seal(PICKUP_1 + "status-request"))
            return status and not status.message["message_count"]

        eventually(is_empty, PATIENCE_SECONDS)

    def poll(self, stop):
        while not stop.wait(self.random.uniform(0, 4 * PAUSE_SECONDS)):
            self.collect()


class AgentWithEndpoint(_WithoutAcks):
    """DIDComm v1, as ACA-Py collects: mail is posted to it. It is too busy for one post in ten."""

    def enrol(self, server):
        self.agent = agent = V1Agent(self.nodes[0], endpoint=server.url)

        def ask(request):
            replies = len(server.received)
            self.record(request, answered=True)
            assert agent.post(request).status in (200, 202)
            return agent.open(eventually(lambda: server.received[replies:])[0].body)

        agent.take_response(ask(agent.handshake_request()))
        grant = ask(agent.seal(v1_agent.MEDIATION + "mediate-request"))
        agent.routing_key = Verkey.parse(grant["routing_keys"][0])
        server.answer = self._answer
        return self

    def _answer(self, post):
        if self.random.random() < 0.1:
            return 503
        if "label" in post.json:
            self.took(post.json)
        return 200
