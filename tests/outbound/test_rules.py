"""The rules of order and of timing, with no I/O."""

import pytest

from bridge.log.last_attempts import PushAttempt
from mediator.outbound.posting_order import REFUSALS_BEFORE_PASSING, PostingOrder
from mediator.outbound.push_timing import Collectors, is_covered, pause_ends


def post_round(order, mailbox, takes):
    """Posts until a pause is due. Returns what was taken."""
    taken = []
    while seq := next((seq for seq in mailbox if seq > order.position), None):
        if takes(seq):
            order.taken(seq)
            mailbox.remove(seq)
            taken.append(seq)
        elif not order.refused(seq):
            break
    order.passing = False
    return taken


@pytest.mark.parametrize("rounds", range(1, 12))
def test_an_endpoint_that_refuses_everything_for_a_while_then_gets_everything_in_order(rounds):
    order, mailbox = PostingOrder(), [1, 2, 3, 4]
    for _ in range(rounds):
        post_round(order, mailbox, lambda _: False)
    assert post_round(order, mailbox, lambda _: True) == [1, 2, 3, 4]


def test_any_number_of_refused_envelopes_step_aside_together():
    order, mailbox = PostingOrder(), list(range(1, 1003))
    rounds = [post_round(order, mailbox, lambda seq: seq > 1000) for _ in range(REFUSALS_BEFORE_PASSING)]
    assert rounds == [[]] * (REFUSALS_BEFORE_PASSING - 1) + [[1001, 1002]]
    assert order.aside_through == 1000


def test_mail_that_was_refused_in_an_outage_is_not_left_behind_a_bad_envelope():
    order, mailbox = PostingOrder(), [1, 2, 3]
    for _ in range(REFUSALS_BEFORE_PASSING):
        post_round(order, mailbox, lambda _: False)
    assert [seq for _ in range(4) for seq in post_round(order, mailbox, lambda seq: seq > 1)] == [2, 3]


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
