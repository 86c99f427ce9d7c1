"""Asking the index which mail ought to be in a stream."""

from dataclasses import dataclass

from bridge.books.index.database import Index
from bridge.books.index.events import LABELS
from bridge.books.index.tables import ids_between
from bridge.log.events import is_mail
from bridge.log.record import sequence_of

# The unary plus keeps SQLite to the index of ids. An id begins with 12 digits of shard and sequence.
_UNSETTLED = """
SELECT mailbox, substr(id, 1, 32), time, coalesce(json_extract(json, '$.data.bytes'), 0), EXISTS (
    SELECT 1 FROM events later
    WHERE later.id > substr(e.id, 1, 12) AND later.id < substr(e.id, 1, 12) || 'g'
    AND +later.label = :accepted AND +later.position > e.position
)
FROM events e WHERE id > :start AND id < :end AND +label = :accepted
AND NOT EXISTS (SELECT 1 FROM events WHERE id = substr(e.id, 1, 32) || '.outcome')
AND NOT EXISTS (SELECT 1 FROM messages WHERE id = substr(e.id, 1, 32))"""


@dataclass(frozen=True, slots=True)
class Missing:
    """A message that has no outcome, and may be gone from its stream."""

    mailbox: str
    id: str
    accepted: float
    size: int
    # Whether the index has it as waiting mail. If not, only the log knows of it.
    held: bool
    # Whether more than the log's silence says that it has no outcome.
    certain: bool


def held_between(index: Index, shard: int, after: int, through: int | None) -> dict[str, Missing]:
    query = "SELECT mailbox, id, accepted, size FROM messages WHERE id > ? AND id < ?"
    rows = index.db.execute(query, ids_between(shard, after, through))
    return {key: Missing(mailbox, key, accepted, size, True, True) for mailbox, key, accepted, size in rows}


def unsettled_in_log(index: Index, shard: int, last_seq: int) -> list[Missing]:
    """What the log has as accepted, with no outcome, and the index does not hold.

    It is certainly gone if the stream now ends before its sequence, or has given that to a later message.
    """
    start, end = ids_between(shard, 0, None)
    rows = index.db.execute(
        _UNSETTLED, {"start": start, "end": end, "accepted": LABELS.index("delivery.accepted")}
    )
    return [
        Missing(mailbox, key, accepted, size, False, bool(reissued) or sequence_of(key) > last_seq)
        for mailbox, key, accepted, size, reissued in rows
        if is_mail(mailbox, key)
    ]
