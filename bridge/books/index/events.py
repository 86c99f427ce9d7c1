"""The index's copy of the delivery log."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import get_args

import anyio.lowlevel
import msgspec

from bridge.books import pace
from bridge.books.index.tables import Summary, among, ids_between
from bridge.books.judgement import Missing
from bridge.books.portions import PORTIONS, ROUTINE, portion_of_batch
from bridge.log.events import BATCH_EVENTS, KINDS, Event, Reason, is_mail
from bridge.log.record import Entry, sequence_of, shard_of_message

TRAFFIC_STEP_SECONDS = 10

# What an event is counted and filtered as: its reason if it is a failure, otherwise its kind.
LABELS: tuple[str, ...] = (*(kind for kind in KINDS if kind != "delivery.failed"), *get_args(Reason))
_LABEL_NUMBERS = {label: number for number, label in enumerate(LABELS)}
_EVENT = msgspec.json.Decoder(Event)

# Acceptances without an outcome or a waiting message, and whether a later acceptance has the same sequence, which
# is the first 12 digits of an id. A unary plus stops SQLite from choosing the index of that column.
_UNSETTLED = """
SELECT mailbox, substr(id, 1, 32), time, coalesce(json_extract(json, '$.data.bytes'), 0), EXISTS (
    SELECT 1 FROM events later
    WHERE later.id > substr(e.id, 1, 12) AND later.id < substr(e.id, 1, 12) || 'g'
    AND +later.label = :accepted AND +later.position > e.position
)
FROM events e WHERE id > :start AND id < :end AND +label = :accepted
AND NOT EXISTS (SELECT 1 FROM events WHERE id = substr(e.id, 1, 32) || '.outcome')
AND NOT EXISTS (SELECT 1 FROM messages WHERE id = substr(e.id, 1, 32))"""


def by_label(batch: list[Event]) -> dict[str, list[tuple[int, Event]]]:
    """The events and their places in the batch. Nearly every batch has one label only."""
    if len({(event.type, event.data.reason) for event in batch}) == 1:
        return {label_of(batch[0]): list(enumerate(batch))}
    groups = defaultdict(list)
    for place, event in enumerate(batch):
        groups[label_of(event)].append((place, event))
    return groups


def label_of(event: Event) -> str:
    kind = event.kind
    return event.data.reason or kind if kind == "delivery.failed" else kind


def weights(label: str, events: list[tuple[int, Event]]) -> list[int]:
    """How many occurrences each event stands for. An operator's action is one, however many messages it touched."""
    return [1] * len(events) if label == "operator.action" else [event.data.count or 1 for _, event in events]


def mark_of(batch: list[Event]) -> str:
    """Tells a batch from another that a restored log has under the same sequence."""
    return f"{batch[-1].id} {batch[-1].time.timestamp()} {len(batch)}" if batch else ""


class IndexedEvents:
    def __init__(self, db: sqlite3.Connection, summary: Summary) -> None:
        self.db = db
        self.read = summary.read
        self.log_bytes = Counter(summary.log_bytes)
        # Events by step of time and label.
        self.traffic = {step: Counter(counts) for step, counts in summary.traffic.items()}
        # For each portion of the log, the time of the newest event that has given way.
        self.trimmed: dict[str, float] = {}

    def logged(self, event_ids: Iterable[str]) -> set[str]:
        rows = among(self.db, "SELECT e.id FROM json_each(?) j JOIN events e ON e.id = j.value", event_ids)
        return {event_id for (event_id,) in rows}

    def with_outcome(self, message_ids: Iterable[str]) -> set[str]:
        query = "SELECT j.value FROM json_each(?) j JOIN events e ON e.id = j.value || '.outcome'"
        return {message_id for (message_id,) in among(self.db, query, message_ids)}

    def lost(self, message_ids: Iterable[str]) -> set[str]:
        query = f"""SELECT j.value FROM json_each(?) j CROSS JOIN events e
            WHERE e.id = j.value || '.outcome' AND +e.label = {_LABEL_NUMBERS["lost"]}"""
        return {message_id for (message_id,) in among(self.db, query, message_ids)}

    def highest_logged(self, shard: int) -> int:
        """The highest of a shard's sequences that has an event."""
        query = """SELECT max(id) FROM events
            WHERE id > ? AND id < ? AND length(id) > 32 AND substr(id, 1, 32) NOT GLOB '*[^0-9a-f]*'"""
        (highest,) = self.db.execute(query, ids_between(shard, 0, None)).fetchone()
        return sequence_of(highest) if highest else 0

    def maybe_logged(self, entries: list[Entry]) -> list[str]:
        """The ids of those of one shard's messages that can have events. New mail has none, which saves look-ups."""
        highest = self.highest_logged(shard_of_message(entries[0].id)) if entries else 0
        return [entry.id for entry in entries if entry.seq <= highest]

    def unsettled(self, shard: int, last_seq: int) -> list[Missing]:
        """What the log has as accepted, with no outcome, and the index does not have as waiting.

        It is certainly gone if the stream now ends before its sequence, or has given that to a later message.
        """
        start, end = ids_between(shard, 0, None)
        values = {"start": start, "end": end, "accepted": _LABEL_NUMBERS["delivery.accepted"]}
        return [
            Missing(mailbox, key, accepted, size, False, bool(reissued) or sequence_of(key) > last_seq)
            for mailbox, key, accepted, size, reissued in self.db.execute(_UNSETTLED, values)
            if is_mail(mailbox, key)
        ]

    def logged_deliveries(self, message_ids: Iterable[str]) -> dict[str, int]:
        """The latest attempt that the log has of each of these messages, if it has any."""
        if not (wanted := list(message_ids)):
            return {}
        query = """SELECT j.value, max(coalesce(json_extract(e.json, '$.data.attempt'), 0))
            FROM json_each(?) j CROSS JOIN events e
            WHERE e.id > j.value || '.delivered.' AND e.id < j.value || '.delivered/' GROUP BY j.value"""
        return dict(among(self.db, query, wanted))

    def add_events(self, batch: list[Event], log_seq: int, size: int = 0) -> None:
        first, encode, newest = log_seq * BATCH_EVENTS, msgspec.json.encode, 0.0
        for label, events in by_label(batch).items():
            number = _LABEL_NUMBERS.get(label)
            rows = [
                (first + at, e.id, number, e.subject, encode(e).decode(), e.time.timestamp())
                for at, e in events
            ]
            self.db.executemany("INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?, ?)", rows)
            times = [row[-1] for row in rows]
            self._count_traffic(label, times, weights(label, events))
            newest = max(newest, *times)
        portion = portion_of_batch(batch)
        self.db.execute("INSERT INTO batches VALUES (?, ?, ?, ?)", (log_seq, portion, size, newest))
        self.log_bytes[portion] += size
        self.read.log, self.read.log_mark = log_seq, mark_of(batch)

    def _count_traffic(self, label: str, times: list[float], counts: list[int]) -> None:
        steps: dict[float, int] = defaultdict(int)
        for moment, count in zip(times, counts, strict=True):
            steps[moment // TRAFFIC_STEP_SECONDS] += count
        for step, count in steps.items():
            self.traffic.setdefault(int(step), Counter())[label] += count

    def batch_after(self, log_seq: int) -> tuple[int, list[Event]] | None:
        """The next batch's sequence and events."""
        (seq,) = self.db.execute("SELECT min(seq) FROM batches WHERE seq > ?", (log_seq,)).fetchone()
        if seq is None:
            return None
        query = "SELECT json FROM events WHERE position >= ?1 AND position < ?1 + ?2 ORDER BY position"
        return seq, [
            _EVENT.decode(text) for (text,) in self.db.execute(query, (seq * BATCH_EVENTS, BATCH_EVENTS))
        ]

    def oldest_batches(self, portion: str, size: int) -> list[int]:
        """As many of a portion's oldest batches as make up `size` bytes."""
        batches = []
        for seq, used in self.db.execute(
            "SELECT seq, bytes FROM batches WHERE portion = ? ORDER BY seq", (portion,)
        ):
            batches.append(seq)
            if (size := size - used) <= 0:
                break
        return batches

    async def forget_dropped(self, first_seq: int, trimmed_through: dict[str, int]) -> None:
        """Forgets what JetStream has aged out, and what another bookkeeper has trimmed."""
        query = "SELECT seq FROM batches WHERE portion = ? AND seq <= ? ORDER BY seq LIMIT ?"
        for portion in (ROUTINE, *PORTIONS):
            through = max(first_seq - 1, trimmed_through.get(portion, 0))
            while gone := [seq for (seq,) in self.db.execute(query, (portion, through, pace.PAGE))]:
                await self.forget(gone)

    async def forget(self, batches: list[int]) -> None:
        rows = 0
        for seq in batches:
            if (rows := rows + 1 + self._drop_batch(seq)) >= pace.PAGE:
                rows = 0
                await anyio.lowlevel.checkpoint()

    def _drop_batch(self, log_seq: int) -> int:
        """Returns how many events it held."""
        query = "DELETE FROM batches WHERE seq = ? RETURNING portion, bytes, time"
        for portion, size, newest in self.db.execute(query, (log_seq,)).fetchall():
            self.log_bytes[portion] -= size
            self.trimmed[portion] = max(self.trimmed.get(portion, 0.0), newest)
        query = "DELETE FROM events WHERE position >= ?1 AND position < ?1 + ?2"
        return self.db.execute(query, (log_seq * BATCH_EVENTS, BATCH_EVENTS)).rowcount

    def reach(self) -> tuple[float | None, float | None]:
        """Since when the log holds every routine event, and every failure of accepted mail."""
        query = "SELECT position, time FROM events ORDER BY position LIMIT ?"
        if not (first := self.db.execute(query, (BATCH_EVENTS,)).fetchall()):
            return None, None
        # The shards are read side by side, so a log that has dropped nothing need not begin with its oldest event.
        begun = min(time for _, time in first) if first[0][0] == BATCH_EVENTS else first[0][1]

        def since(*portions: str) -> float:
            return max(float(begun), *(self.trimmed.get(portion, 0.0) for portion in portions))

        return since(ROUTINE), since("undelivered", "lost")
