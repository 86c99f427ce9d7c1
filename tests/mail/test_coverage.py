"""A wake-up that is on its way is waited for, and one that is lost is given up on."""

from types import SimpleNamespace

import pytest

from bridge.link.streams import State
from bridge.mail.coverage import Coverage


@pytest.fixture
def shard(monkeypatch):
    """Covered up to sequence 10. `read` gives whether it matches a shard with that end, and whether it has skipped."""
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("bridge.mail.coverage.time", clock)
    coverage = Coverage(SimpleNamespace(session=1))

    def read(end, *, after=0.0, term=""):
        clock.now += after
        coverage.has_skipped = False
        return coverage.matches(State(last_seq=end, term=term)), coverage.has_skipped

    assert read(10) == (True, True)
    return SimpleNamespace(coverage=coverage, read=read, hear=lambda *seqs: list(map(coverage.add, seqs)))


def test_wake_ups_that_come_late_and_out_of_order_leave_no_gap(shard):
    shard.hear(13, 12)
    assert shard.read(13, after=1) == (False, False)
    shard.hear(11)
    assert shard.read(13, after=1) == (True, False)


def test_a_reading_that_a_wake_up_has_overtaken_shows_no_mailbox_to_be_empty(shard):
    shard.hear(12)
    assert shard.read(10) == (False, False)


def test_a_busy_shard_that_is_always_ahead_is_never_skipped(shard):
    for end in range(11, 30):
        assert shard.read(end, after=1) == (False, False)
        shard.hear(end)


def test_a_lost_wake_up_is_skipped_once_although_later_ones_overtake_the_reading(shard):
    shard.hear(12)
    assert shard.read(12, after=1) == (False, False)
    assert shard.read(12, after=0.1) == (False, False)
    shard.hear(13)
    assert shard.read(12, after=1) == (False, True)
    assert shard.read(13, after=1) == (True, False)


def test_a_shard_that_went_back_is_followed_from_its_new_end(shard):
    assert shard.read(7, after=1) == (True, True)
    assert shard.read(8, after=1) == (False, False)
    assert shard.read(8, after=1) == (True, True)


@pytest.mark.parametrize("change", [{"after": 60}, {"term": "another"}])
def test_a_pause_or_an_election_is_a_doubt_but_wakes_no_socket(shard, change):
    doubts = shard.coverage.doubts
    assert shard.read(10, after=0.5) == (True, False)
    assert shard.coverage.doubts == doubts
    assert shard.read(10, **change) == (True, False)
    assert shard.coverage.doubts > doubts
