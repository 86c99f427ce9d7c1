"""Which time is believed when clocks disagree. Times are seconds since the epoch, and nothing here reads a clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

# Clocks this close tell the same time.
AGREE_SECONDS = 60.0
# JetStream's `max_age` is an hour longer than the retention. So mail that a server stamps earlier than this would be
# removed before its expiry, once that server's clock is right.
FAR_SECONDS = 3600.0
# How long the servers must keep a new time before it is believed: if a second clock agrees, and if none does.
BORNE_OUT_SECONDS = 600.0
ALONE_SECONDS = 86_400.0
# How often running nodes write the believed time into the store.
RECORD_SECONDS = 600.0
# For this long, a move forward may still turn out to have been a mistake.
_REVOCABLE_SECONDS = 7 * 86_400.0
_REMEMBERED_LEAPS = 16


class Leap(msgspec.Struct, frozen=True):
    """The believed time moved forward at a stroke."""

    to: float
    seconds: float
    # No node ran meanwhile, so the time is taken to have really passed.
    downtime: bool = False


class TimeRecord(msgspec.Struct, frozen=True):
    """What a running node believed, for the nodes that start later."""

    time: float
    # How far the servers were ahead of that time, while it doubted them.
    doubted_lead: float = 0.0
    leaps: tuple[Leap, ...] = ()


@dataclass(frozen=True, slots=True)
class Readings:
    """What the node's wall clock and each server's said at one moment."""

    node: float
    servers: Sequence[float]

    def backers(self, time: float) -> int:
        return sum(agree(time, other) for other in (self.node, *self.servers))

    def of_servers(self, believed: float = math.inf) -> float:
        """The server time that most clocks agree with. A tie goes to the believed time, and else to the first."""
        return max(self.servers, key=lambda time: (self.backers(time), agree(time, believed)))


def agree(one: float, other: float) -> bool:
    return abs(one - other) <= AGREE_SECONDS


def at_start(readings: Readings, record: TimeRecord | None) -> float:
    """The time that a process begins with. `patience` then applies as if it had been running."""
    time, node = readings.of_servers(), readings.node
    if record is None:
        return time
    earliest = record.time - AGREE_SECONDS
    if time < earliest:
        return max(record.time, node) if time < record.time - FAR_SECONDS else record.time
    if record.doubted_lead > 0 and time - record.doubted_lead >= earliest:
        return time - record.doubted_lead
    # After a long downtime every clock is far past the record. If only one server's is, prefer the node's clock.
    unexplained = time > record.time + 2 * RECORD_SECONDS and readings.backers(time) == 1
    return node if unexplained and earliest <= node < time else time


def patience(believed: float, readings: Readings, leaps: Sequence[Leap]) -> float:
    """For how many seconds the servers must keep to their time before it replaces the believed one."""
    time = readings.of_servers(believed)
    if agree(time, believed):
        return 0
    if readings.backers(time) == 1:
        return ALONE_SECONDS
    back = believed - time
    revocable = sum(leap.seconds for leap in leaps if leap.to > believed - _REVOCABLE_SECONDS)
    if 0 < back <= revocable + AGREE_SECONDS:
        return 0
    return min(back, ALONE_SECONDS) if back > FAR_SECONDS else BORNE_OUT_SECONDS


def moved(leaps: Sequence[Leap], old: float, new: float, *, downtime: bool = False) -> tuple[Leap, ...]:
    """The leaps once the believed time has gone from `old` to `new`. Going back undoes what it passes."""
    if new > old:
        return (*leaps, Leap(new, new - old, downtime))[-_REMEMBERED_LEAPS:]
    cut = (Leap(min(one.to, new), one.seconds - max(0, one.to - new), one.downtime) for one in leaps)
    return tuple(leap for leap in cut if leap.seconds > 0)


def lag(leaps: Sequence[Leap], stamp: float) -> float:
    """How far the believed time was behind when it gave this stamp, by the corrections since."""
    seconds = 0.0
    for leap in leaps:
        # Nodes make a leap at slightly different moments. So a stamp counts as from before the leap if it is before
        # the leap's midpoint.
        if not leap.downtime and stamp + seconds < leap.to - leap.seconds / 2:
            seconds += leap.seconds
    return seconds
