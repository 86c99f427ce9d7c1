"""The audit's decisions, case by case."""

from dataclasses import replace

import pytest

from bridge.books.judgement import (
    Action,
    Leader,
    Missing,
    Stage,
    Tally,
    Verdict,
    must_search_log,
    next_step,
    verdict,
)

AGREED, ROUTINE, DOUBTED, REISSUED, SHORT_LEADER = Stage
CARRY_ON, BEGIN_RECHECK, JUDGE = Action
SAME, NEW, SHORT = Leader

# Ten messages were accepted. Four have an outcome, and six wait.
SOUND = Tally(
    read=10,
    waiting=6,
    unreadable=0,
    unreadable_waiting=0,
    settled=4,
    logged_through=10,
    last_seq=10,
    stored=6,
)
# Two more came after the stream was counted.
BUSY = replace(SOUND, read=12, waiting=8)
FROM_A_LATER_VERSION = replace(SOUND, waiting=5, unreadable=1, unreadable_waiting=1)
# Two are gone: after the index had read them, or before.
DELETED = replace(SOUND, stored=4)
UNACCOUNTED = replace(SOUND, waiting=4, stored=4)


@pytest.mark.parametrize(
    ("stage", "leader", "tally", "rechecking", "step"),
    [
        (AGREED, SAME, SOUND, False, (CARRY_ON, AGREED)),
        (AGREED, SAME, BUSY, False, (CARRY_ON, AGREED)),
        (AGREED, SAME, FROM_A_LATER_VERSION, False, (CARRY_ON, AGREED)),
        (AGREED, SAME, DELETED, False, (BEGIN_RECHECK, DOUBTED)),
        (AGREED, SAME, UNACCOUNTED, False, (BEGIN_RECHECK, DOUBTED)),
        (ROUTINE, SAME, SOUND, True, (CARRY_ON, ROUTINE)),
        (ROUTINE, SAME, DELETED, True, (BEGIN_RECHECK, DOUBTED)),
        (ROUTINE, SAME, SOUND, False, (JUDGE, ROUTINE)),
        (ROUTINE, SAME, DELETED, False, (JUDGE, ROUTINE)),
        (ROUTINE, SAME, UNACCOUNTED, False, (BEGIN_RECHECK, DOUBTED)),
        (DOUBTED, SAME, UNACCOUNTED, True, (CARRY_ON, DOUBTED)),
        (DOUBTED, SAME, UNACCOUNTED, False, (JUDGE, DOUBTED)),
        (REISSUED, SAME, SOUND, False, (JUDGE, REISSUED)),
        (AGREED, NEW, SOUND, False, (BEGIN_RECHECK, ROUTINE)),
        (AGREED, NEW, DELETED, False, (BEGIN_RECHECK, DOUBTED)),
        (REISSUED, NEW, SOUND, False, (BEGIN_RECHECK, REISSUED)),
        (AGREED, SHORT, SOUND, False, (CARRY_ON, SHORT_LEADER)),
        (DOUBTED, SHORT, DELETED, False, (CARRY_ON, SHORT_LEADER)),
        (SHORT_LEADER, NEW, SOUND, False, (BEGIN_RECHECK, REISSUED)),
        (SHORT_LEADER, SAME, SOUND, False, (BEGIN_RECHECK, REISSUED)),
    ],
)
def test_the_next_step(stage, leader, tally, rechecking, step):
    assert next_step(stage, leader, tally, rechecking=rechecking) == step


@pytest.mark.parametrize(
    ("stage", "tally", "searched"),
    [
        (ROUTINE, SOUND, False),
        (DOUBTED, DELETED, False),
        (DOUBTED, UNACCOUNTED, True),
        (REISSUED, SOUND, True),
        (ROUTINE, replace(SOUND, logged_through=11), True),
    ],
)
def test_the_log_is_searched_only_if_it_may_know_more(stage, tally, searched):
    assert must_search_log(stage, tally) == searched


HELD = Missing("mailbox", "in the index", 0, 1, held=True, certain=True)
LOGGED = Missing("mailbox", "only in the log", 0, 1, held=False, certain=False)
REPLACED = Missing("mailbox", "its sequence is another's", 0, 1, held=False, certain=True)


@pytest.mark.parametrize(
    ("tally", "gone", "replicated", "expected"),
    [
        pytest.param(SOUND, [], False, ([], 0, 0), id="nothing is missing"),
        pytest.param(DELETED, [HELD] * 2, False, ([HELD] * 2, 0, 0), id="the index names them"),
        pytest.param(UNACCOUNTED, [LOGGED] * 2, False, ([LOGGED] * 2, 0, 0), id="the log names them"),
        pytest.param(UNACCOUNTED, [LOGGED], False, ([LOGGED], 1, 1), id="the log names one"),
        pytest.param(UNACCOUNTED, [], False, ([], 2, 2), id="only their number is known"),
        pytest.param(SOUND, [LOGGED], False, ([], 0, 0), id="the log has lost an outcome"),
        pytest.param(UNACCOUNTED, [LOGGED] * 3, False, ([], 2, 2), id="both mail and an outcome are lost"),
        pytest.param(SOUND, [REPLACED], False, ([REPLACED], 0, -1), id="a sequence was issued twice"),
        pytest.param(UNACCOUNTED, [], True, ([], 2, 2), id="the leader lacks them too"),
        pytest.param(replace(UNACCOUNTED, stored=5), [], True, ([], 1, 2), id="the leader has one of them"),
        pytest.param(replace(UNACCOUNTED, stored=6), [], True, ([], 0, 2), id="a damaged replica was read"),
    ],
)
def test_the_verdict(tally, gone, replicated, expected):
    assert verdict(tally, gone, replicated=replicated) == Verdict(*expected)


def test_the_sequence_of_a_failed_write_is_settled_and_not_lost():
    found = verdict(UNACCOUNTED, [], replicated=False, write_failed=True)
    assert (found.unnamed, found.correction) == (1, 1)
    assert verdict(SOUND, [], replicated=False, write_failed=True).correction == 0
