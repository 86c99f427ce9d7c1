"""The rules of order and of timing, with no I/O."""

import pytest

from bridge.log.last_attempts import PushAttempt
from mediator.outbound.posting import REFUSALS_BEFORE_PASSING, Failed, Posting, Taken, WaitsForTurn, after
from mediator.outbound.push_timing import Collectors, is_covered, pause_ends


class Agent:
    """Runs the rules as the courier does, on a clock that jumps to each next try."""

    def __init__(self, *mailbox):
        self.mailbox, self.state, self.now = list(mailbox), Posting(), 0.0

    def told(self, event):
        self.state = after(self.state, event, self.now)
        return self.state

    def post_round(self, takes):
        """Posts until a pause is due. Returns what was taken."""
        taken, self.now = [], max(self.now, self.state.next_try)
        while True:
            seq = next((seq for seq in self.mailbox if seq > self.state.order.position), None)
            if seq and takes(seq):
                self.mailbox.remove(seq)
                taken.append(seq)
            event = (
                "no_more_mail"
                if seq is None
                else Taken(seq)
                if seq in taken[-1:]
                else Failed(seq, "refused", 400)
            )
            if self.told(event).phase != "ready":
                return taken


@pytest.mark.parametrize("rounds", range(1, 12))
def test_an_endpoint_that_refuses_everything_for_a_while_then_gets_everything_in_order(rounds):
    agent = Agent(1, 2, 3, 4)
    for _ in range(rounds):
        agent.post_round(lambda _: False)
    assert (agent.post_round(lambda _: True), agent.state.phase) == ([1, 2, 3, 4], "done")


def test_any_number_of_refused_envelopes_step_aside_together_and_come_again_later():
    agent = Agent(*range(1, 1003))
    rounds = [agent.post_round(lambda seq: seq > 1000) for _ in range(REFUSALS_BEFORE_PASSING)]
    assert rounds == [[]] * (REFUSALS_BEFORE_PASSING - 1) + [[1001, 1002]]
    state = agent.state
    assert (state.phase, state.order.aside_through, state.next_try - agent.now) == ("only_aside", 1000, 30)
    assert state.not_before <= agent.now, "new mail does not wait"
    assert agent.post_round(lambda _: True) == list(range(1, 1001))


def test_mail_that_was_refused_in_an_outage_is_not_left_behind_a_bad_envelope():
    agent = Agent(1, 2, 3)
    for _ in range(REFUSALS_BEFORE_PASSING):
        agent.post_round(lambda _: False)
    assert [seq for _ in range(4) for seq in agent.post_round(lambda seq: seq > 1)] == [2, 3]


DOWN, STOPPED, ASKS = Failed(1, "down", 503), Failed(1, "stopped", stopped=True), Failed(1, "busy", 429, 3600)


@pytest.mark.parametrize(
    ("events", "phase", "pause"),
    [
        ([DOWN], "backing_off", 0.5),
        ([DOWN] * 3, "backing_off", 2),
        ([DOWN] * 30, "backing_off", 600),
        ([DOWN] * 30 + ["heard"], "ready", 0.5),
        ([DOWN] * 30 + ["heard", DOWN], "backing_off", 0.5),
        ([DOWN] * 30 + ["hastened"], "backing_off", 5),
        ([DOWN] * 30 + [Taken(1), DOWN], "backing_off", 0.5),
        ([ASKS], "backing_off", 3600.25),
        ([ASKS, "hastened"], "backing_off", 3600.25),
        ([ASKS, "heard"], "ready", 0.5),
        ([WaitsForTurn(60), "hastened", "heard"], "waiting_for_turn", 60),
        ([STOPPED, "listens"], "starting", 5),
        ([STOPPED, "listens", "heard"], "ready", 0.5),
    ],
)
def test_when_the_next_post_is_due(events, phase, pause):
    agent = Agent(1)
    for event in events:
        agent.told(event)
    assert (agent.state.phase, agent.state.next_try) == (phase, pytest.approx(pause))


def test_only_an_endpoint_that_had_stopped_and_gave_no_sign_is_first_knocked_at():
    stopped = after(Posting(), STOPPED, 0)
    later = [after(stopped, event, 1).was_stopped for event in ("heard", "hastened", "listens", DOWN)]
    assert (stopped.was_stopped, later) == (True, [False] * 4)


@pytest.mark.parametrize(
    ("polls", "live", "away_at"),
    [
        ([], False, 0.6),
        ([100], False, 100.6),
        ([95, 100, 100.1], False, 105.7),
        ([], True, 106),
        ([95, 100], True, 106),
        ([105.9], True, 106.5),
    ],
)
def test_when_a_wallet_counts_as_away_from_mail_accepted_at_101(polls, live, away_at):
    collectors = Collectors()
    for time in polls:
        collectors.heard("mailbox", time)
    assert collectors.away_at("mailbox", 101, live=live) == pytest.approx(away_at)


def test_the_pause_doubles_up_to_an_hour_until_the_wallet_collects():
    pushes = [PushAttempt(0, "sent", in_a_row=count) for count in (1, 2, 3, 8, 5000)]
    assert [pause_ends(push, 30, collected=False) for push in pushes] == [30, 60, 120, 3600, 3600]
    assert {pause_ends(push, 30, collected=True) for push in pushes} == {30}


def test_a_burst_shares_a_push_unless_the_wallet_collected_in_between():
    push = PushAttempt(100, "sent", pushed_at=100)
    assert [is_covered(time, push, collected=False) for time in (99, 105, 105.1)] == [True, True, False]
    assert [is_covered(time, push, collected=True) for time in (99, 101)] == [True, False]
