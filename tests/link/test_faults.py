import pytest

from bridge import timing
from bridge.errors import Rejected, Unavailable
from bridge.link.faults import Faults


def kinds_after(faults, block, error):
    with block("some work"):
        raise error
    return [trouble.kind for trouble in faults.troubles.current]


@pytest.mark.parametrize(("block", "kind"), [("worked_around", "slow_path"), ("reported", "job_failing")])
@pytest.mark.parametrize("connected", [True, False])
def test_an_outage_is_a_trouble_only_if_it_lasts_while_nats_is_there(block, kind, connected, monkeypatch):
    faults = Faults(lambda: connected)
    assert kinds_after(faults, getattr(faults, block), Unavailable("no answer")) == []
    monkeypatch.setattr(timing, "JETSTREAM_SILENCE_SECONDS", 1e-9)
    assert kinds_after(faults, getattr(faults, block), Unavailable("no answer")) == [kind] * connected


def test_a_refusal_that_is_worked_around_is_a_trouble_at_once():
    faults = Faults(lambda: True)
    assert kinds_after(faults, faults.worked_around, Rejected(10026, "too many")) == ["slow_path"]
