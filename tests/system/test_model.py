"""Forwards, fetches, partial acks and restarts, in a seeded random order, against a model of the mailbox."""

import itertools

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from bridge.mail.redelivery import ORDINARY_DELIVERIES
from support.agent import Agent, labels
from support.waiting import eventually

CAPACITY = 8
WHO = st.integers(0, 1)


class Mailbox:
    def __init__(self, node):
        self.agent = Agent.enrolled(node)
        self.queue = []
        self.ids = {}
        self.deliveries = {}


@pytest.mark.long
def test_the_mediator_agrees_with_a_model(start_mediator):
    node = start_mediator(MAILBOX_MAX_MESSAGES=CAPACITY, RATE_LIMIT=0)
    numbers, restarts = itertools.count(), []

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.boxes = [Mailbox(node), Mailbox(node)]
            self.steps = 0

        @rule(who=WHO, count=st.integers(1, 4))
        def forward(self, who, count):
            box = self.boxes[who]
            for label in itertools.islice(numbers, count):
                fits = len(box.queue) < CAPACITY
                assert box.agent.forward(box.agent.did, label).status == (200 if fits else 429)
                box.queue += [label] * fits

        @rule(who=WHO, limit=st.integers(1, CAPACITY + 1))
        def fetch(self, who, limit):
            box = self.boxes[who]
            batch = box.agent.fetch(limit)
            if all(box.deliveries.get(label, 0) < ORDINARY_DELIVERIES for label in box.queue):
                assert labels(batch) == box.queue[:limit]
            else:
                assert 0 < len(batch) <= limit
                assert set(labels(batch)) <= set(box.queue)
            for item in batch:
                assert box.ids.setdefault(item.label, item.id) == item.id
                box.deliveries[item.label] = box.deliveries.get(item.label, 0) + 1

        @rule(who=WHO, whose=WHO, chosen=st.lists(st.booleans(), min_size=CAPACITY, max_size=CAPACITY))
        def acknowledge(self, who, whose, chosen):
            """Also ids that were acknowledged before, and ids of the other mailbox."""
            box, source = self.boxes[who], self.boxes[whose]
            named = list(itertools.compress(list(source.ids)[-CAPACITY:], chosen))
            box.queue = [label for label in box.queue if label not in named]
            assert box.agent.ack([source.ids[label] for label in named]) == len(box.queue)

        @precondition(lambda self: self.steps >= 15 and any(box.ids for box in self.boxes))
        @rule()
        def restart(self):
            self.steps, victim = 0, ("node", "server")[len(restarts) % 2]
            restarts.append(victim)
            server = node.embedded_process
            server.kill()
            if victim == "node":
                node.kill()
                node.start()
            eventually(lambda: not server.is_running() or victim == "node")
            eventually(
                lambda: (
                    node.is_ready()
                    and self.boxes[0].agent.request("messagepickup/3.0/status-request").status == 200
                )
            )

        @invariant()
        def counts_agree(self):
            self.steps += 1
            assert [box.agent.count() for box in self.boxes] == [len(box.queue) for box in self.boxes]

    run_state_machine_as_test(
        seed(20261231)(Machine),
        settings=settings(
            max_examples=12,
            stateful_step_count=50,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert set(restarts) == {"node", "server"}
