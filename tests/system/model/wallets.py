"""Wallets that tell both a real mediator and the model of each request, and compare the two.

Each method that makes a request returns a function that sends it. Calling that function again is a replay.
"""

import itertools
import json
from collections import deque
from contextlib import suppress

from bridge.mail.redelivery import ORDINARY_DELIVERIES
from mediator.didcomm.dids import PEER_2, alias
from mediator.didcomm.v2.rotation import make_from_prior
from support import v1_agent
from support.agent import MEDIATION, PICKUP, Agent, Letter, labels, letter, letters
from support.operator_tools import Operator
from support.tagless import TaglessAgent, contact_of
from support.v1_agent import PICKUP_1, PING, V1Agent, is_ping, split_batch
from support.waiting import eventually

from .plain import NO_CONNECTION, NOT_ENROLLED, REPLAYED, Message, Model, Refused

_numbers = itertools.count()


class World:
    """`patience` is for how many seconds in all the mediator may keep wallets waiting on purpose."""

    def __init__(self, node, patience):
        self.node, self.model, self._patience = node, Model(), patience
        self.operator = Operator(node).ready()
        # Each message whose id a wallet has read.
        self.delivered = []
        self._restarted = False
        self._senders = Agent(node), V1Agent(node)

    def affords(self, seconds):
        if fits := seconds <= self._patience:
            self._patience -= seconds
        return fits

    def mailbox(self, account):
        account.mailbox = account.mailbox or self.operator.lookup(account.owner).json["mailbox"]
        return account.mailbox

    def restarted(self):
        self._restarted = True

    def forward(self, name, in_v1=False, short=False):
        sender, label = self._senders[in_v1], str(next(_numbers))
        envelope = sender.wrap(alias(name) if short and name.startswith(PEER_2) else name, letter(label))

        def send():
            account, answer = self.model.recipient(name), sender.post(envelope)
            if not account:
                assert answer.status == 404
            elif label in labels(account.mail):
                assert answer.status == 200
            elif not account.has_room_for(name):
                assert answer.status == 429
            else:
                assert answer.status == 200
                # A restarted server remembers only the forwards that it still holds. What it stores has a receipt.
                if label not in account.stored or (self._restarted and answer.headers["Mediator-Receipt"]):
                    account.stored.add(label)
                    account.mail.append(Message(label, name))

        return send

    def handed_over(self, account, batch, limit, name=None):
        """Checks a batch of letters, and returns the model's messages for them."""
        waiting = [message for message in account.mail if name in (None, message.name)]
        # One less, for a live delivery to a socket that was just closing.
        if all(message.deliveries < ORDINARY_DELIVERIES - 1 for message in account.mail):
            assert labels(batch) == labels(waiting[:limit])
        else:
            assert bool(waiting) <= len(batch) <= limit
        return self.read(waiting, batch)

    def read(self, waiting, batch):
        by_label = {message.label: message for message in waiting}
        messages = [by_label.pop(label) for label in labels(batch)]
        for message, item in zip(messages, batch, strict=True):
            message.deliveries += 1
            if item.id and not message.id:
                message.id = item.id
                self.delivered.append(message)
            assert item.id in (None, message.id)
        return messages


class Wallet:
    """What v1 and v2 wallets do alike. `agent` signs with the key that the wallet uses now."""

    silent = False

    def __init__(self, world, agents):
        self.world, self.model, self.agents, self.agent = world, world.model, agents, agents[0]

    def request(self, agent, envelope, predict, check):
        """`predict` applies the request to the model. Unless that refuses, `check` gets its result and the answer."""

        def send():
            answer = self.post(agent, envelope)
            try:
                result = predict()
            except Refused as refusal:
                assert answer.problem in self.ways_to_refuse(refusal)
            else:
                assert answer.status == 200, answer.problem
                check(result, answer)

        return send

    def post(self, agent, envelope):
        return agent.post(envelope)

    def ways_to_refuse(self, refusal):
        return [refusal.args]

    def gives_way(self, account):
        return False

    def fetch(self, limit, name):
        agent = self.agent
        envelope = self.seal(self.pickup + "delivery-request", {"limit": limit, self.name_field: name})

        def check(account, answer):
            if (batch := self.letters(answer.message)) or not self.gives_way(account):
                self.world.handed_over(account, batch, limit, name)

        send = self.request(agent, envelope, lambda: self.model.sign_in(agent.did), check)
        return lambda: self._has_time(agent) and send()

    def _has_time(self, agent):
        return not self.gives_way(self.model.owned_by(agent.did)) or self.world.affords(3)

    def acknowledge(self, messages):
        """They may be another account's, or long gone."""
        agent, ids = self.agent, [message.id for message in messages]

        def check(account, _):
            account.confirms = True
            account.delete(messages)

        envelope = self.seal(self.pickup + "messages-received", {"message_id_list": ids})
        return self.request(agent, envelope, lambda: self.model.sign_in(agent.did), check)

    def go_live(self):
        agent = self.agent
        envelope = self.seal(self.pickup + "live-delivery-change", {"live_delivery": True})

        def send():
            account = self.model.owned_by(agent.did)
            if not account or account.blocked or self.gives_way(account):
                return
            with agent.socket() as socket:
                socket.send(envelope)
                assert self.body(agent.next_message(socket))["live_delivery"]
                for message in self.mail_for(account):
                    assert self.world.read([message], self.letters(agent.next_message(socket)))

        return send

    def mail_for(self, account):
        """Has one message sent to the account's own name. Returns it, unless it was refused."""
        before = len(account.mail)
        self.world.forward(account.owner)()
        return account.mail[before:]


class V2Wallet(Wallet):
    pickup, name_field, letters = PICKUP, "recipient_did", staticmethod(letters)
    tagless = False

    def __init__(self, world):
        super().__init__(world, [(TaglessAgent if self.tagless else Agent)(world.node) for _ in range(3)])

    def seal(self, name, body=None, **headers):
        return self.agent.seal(name, body, **headers)

    def mark(self, envelope):
        return envelope

    def body(self, message):
        return message.body

    def count(self, account):
        return self._owner(account).count()

    def keylist(self, account):
        listed = self._owner(account).ask(MEDIATION + "recipient-query").body["dids"]
        return [entry["recipient_did"] for entry in listed]

    def _owner(self, account):
        return next(agent for agent in self.agents if agent.did == account.owner)

    def enrol(self, number):
        self.agent = agent = self.agents[number]

        def check(account, answer):
            assert answer.message.type.endswith("grant" if account else "deny")

        envelope = self.seal(MEDIATION + "mediate-request")
        return [
            self.request(agent, envelope, lambda: self.model.enrol(agent.did, tagless=self.tagless), check)
        ]

    def update(self, name, add):
        change = {"recipient_did": name, "action": "add" if add else "remove"}
        agent, envelope = self.agent, self.seal(MEDIATION + "recipient-update", {"updates": [change]})
        mark = self.mark(envelope)

        def check(result, answer):
            assert answer.message.body["updated"] == [change | {"result": result}]

        return self.request(
            agent,
            envelope,
            lambda: self.model.update(agent.did, name, add, mark, tagless=self.tagless),
            check,
        )

    def rotate(self, prior, number):
        """Takes over the account of `prior`, which is any agent of v2."""
        before, self.agent = self.agent, self.agents[number]
        agent = self.agent
        envelope = self.seal(PICKUP + "status-request", from_prior=make_from_prior(prior.identity, agent.did))

        def predict():
            self.model.rotate(prior.did, agent.did, tagless=self.tagless)
            if not self.model.owned_by(self.agent.did):
                self.agent = before
            return self.model.sign_in(agent.did)

        def check(account, answer):
            assert answer.message.body["message_count"] == len(account.mail)

        return self.request(agent, envelope, predict, check)


class TaglessWallet(V2Wallet):
    """Every other request is forged by a contact. Nothing tells the two apart, so the model treats them alike."""

    tagless = True

    def __init__(self, world):
        super().__init__(world)
        self._forgers = {agent: contact_of(agent) for agent in self.agents}
        self._is_forged = itertools.cycle((False, True))
        self._forger = None

    def seal(self, name, body=None, **headers):
        self._forger = self._forgers[self.agent] if next(self._is_forged) else None
        return (self._forger or self.agent).seal(name, body, **headers)

    def mark(self, envelope):
        """All that is forged from one message counts as one update."""
        return self._forger or envelope


class V1Wallet(Wallet):
    pickup, name_field, letters = v1_agent.PICKUP, "recipient_key", staticmethod(v1_agent.letters)

    def __init__(self, world):
        super().__init__(world, [V1Agent(world.node)])
        self._handshake, self._handshake_waits = self.agent.handshake_request(), False
        # Marks of the pings that came before there was an account.
        self._early = deque(maxlen=8)
        # For each ping that the wallet has read, a function that sends its answer.
        self.answers = []

    def seal(self, name, fields=None, **thread):
        return self.agent.seal(name, fields, **thread)

    def post(self, agent, envelope):
        agent.http_headers |= _some_address()
        return agent.post(envelope)

    @property
    def connected(self):
        """A grant gives the connection to the account. After its removal, only caches may still have the key."""
        return self._handshake_waits or self.model.owned_by(self.agent.did) is not None

    def ways_to_refuse(self, refusal):
        return [refusal.args] if self.connected else [NOT_ENROLLED, NO_CONNECTION, (400, None)]

    def gives_way(self, account):
        return account is not None and account.implicit

    def body(self, message):
        return message

    def count(self, account):
        return self.agent.ask(PICKUP_1 + "status-request")["message_count"]

    def keylist(self, account):
        return [key["recipient_key"] for key in self.agent.ask(v1_agent.MEDIATION + "keylist-query")["keys"]]

    def connect(self):
        self.agent.take_response(self.agent.post(self._handshake).message)
        self._handshake_waits = True

    def enrol(self, number):
        agent = self.agent

        def predict():
            if not self.connected:
                raise Refused
            return self.model.enrol(agent.did)

        def check(account, answer):
            assert answer.message["@type"].endswith("grant" if account else "deny")
            if account:
                account.seen.update(self._early)
                self._handshake_waits = False

        self.connect()
        return [
            self.connect,
            self.request(agent, self.seal(v1_agent.MEDIATION + "mediate-request"), predict, check),
        ]

    def update(self, name, add):
        change = {"recipient_key": name, "action": "add" if add else "remove"}
        envelope = self.seal(v1_agent.MEDIATION + "keylist-update", {"updates": [change]})

        def check(result, answer):
            assert answer.message["updated"] == [change | {"result": result}]

        return self.request(
            self.agent, envelope, lambda: self.model.update(self.agent.did, name, add, envelope), check
        )

    def _sign_in_once(self, envelope):
        """The account, and whether it sees this request for the first time. A refusal uses the request up too."""
        account = self.model.owned_by(self.agent.did)
        new = account is not None and account.first_sight(envelope)
        return self.model.sign_in(self.agent.did), new

    def _take_batch(self, account, batch, size):
        mail, pings = split_batch(self.agent, batch) if batch else ([], [])
        messages = self.world.handed_over(account, mail, size)
        assert len(pings) == bool(messages)
        self.answers += [self._answer(ping, account, messages, size) for ping in pings]
        return messages

    def _answer(self, ping, pinged, messages, size=0):
        """The answer to a batch's ping brings the next batch."""
        envelope = self.seal(PING + "_response", thid=ping["@id"])

        def check(account, answer):
            account.confirms |= account is pinged
            if account is pinged and account.delete(messages) and size:
                self._take_batch(account, answer.raw and answer.message, size)
            else:
                assert not answer.raw

        send = self.request(self.agent, envelope, lambda: self.model.sign_in(self.agent.did), check)
        return lambda: self.model.owned_by(self.agent.did) and send()

    def _until_deleted(self, account, messages):
        account.delete(messages)
        eventually(lambda: self.count(account) == len(account.mail), 10, 0.01)

    def pick_up(self, size):
        """Pickup 1.0. A size of 0 stands for `noop`. The function that it returns takes `on_socket` and `answers`."""
        envelope = self.seal(PICKUP_1 + ("batch-pickup" if size else "noop"), {"batch_size": size})

        def check(signed_in, message):
            account, new = signed_in
            stands_for_ack = new and not account.confirms
            if message and "label" in message:
                assert stands_for_ack and not size
                messages = self.world.handed_over(account, [_bare(message)], 1)
            else:
                messages = self._take_batch(account, message, size or 1)
            self._until_deleted(account, messages if stands_for_ack else [])

        over_http = self.request(
            self.agent,
            envelope,
            lambda: self._sign_in_once(envelope),
            lambda signed_in, answer: check(signed_in, answer.raw and answer.message),
        )

        def send(on_socket=False, answers="none"):
            account = self.model.owned_by(self.agent.did)
            if not (on_socket and account) or account.blocked:
                over_http()
            elif not size:
                self._on_socket(envelope, account, answers)
            else:
                with self.agent.socket(additional_headers=_some_address()) as socket:
                    socket.send(envelope)
                    check(self._sign_in_once(envelope), self.agent.next_message(socket))

        return send

    def ping(self):
        """On a socket it starts implicit delivery. The function that it returns takes `on_socket` and `answers`."""
        envelope = self.seal(PING, {"response_requested": False})
        over_http = self.request(self.agent, envelope, lambda: self._sign_in_once(envelope), lambda *_: None)

        def send(on_socket=False, answers="none"):
            if not self.connected:
                return
            if not (account := self.model.owned_by(self.agent.did)):
                assert self.agent.post(envelope).status == 200
                if envelope not in self._early:
                    self._early.append(envelope)
            elif on_socket and not account.blocked:
                self._on_socket(envelope, account, answers)
            else:
                over_http()

        return send

    def _on_socket(self, envelope, account, answers):
        """The wallet `answers` "all" pings, "none", or only the "first", which proves its socket."""
        agent = self.agent
        if answers != "all" and account.confirms:
            # Mail that stays unconfirmed holds up the next socket.
            answers = "first" if self.world.affords(5) else "all"
        elif answers == "first" or self.silent:
            answers = "none"
        if envelope not in account.seen and not (account.implicit or self.world.affords(2)):
            return  # An account's first socket gives a pickup time to end.
        with agent.socket() as socket:
            socket.send(envelope)
            first = agent.open(socket.recv(30))
            if not account.first_sight(envelope):
                assert first.get("description", {}).get("code") == REPLAYED[1], first
                return
            assert is_ping(first)
            if answers != "none":
                self._answer_now(first, account)
            account.implicit = True
            self.mail_for(account)
            self._take_live_mail(socket, account, answers)

    def _answer_now(self, ping, account):
        self.answers.append(answer := self._answer(ping, account, []))
        answer()

    def _take_live_mail(self, socket, account, answers):
        taken, due = [], list(account.mail)

        def is_done():
            with suppress(TimeoutError):
                if not is_ping(frame := self.agent.open(socket.recv(0.02))):
                    taken.append(_bare(frame))
                elif answers == "all":
                    self._answer_now(frame, account)
            return len(taken) >= len(due) and (answers == "first" or not self.count(account))

        eventually(is_done, 20, 0)
        assert self.world.read(due, taken) == due
        if answers != "first":
            account.delete(due)


class SilentWallet(V1Wallet):
    """It never acknowledges, and answers no ping."""

    silent = True


def _bare(message):
    return Letter(None, json.dumps(message).encode())


def _some_address():
    """After a batch, the same address would get empty ones for a while."""
    number = next(_numbers)
    return {"X-Forwarded-For": f"198.18.{number // 256 % 256}.{number % 256}"}
