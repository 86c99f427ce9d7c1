"""Wallets, senders, an operator and a stranger who replays them act in a seeded random order, beside a model.

`MODEL_SEED=7 pytest tests/system/test_model.py` tries another order.
"""

import inspect
import itertools
import os

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from model.plain import CAPACITY
from model.wallets import SilentWallet, TaglessWallet, V1Wallet, V2Wallet, World

from mediator.didcomm.identity import Identity
from mediator.operator.shapes import NO_MESSAGE
from support.v1_agent import V1Agent
from support.waiting import eventually

# Chooses among whatever there is by then, so that no draw depends on what the mediator has answered.
ANY = st.integers(0, 59)
KEY = st.integers(0, 2)
PINGS = st.sampled_from(["none", "all", "first"])
# In one story. More removals would leave few accounts, and each waits for every cache.
STEPS, REMOVALS = 50, 2


def pick(choices, number):
    return choices[number % len(choices)]


class Machine(RuleBasedStateMachine):
    def __init__(self, node, patience, restarts):
        super().__init__()
        self.world, self.restarts, self.steps = World(node, patience), restarts, 0
        self.model, self.operator = self.world.model, self.world.operator
        self.recorded, self.removals = [], 0
        # Each account that the operator has looked at, with the mail that it held then, and its newest id.
        self.looks = []

    def send(self, request, *how):
        self.recorded.append(request)
        request(*how)

    def among(self, kind, number):
        return pick([wallet for wallet in self.wallets if isinstance(wallet, kind)], number)

    def held_name(self, number):
        """Mostly one that an account has, since the rest only meets refusals."""
        return (
            pick([*self.model.holds] * 3 + self.names[-2:], number)
            if number % 5
            else pick(self.names, number)
        )

    @initialize(
        first=st.sampled_from([SilentWallet, V1Wallet]),
        second=st.sampled_from([V2Wallet, TaglessWallet]),
        third=st.sampled_from([TaglessWallet, V1Wallet, V2Wallet, SilentWallet]),
    )
    def begin(self, first, second, third):
        self.wallets = [kind(self.world) for kind in (first, second, third)]
        self.names = [agent.did for wallet in self.wallets for agent in wallet.agents]
        self.names += [Identity.generate().did, V1Agent(self.world.node).did]
        for who in range(3):
            self.enrol(who, 0)
            self.send(self.world.forward(self.wallets[who].agent.did))

    @rule(who=ANY, key=KEY)
    def enrol(self, who, key):
        for request in pick(self.wallets, who).enrol(key):
            self.send(request)

    @rule(who=ANY, name=ANY)
    def add_name(self, who, name):
        self.send(pick(self.wallets, who).update(pick(self.names, name), True))

    @rule(who=ANY, name=ANY, add=st.booleans())
    def change_held_name(self, who, name, add):
        self.send(pick(self.wallets, who).update(self.held_name(name), add))

    @rule(who=ANY, whose=ANY, key=KEY)
    def rotate(self, who, whose, key):
        wallet, prior = self.among(V2Wallet, who), self.among(V2Wallet, whose).agent
        if prior is not wallet.agents[key]:
            self.send(wallet.rotate(prior, key))

    @rule(name=ANY, count=st.integers(1, 4), in_v1=st.booleans(), short=st.booleans())
    def forward(self, name, count, in_v1, short):
        for _ in range(count):
            self.send(self.world.forward(self.held_name(name), in_v1, short))

    @rule(who=ANY, limit=st.integers(1, CAPACITY + 1), name=st.none() | ANY)
    def fetch(self, who, limit, name):
        self.send(pick(self.wallets, who).fetch(limit, None if name is None else self.held_name(name)))

    @rule(who=ANY, chosen=st.lists(st.booleans(), min_size=CAPACITY, max_size=CAPACITY))
    def acknowledge(self, who, chosen):
        messages = list(itertools.compress(reversed(self.world.delivered), chosen))
        if not (wallet := pick(self.wallets, who)).silent:
            self.send(wallet.acknowledge(messages))

    @rule(who=ANY)
    def go_live(self, who):
        self.send(pick(self.wallets, who).go_live())

    @rule(who=ANY, size=st.integers(0, 3), on_socket=st.booleans(), answers=PINGS)
    def pick_up(self, who, size, on_socket, answers):
        self.send(self.among(V1Wallet, who).pick_up(size), on_socket, answers)

    @rule(who=ANY, on_socket=st.booleans(), answers=PINGS)
    def ping(self, who, on_socket, answers):
        self.send(self.among(V1Wallet, who).ping(), on_socket, answers)

    @rule(who=ANY, which=ANY)
    def answer_a_ping(self, who, which):
        wallet = self.among(V1Wallet, who)
        if wallet.answers and not wallet.silent:
            self.send(pick(wallet.answers[::-1], which))

    @rule(which=st.lists(ANY, min_size=1, max_size=6), on_socket=st.booleans())
    def replay(self, which, on_socket):
        for number in which:
            self._replay(pick(self.recorded[::-1], number), on_socket)

    def replay_everything(self):
        """Where it could do most harm: nobody is blocked, and everybody has mail."""
        self.unblock()
        for account in self.model.accounts:
            self.world.forward(account.owner)()
        for number, request in enumerate(reversed(self.recorded)):
            self._replay(request, on_socket=number % 3 > 0)

    def _replay(self, request, on_socket):
        request(on_socket) if _chooses_transport(request) else request()

    def act(self, method, account, action, **query):
        return self.operator.call(method, f"/mailboxes/{self.world.mailbox(account)}{action}", **query)

    @rule(which=ANY)
    def block(self, which):
        if self.model.accounts and not any(account.blocked for account in self.model.accounts):
            account = pick(self.model.accounts, which)
            assert self.act("POST", account, "/block").status == 200
            account.blocked = True
            if isinstance(wallet := self.wallet_of(account), V1Wallet):
                # Its app polls on.
                self.send(wallet.pick_up(which % 3))

    @rule()
    def unblock(self):
        for account in self.model.accounts:
            if account.blocked:
                assert self.act("POST", account, "/unblock").status == 200
                account.blocked = False

    @rule(which=ANY)
    def look(self, which):
        """The books follow a moment later."""
        if self.model.accounts:
            account, shown = pick(self.model.accounts, which), []

            def agrees():
                shown[:] = [
                    one["id"] for one in self.act("GET", account, "/messages").json.get("messages", [])
                ]
                return len(shown) == len(account.mail) and all(
                    message.id in (None, listed) for message, listed in zip(account.mail, shown, strict=True)
                )

            eventually(agrees)
            self.looks.append((account, list(account.mail), {"through": shown[-1] if shown else NO_MESSAGE}))

    def _as_shown(self, which):
        """What the operator saw at some earlier look."""
        self.look(which)
        looks = [look for look in self.looks if look[0] in self.model.accounts]
        return pick(looks, which) if looks else (None, [], {})

    @rule(which=ANY)
    def purge(self, which):
        account, shown, through = self._as_shown(which)
        if account:
            before = len(account.mail)
            account.delete(shown)
            assert self.act("POST", account, "/purge", **through).json["purged"] == before - len(account.mail)

    @rule(which=ANY, comes_back=st.booleans())
    def remove(self, which, comes_back):
        account, shown, through = self._as_shown(which)
        # A server's crash can bring back the earlier revision of a record that was just deleted.
        if not account or (self.restarts and self.steps < STEPS // 2) or self.removals == REMOVALS:
            return
        self.removals += 1
        nothing_new = set(account.mail) <= set(shown)
        assert self.act("DELETE", account, "", **through).status == (200 if nothing_new else 409)
        if nothing_new:
            self.model.remove(account)
            if comes_back:
                self.enrol(self.wallets.index(self.wallet_of(account)), 0)

    @rule(name=ANY, holder=st.none() | ANY)
    def free_name(self, name, holder):
        unproven = [held for held in self.model.holds if not self.model.is_proven(held)]
        if self.model.holds:
            name = pick(unproven * 5 + [*self.model.holds], name)
            account = self.model.holds[name].account if holder is None else pick(self.model.accounts, holder)
            path, mailbox = (
                f"/names/{self.operator.lookup(name).json['name']}/free",
                self.world.mailbox(account),
            )
            assert self.operator.call("POST", path, holder=mailbox).status == self.model.free(name, account)

    def wallet_of(self, account):
        return next(w for w in self.wallets if any(agent.did == account.owner for agent in w.agents))

    def restart(self, victim):
        node = self.world.node
        (server := node.embedded_process).kill()
        if victim == "node":
            node.kill()
            node.start()
        eventually(lambda: victim == "node" or not server.is_running())
        eventually(lambda: node.is_ready() and self.operator.call("GET", "/overview").status == 200)
        self.world.restarted()
        for wallet in self.wallets:
            if isinstance(wallet, V1Wallet):
                wallet.connect()  # An earlier handshake may have come back, or not.

    @invariant()
    def names_and_mail_agree(self):
        self.steps += 1
        if self.steps == STEPS // 2 and self.restarts:
            self.restart(self.restarts.pop())
        if self.steps == STEPS:
            self.replay_everything()
        for name in self.names:
            found, hold = self.operator.lookup(name), self.model.holds.get(name)
            assert found.status == (200 if hold else 404)
            if hold:
                assert (found.json["mailbox"], found.json["routed"]) == (
                    self.world.mailbox(hold.account),
                    hold.takes_mail,
                )
        assert len({account.mailbox for account in self.model.accounts}) == len(self.model.accounts)
        for account in self.model.accounts:
            if not account.blocked:
                wallet = self.wallet_of(account)
                assert (wallet.count(account), wallet.keylist(account)) == (
                    len(account.mail),
                    account.keylist,
                )


def _chooses_transport(request):
    return "on_socket" in inspect.signature(request).parameters


def explore(start_mediator, first_seed, stories, patience, restarts=()):
    node = start_mediator(MAILBOX_MAX_MESSAGES=CAPACITY, RATE_LIMIT=0, TRUSTED_PROXIES="127.0.0.1")
    run_state_machine_as_test(
        seed(first_seed + int(os.getenv("MODEL_SEED", "0")))(lambda: Machine(node, patience, restarts)),
        settings=settings(
            max_examples=stories,
            stateful_step_count=STEPS,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )


def test_the_mediator_agrees_with_a_model(start_mediator):
    explore(start_mediator, 1_000_000, stories=3, patience=2)


@pytest.mark.slow
def test_it_agrees_across_restarts_and_where_wallets_are_kept_waiting(start_mediator):
    restarts = ["node", "server"]
    explore(start_mediator, 2_000_000, stories=5, patience=7, restarts=restarts)
    assert not restarts
