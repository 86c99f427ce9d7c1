"""What one bookkeeper hands to the next: how far it has come, and the counts that the log is too short for."""

import re

import msgspec

from bridge.books.index.events import by_label, weights
from bridge.books.index.tables import outcome_id
from bridge.link.connection import Link
from bridge.link.duty import Duty
from bridge.log.events import Event, is_mail
from bridge.log.record import shard_of_message
from bridge.names import SHARDS
from bridge.records import Unknown

_MAIL_STREAM = re.compile(rf".*_MAIL_([0-{SHARDS - 1}])")


def _per_shard() -> list[int]:
    return [0] * SHARDS


class Checkpoint(msgspec.Struct):
    holder: str = ""
    # Through which sequence each stream has been turned into events, and where the log then ended.
    mail: list[int] = msgspec.field(default_factory=_per_shard)
    journal: int = 0
    log: int = 0
    # How many of each shard's sequences belong to messages with an outcome.
    settled: list[int] = msgspec.field(default_factory=_per_shard)
    # Events by label, since the store was made.
    totals: dict[str, int] = {}
    # All mail without an outcome was accepted after this time.
    unsettled_since: float = 0.0
    # For each portion of the log, the time of the newest event that has given way.
    trimmed: dict[str, float] = {}
    # And the log's sequence through which each portion has given way.
    trimmed_through: dict[str, int] = {}
    # By mailbox: the counts of messages that were delivered more than once.
    redelivered: dict[str, list[tuple[str, str, int]]] = {}
    # How many account records the registry held, and through which sequence it was read.
    accounts: int = 0
    registry: int = 0
    lost_records: int = 0
    last_loss: float | None = None
    # By shard: the term of a leader that was found to hold all waiting mail. Every node reads this.
    vouched: dict[int, str] = {}
    # By "<stream> <server>": the sequence of a message that the server lacked and another held.
    lacking: dict[str, int] = {}
    unknown: Unknown = {}


def count_batch(checkpoint: Checkpoint, log_seq: int, batch: list[Event]) -> tuple[list[str], list[Event]]:
    """Adds the log's next batch to the counts. Returns the ids of the mail that it accepts, and its outcomes."""
    accepted, outcomes = [], []
    for label, events in by_label(batch).items():
        checkpoint.totals[label] = checkpoint.totals.get(label, 0) + sum(weights(label, events))
        if label == "lost":
            checkpoint.last_loss = events[-1][1].time.timestamp()
        for _, event in events:
            if (message := event.data.message) is None:
                if stream := _MAIL_STREAM.fullmatch(event.data.stream or ""):
                    checkpoint.settled[int(stream[1])] += event.data.count or 0
            elif label == "delivery.accepted" and is_mail(event.subject, message):
                accepted.append(message)
            elif event.id == outcome_id(message) and is_mail(event.subject, message):
                checkpoint.settled[shard_of_message(message)] += 1
                outcomes.append(event)
    checkpoint.log = log_seq
    return accepted, outcomes


class Losses(msgspec.Struct, frozen=True):
    """What has vanished since the store was made, and when that was last found."""

    messages: int
    registry_records: int
    latest: float | None


def losses_in(checkpoint: Checkpoint) -> Losses:
    return Losses(checkpoint.totals.get("lost", 0), checkpoint.lost_records, checkpoint.last_loss)


def books_duty(link: Link) -> Duty[Checkpoint]:
    return Duty(link, "books", Checkpoint)


async def read_losses(link: Link) -> Losses:
    """Needs no running node, and writes nothing."""
    checkpoint = await books_duty(link).read()
    return losses_in(checkpoint or Checkpoint())
