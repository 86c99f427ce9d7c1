"""The audit's decisions about one shard, as pure functions of what the log, the index and the stream hold."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple


class Stage(IntEnum):
    """Where the audit of a shard stands. A new doubt can only raise it, and a verdict returns it to AGREED."""

    # Only the counts are compared.
    AGREED = auto()
    # The shard is rechecked slowly, since damage need not show in any count.
    ROUTINE = auto()
    # Something disagrees, so the shard is rechecked at full speed.
    DOUBTED = auto()
    # The same, and the log is searched too: new mail under a lost message's sequence evens the counts.
    REISSUED = auto()
    # The replica that leads the stream lacks what another holds. Nothing is judged until it has given way.
    SHORT_LEADER = auto()


class Leader(Enum):
    """The replica that leads the shard's stream. Without a cluster it is always the same."""

    SAME = auto()
    NEW = auto()
    SHORT = auto()


class Action(Enum):
    CARRY_ON = auto()
    BEGIN_RECHECK = auto()
    JUDGE = auto()


@dataclass(frozen=True, slots=True)
class Tally:
    """A shard's figures, once the journal and the stream have been read to their ends."""

    # The index: through which sequence it has read, and how many messages it has without an outcome.
    read: int
    waiting: int
    # Stored messages whose header this version cannot read, and how many of them have no outcome.
    unreadable: int
    unreadable_waiting: int
    # The log: how many of the sequences that were read have an outcome, and the highest that it tells of.
    settled: int
    logged_through: int
    # The stream: its last sequence, and how many messages it holds.
    last_seq: int
    stored: int

    @property
    def unaccounted(self) -> int:
        """Sequences that belong to neither waiting mail nor an outcome."""
        return self.read - self.waiting - self.unreadable_waiting - self.settled

    @property
    def expected(self) -> int:
        """The least that the stream must hold. Mail that was read beyond `last_seq` came after it was counted."""
        return self.waiting + self.unreadable - (self.read - self.last_seq)

    @property
    def disagrees(self) -> bool:
        return self.unaccounted > 0 or self.expected > self.stored


@dataclass(frozen=True, slots=True)
class Missing:
    """A message that has no outcome, and may be gone from its stream."""

    mailbox: str
    id: str
    accepted: float
    size: int
    # Whether the index has it as waiting mail. If not, only the log knows of it.
    held: bool
    # False if it may have had an outcome which a damaged log has lost.
    certain: bool


class Verdict(NamedTuple):
    # The mail to report: these messages, and so many more of which nothing else is known.
    named: list[Missing]
    unnamed: int
    # Unaccounted sequences that `named` does not explain. Below zero if some were issued, and counted, twice.
    unexplained: int
    # Sequences that a failed write has used up, although its forward was refused.
    refused: int = 0

    @property
    def correction(self) -> int:
        """What to add to the count of settled sequences, beside the outcomes that are reported."""
        return min(0, self.unexplained) + self.refused


def next_step(stage: Stage, leader: Leader, tally: Tally, *, rechecking: bool) -> tuple[Action, Stage]:
    """What an audit does with a shard, and the shard's stage from then on."""
    if leader is Leader.SHORT:
        return Action.CARRY_ON, Stage.SHORT_LEADER
    if stage is Stage.SHORT_LEADER:
        # Doubts were ignored meanwhile, so the worst is assumed.
        return Action.BEGIN_RECHECK, Stage.REISSUED
    if leader is Leader.NEW:
        return Action.BEGIN_RECHECK, max(stage, Stage.DOUBTED if tally.disagrees else Stage.ROUTINE)
    if stage >= Stage.DOUBTED:
        return Action.CARRY_ON if rechecking else Action.JUDGE, stage
    # A slow recheck may have passed a place before mail vanished there, so it cannot explain unaccounted sequences.
    if stage is Stage.ROUTINE and not rechecking and tally.unaccounted <= 0:
        return Action.JUDGE, stage
    return (Action.BEGIN_RECHECK, Stage.DOUBTED) if tally.disagrees else (Action.CARRY_ON, stage)


def must_search_log(stage: Stage, tally: Tally) -> bool:
    """Whether the log may tell of missing mail that the index does not. The search reads all of a shard's events."""
    return stage is Stage.REISSUED or tally.unaccounted > 0 or tally.logged_through > tally.last_seq


def verdict(tally: Tally, gone: list[Missing], *, replicated: bool, write_failed: bool = False) -> Verdict:
    """`gone` are the messages without an outcome that the stream's leader was asked for, and lacks."""
    # If more messages lack an outcome than sequences are unaccounted for, it is the log that has lost outcomes.
    log_is_whole = sum(not message.certain for message in gone) <= tally.unaccounted
    named = [message for message in gone if message.certain or log_is_whole]
    held = sum(message.held for message in named)
    unnamed = unexplained = tally.unaccounted - (len(named) - held)
    if replicated:
        # The index may have been read from a damaged replica. What the leader holds beyond it is not lost.
        unnamed -= max(0, tally.stored - (tally.expected - held))
    refused = int(write_failed and unnamed > 0)
    return Verdict(named, max(0, unnamed) - refused, unexplained - refused, refused)
