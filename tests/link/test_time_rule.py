"""Which time is believed, with no I/O. Times are given as seconds from the believed or recorded one."""

import pytest

from bridge.link.clock import Answer, Clock, uptime
from bridge.link.time_rule import Leap, Readings, TimeRecord, at_start, lag, moved, patience

MINUTE, HOUR, DAY = 60, 3600, 86_400
FAR = 15 * DAY


@pytest.mark.parametrize(
    ("node", "servers", "leaps", "time", "seconds"),
    [
        pytest.param(0, [60], [], 60, 0, id="a small correction"),
        pytest.param(0, [61], [], 61, DAY, id="just too large a one"),
        pytest.param(FAR, [0], [], 0, 0, id="only the node is wrong"),
        pytest.param(0, [FAR], [], FAR, DAY, id="the only server steps ahead"),
        pytest.param(0, [-FAR], [], -FAR, DAY, id="the only server steps back"),
        pytest.param(0, [FAR, 0, 0], [], 0, 0, id="one server of three"),
        pytest.param(0, [FAR, 0], [], 0, 0, id="one of the two that lead"),
        pytest.param(FAR, [FAR, 0, 0], [], 0, 0, id="one server, and the node on its machine"),
        pytest.param(0, [FAR, FAR, FAR], [], FAR, 10 * MINUTE, id="all servers"),
        pytest.param(FAR, [FAR], [], FAR, 10 * MINUTE, id="embedded, or a paused machine, goes ahead"),
        pytest.param(-HOUR, [-HOUR], [], -HOUR, 10 * MINUTE, id="embedded goes back a little"),
        pytest.param(-2 * HOUR, [-2 * HOUR], [], -2 * HOUR, 2 * HOUR, id="embedded goes back by hours"),
        pytest.param(-FAR, [-FAR], [], -FAR, DAY, id="embedded goes far back"),
        pytest.param(-FAR, [-FAR], [Leap(-DAY, FAR)], -FAR, 0, id="a wrong step is undone"),
        pytest.param(-FAR, [-FAR], [Leap(-DAY, FAR, True)], -FAR, 0, id="a wrong boot is undone"),
        pytest.param(-FAR, [-FAR], [Leap(-DAY, DAY)], -FAR, DAY, id="more than a step is undone"),
        pytest.param(-FAR, [-FAR], [Leap(-8 * DAY, FAR)], -FAR, DAY, id="a step of long ago stands"),
    ],
)
def test_how_long_a_time_must_last(node, servers, leaps, time, seconds):
    readings = Readings(node, servers)
    assert (readings.of_servers(0), patience(0, readings, leaps)) == (time, seconds)


@pytest.mark.parametrize(
    ("node", "servers", "record", "begins_at"),
    [
        pytest.param(-FAR, [0], None, 0, id="a new store"),
        pytest.param(5, [5], TimeRecord(0), 5, id="a restart"),
        pytest.param(FAR, [FAR], TimeRecord(0), FAR, id="a long downtime"),
        pytest.param(5, [FAR, FAR], TimeRecord(0), FAR, id="a long downtime that the node's clock missed"),
        pytest.param(5, [FAR], TimeRecord(0), 5, id="the server is ahead"),
        pytest.param(5, [FAR, 5], TimeRecord(0), 5, id="one server is ahead"),
        pytest.param(FAR, [5], TimeRecord(0), 5, id="the node is ahead"),
        pytest.param(-FAR, [DAY], TimeRecord(0), DAY, id="the node is behind"),
        pytest.param(5, [500], TimeRecord(0), 500, id="the node is a little behind"),
        pytest.param(FAR + 5, [FAR + 5], TimeRecord(0, FAR), 5, id="a step that is still doubted"),
        pytest.param(5, [5], TimeRecord(0, FAR), 5, id="a doubted step that was undone"),
        pytest.param(DAY, [-FAR], TimeRecord(0), DAY, id="the server is behind"),
        pytest.param(-FAR, [-FAR], TimeRecord(0), 0, id="the machine is behind"),
    ],
)
def test_the_time_at_a_start(node, servers, record, begins_at):
    assert at_start(Readings(node, servers), record) == begins_at


def test_a_correction_adds_to_the_times_of_earlier_mail_only():
    leaps = moved(moved((), 0, FAR), FAR + DAY, 2 * FAR + DAY)
    assert [lag(leaps, stamp) for stamp in (-DAY, MINUTE, FAR, 2 * FAR + DAY)] == [2 * FAR, 2 * FAR, FAR, 0]
    assert lag(moved((), 0, FAR, downtime=True), -DAY) == 0
    assert moved(moved((), 0, FAR), FAR, 0) == ()
    assert lag(moved(moved((), 0, FAR), FAR + DAY, FAR + DAY - HOUR), 0) == FAR


class Machine:
    """A node and its server, with one wall clock."""

    def __init__(self, monkeypatch):
        self.wall, self.up = 1e9, 0.0
        monkeypatch.setattr("time.time", lambda: self.wall)
        monkeypatch.setattr("time.clock_gettime", lambda _: self.up)
        self.clock = Clock()
        self.clock.start(self.answers(), None)

    def answers(self):
        return {"MAIL": Answer("", self.wall, uptime(), uptime())}

    def go(self, seconds, step=0):
        self.wall, self.up = self.wall + seconds + step, self.up + seconds
        self.clock.set(self.answers())
        return self.clock.now() - self.wall, bool(self.clock.doubt)


def test_a_step_is_believed_only_once_it_has_lasted_without_a_break(monkeypatch):
    machine = Machine(monkeypatch)
    assert [machine.go(1, FAR), machine.go(599), machine.go(0, -FAR)] == [(-FAR, True)] * 2 + [(0, False)]
    stamp = machine.clock.now()
    assert [machine.go(1, FAR), machine.go(599), machine.go(1)] == [(-FAR, True)] * 2 + [(0, False)]
    assert (machine.clock.lag(stamp), machine.clock.lag(machine.clock.now())) == (FAR, 0)


def test_time_that_the_machine_spent_suspended_is_no_step(monkeypatch):
    machine = Machine(monkeypatch)
    stamp = machine.clock.now()
    assert (machine.go(FAR), machine.clock.lag(stamp)) == ((0, False), 0)


def test_an_answer_that_a_frozen_node_reads_late_moves_nothing(monkeypatch):
    machine = Machine(monkeypatch)
    told = machine.wall
    machine.go(DAY)
    machine.clock.set({"MAIL": Answer("", told, 0, DAY)})
    assert (machine.clock.now(), machine.clock.doubt) == (machine.wall, None)


def test_a_store_made_on_a_server_that_was_ahead_of_its_node_takes_the_correction_at_once(monkeypatch):
    machine, clock = Machine(monkeypatch), Clock()
    clock.start({"MAIL": Answer("", machine.wall + FAR, 0, 0)}, None)
    assert clock.now() == machine.wall + FAR
    clock.set(machine.answers())
    assert (clock.now(), clock.doubt, clock.far_behind) == (machine.wall, None, frozenset())
