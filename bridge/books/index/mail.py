"""The index's list of the mail that waits."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from bridge.books import mailbox_rows
from bridge.books.index.tables import Summary, among, ids_between, outcome_id
from bridge.link.streams import Stored
from bridge.log.events import Event
from bridge.log.record import Entry, shard_of_message

AGE_STEP_SECONDS = 60


@dataclass(slots=True)
class Held:
    mailbox: str
    id: str
    size: int
    accepted: float
    expires: float
    deliveries: int


class IndexedMail:
    def __init__(self, db: sqlite3.Connection, summary: Summary) -> None:
        self.db = db
        self.read = summary.read
        self.bytes = summary.bytes
        self.shard_depths = summary.shard_depths
        # Waiting messages by the minute of their acceptance.
        self.ages = Counter(summary.ages)
        self.redeliveries = 0
        # Mailboxes whose counts of deliveries the checkpoint has, and those for which it must take them anew.
        self.repeated: set[str] = set()
        self.recounted: set[str] = set()
        self._unsummed: set[str] = set()

    @property
    def depth(self) -> int:
        return sum(self.shard_depths)

    def holds(self, message_ids: Iterable[str]) -> set[str]:
        rows = among(
            self.db, "SELECT m.id FROM json_each(?) j JOIN messages m ON m.id = j.value", message_ids
        )
        return {message_id for (message_id,) in rows}

    def add_messages(self, entries: list[Entry], retention: float, deliveries: dict[str, int]) -> None:
        rows = [
            (
                e.mailbox,
                e.id,
                e.size,
                e.accepted,
                min(e.expires, e.accepted + retention),
                deliveries.get(e.id, 0),
            )
            for e in entries
        ]
        self.db.executemany("INSERT OR FAIL INTO messages VALUES (?, ?, ?, ?, ?, ?)", rows)
        self._count(((e.mailbox, e.id, e.size, e.accepted) for e in entries), 1)

    def remove_messages(self, mailbox: str, message_ids: list[str]) -> set[str]:
        """Returns the ids that were there."""
        query = """DELETE FROM messages
            WHERE mailbox = ? AND id IN (SELECT value FROM json_each(?)) RETURNING id, size, accepted"""
        rows = self.db.execute(query, (mailbox, msgspec.json.encode(message_ids).decode())).fetchall()
        self._count(((mailbox, key, size, accepted) for key, size, accepted in rows), -1)
        if mailbox in self.repeated:
            self.recounted.add(mailbox)
        return {message_id for message_id, _, _ in rows}

    def _count(self, messages: Iterable[tuple[str, str, int, float]], sign: int) -> None:
        for mailbox, message_id, size, accepted in messages:
            self._unsummed.add(mailbox)
            self.shard_depths[shard_of_message(message_id)] += sign
            self.bytes += sign * size
            minute = int(accepted) // AGE_STEP_SECONDS
            if count := self.ages[minute] + sign:
                self.ages[minute] = count
            else:
                self.ages.pop(minute, None)

    def apply(self, batch: list[Event]) -> None:
        """Does to the waiting mail what the bookkeeper that wrote these events did to its own."""
        if not self.depth:
            return
        settled = defaultdict(list)
        for event in batch:
            if not (event.subject and (message := event.data.message)):
                continue
            if event.id == outcome_id(message):
                settled[event.subject].append(message)
            elif event.data.attempt and event.kind == "delivery.delivered":
                self.raise_deliveries(event.subject, message, message, event.data.attempt)
        for mailbox, message_ids in settled.items():
            self.remove_messages(mailbox, message_ids)

    def count_deliveries(self, mailbox: str, message_ids: list[str]) -> dict[str, int]:
        """Counts one more delivery of each waiting message, and returns the new counts."""
        self._unsummed.add(mailbox)
        query = """UPDATE OR FAIL messages SET deliveries = deliveries + 1
            WHERE mailbox = ? AND id IN (SELECT value FROM json_each(?)) RETURNING id, deliveries"""
        counts = dict(self.db.execute(query, (mailbox, msgspec.json.encode(message_ids).decode())))
        if repeated := sum(count > 1 for count in counts.values()):
            self.redeliveries += repeated
            self.recounted.add(mailbox)
        return counts

    def raise_deliveries(self, mailbox: str, first_id: str, last_id: str, count: int) -> None:
        query = "UPDATE messages SET deliveries = ?4 WHERE mailbox = ?1 AND id BETWEEN ?2 AND ?3 AND deliveries < ?4"
        if self.db.execute(query, (mailbox, first_id, last_id, count)).rowcount:
            self._unsummed.add(mailbox)

    def unread_after(self, shard: int, seq: int) -> None:
        """Forgets the shard's later mail, so that it is read again."""
        query = "DELETE FROM messages WHERE id > ? AND id < ? RETURNING mailbox, id, size, accepted"
        self._count(self.db.execute(query, ids_between(shard, seq, None)).fetchall(), -1)
        self.forget_unreadable(shard, seq, None)
        self.read.mail[shard] = seq

    def note_unreadable(self, shard: int, batch: list[Stored], readable: list[Entry]) -> None:
        if len(readable) < len(batch):
            self.read.unreadable[shard] |= {stored.seq for stored in batch} - {
                entry.seq for entry in readable
            }

    def forget_unreadable(self, shard: int, after: int, through: int | None) -> None:
        unreadable = self.read.unreadable[shard]
        unreadable -= {seq for seq in unreadable if seq > after and (through is None or seq <= through)}

    def set_retention(self, retention: float) -> None:
        if retention < self.read.retention and self.depth:
            query = (
                "UPDATE messages SET expires = accepted + ?1 WHERE expires > accepted + ?1 RETURNING mailbox"
            )
            self._unsummed.update(mailbox for (mailbox,) in self.db.execute(query, (retention,)))
        self.read.retention = retention

    def expiry_of(self, entry: Entry) -> float:
        return min(entry.expires, entry.accepted + self.read.retention)

    def set_expiry(self, held: Held, expires: float) -> None:
        query = "UPDATE messages SET expires = ? WHERE mailbox = ? AND id = ?"
        self.db.execute(query, (expires, held.mailbox, held.id))
        self._unsummed.add(held.mailbox)

    def due(self, now: float, limit: int) -> list[Held]:
        query = "SELECT * FROM messages WHERE expires <= ? ORDER BY expires LIMIT ?"
        return [Held(*row) for row in self.db.execute(query, (now, limit))]

    def newest(self, mailboxes: Iterable[str]) -> list[tuple[str, str]]:
        """The id of the newest message of each mailbox that holds any."""
        query = "SELECT j.value, (SELECT max(id) FROM messages WHERE mailbox = j.value) FROM json_each(?) j"
        return [
            (mailbox, message_id) for mailbox, message_id in among(self.db, query, mailboxes) if message_id
        ]

    def first_from(self, mailbox: str, message_id: str) -> tuple[str, float] | None:
        """The id and time of acceptance of this message, or of the next that still waits."""
        query = "SELECT id, accepted FROM messages WHERE mailbox = ? AND id >= ? ORDER BY id LIMIT 1"
        row: tuple[str, float] | None = self.db.execute(query, (mailbox, message_id)).fetchone()
        return row

    def minute_of_oldest(self, now: float) -> float:
        """The start of the minute in which the oldest waiting message was accepted, or of this one."""
        return min([int(now) // AGE_STEP_SECONDS, *self.ages]) * AGE_STEP_SECONDS

    def latest(self, shard: int, since: float, limit: int) -> list[tuple[str, str, float]]:
        """The mailbox, id and time of acceptance of a shard's newest messages, oldest first."""
        query = "SELECT mailbox, id, accepted FROM messages WHERE id > ? AND id < ? ORDER BY id DESC LIMIT ?"
        rows = self.db.execute(query, (*ids_between(shard, 0, None), limit)).fetchall()
        return [row for row in reversed(rows) if row[2] > since]

    def sum_up(self, limit: int) -> bool:
        """Brings up to `limit` rows of `mailboxes` up to date. Returns whether more are left."""
        if not self._unsummed:
            return False
        mailboxes = [self._unsummed.pop() for _ in range(min(limit, len(self._unsummed)))]
        mailbox_rows.sum_up(self.db, mailboxes)
        return bool(self._unsummed)
