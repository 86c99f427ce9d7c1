"""Turning mail and the journal's notes into events, and events into counts. Nothing here talks to NATS.

An event's id follows from what it is about, and an id that is in the log is never written again. All the
outcomes of a message share one id, so the first wins, across crashes and races alike.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Callable
from typing import get_args

from cachetools import LRUCache

from bridge.books.checkpoint import Checkpoint
from bridge.books.index.database import Index
from bridge.books.index.events import by_label, weights
from bridge.books.index.tables import outcome_id
from bridge.books.portions import share_of
from bridge.errors import Unreadable
from bridge.log.events import KINDS, Data, Event, EventLog, ForwardRefusal, is_mail
from bridge.log.journal import Brief, Note
from bridge.log.record import Entry, sequence_of, shard_of_message
from bridge.mail.redelivery import ORDINARY_DELIVERIES
from bridge.names import SHARDS

# Later deliveries of the same message are counted but not logged, so one wallet cannot fill the log.
LOGGED_DELIVERIES = 10

_ORDER: dict[str, int] = {kind: place for place, kind in enumerate(KINDS)}
_MAIL_STREAM = re.compile(rf".*_MAIL_([0-{SHARDS - 1}])")


def _accepted_id(message_id: str) -> str:
    return f"{message_id}.accepted"


class Accounting:
    def __init__(
        self,
        index: Index,
        log: EventLog,
        checkpoint: Checkpoint,
        on_outcomes: Callable[[list[Event], int], None],
    ) -> None:
        """`on_outcomes` gets the outcomes of each batch that the checkpoint had not counted, and its sequence."""
        self.index = index
        self.checkpoint = checkpoint
        # For each shard: the highest sequence whose acceptance was logged since the checkpoint was read.
        self.highest = [0] * SHARDS
        # For each shard: the sequences of the outcomes that were logged since the audit last emptied the list.
        self.lately_settled: list[list[int]] = [[] for _ in range(SHARDS)]
        # Shards in which a sequence that had been read before turned out to hold another message.
        self.reissued: set[int] = set()
        self._log = log
        self._on_outcomes = on_outcomes
        self._drafts: dict[str, Event] = {}
        # The drafts that the log may hold already. Most are known to be new, which saves looking them up.
        self._maybe_logged: list[str] = []
        # For each shard: the log tells of no message beyond this sequence.
        self._logged_through = [index.events.highest_logged(shard) for shard in range(SHARDS)]
        self._inherited = list(self._logged_through)
        # Deliveries of messages that are not in the index: their stream has not been read that far, or they are gone.
        self._unindexed: LRUCache[str, int] = LRUCache(10_000)

    def _draft(
        self, kind: str, event_id: str, time: float, mailbox: str | None, data: Data, new: bool = False
    ) -> None:
        if event_id not in self._drafts:
            self._drafts[event_id] = self._log.event(kind, event_id, time, mailbox, data)
            if not new:
                self._maybe_logged.append(event_id)

    def take(self) -> list[list[Event]]:
        """The drafted events that are not in the log yet, in groups of one kind and share. Acceptances lead."""
        logged = self.index.events.logged(self._maybe_logged) if self._maybe_logged else ()
        drafts, self._drafts, self._maybe_logged = self._drafts, {}, []
        groups: dict[tuple[str, str], list[Event]] = defaultdict(list)
        for event in drafts.values():
            if event.id not in logged:
                groups[event.type, share_of(event.type, event.data.reason, event.data.action)].append(event)
        return sorted(groups.values(), key=lambda events: _ORDER.get(events[0].kind, len(KINDS)))

    def count(self, batch: list[Event], log_seq: int, *, own: bool) -> None:
        """Counts a batch that the log holds, once in the life of the store. Ids that others wrote are checked."""
        checkpoint = self.checkpoint
        if log_seq <= checkpoint.log:
            return
        outcomes = []
        for label, events in by_label(batch).items():
            checkpoint.totals[label] = checkpoint.totals.get(label, 0) + sum(weights(label, events))
            if label == "lost":
                checkpoint.last_loss = events[-1][1].time.timestamp()
            for _, event in events:
                if (message := event.data.message) is None:
                    if stream := _MAIL_STREAM.fullmatch(event.data.stream or ""):
                        checkpoint.settled[int(stream[1])] += event.data.count or 0
                elif not (own or is_mail(event.subject, message)):
                    continue
                elif label == "delivery.accepted":
                    shard = shard_of_message(message)
                    self.highest[shard] = max(self.highest[shard], sequence_of(message))
                elif event.id.endswith(".outcome"):
                    checkpoint.settled[shard := shard_of_message(message)] += 1
                    self.lately_settled[shard].append(sequence_of(message))
                    outcomes.append(event)
        self._logged_through = list(map(max, self._logged_through, self.highest))
        self._on_outcomes(outcomes, log_seq)
        checkpoint.log = log_seq

    def arrived(self, entries: list[Entry], *, new: bool) -> list[Entry]:
        """Indexes mail read from a stream. Returns what already has an outcome, and so should be gone."""
        if not entries:
            return []
        logged_through = self._logged_through[shard_of_message(entries[0].id)]
        known = [entry.id for entry in entries if entry.seq <= logged_through]
        settled = self.index.events.with_outcome(known) if known else set()
        waiting = [entry for entry in entries if entry.id not in settled]
        deliveries = self.index.events.logged_deliveries(known)
        if self._unindexed:
            deliveries |= {e.id: self._unindexed.pop(e.id) for e in waiting if e.id in self._unindexed}
        self.index.mail.add_messages(waiting, self.index.read.retention, deliveries)
        for entry in waiting if new else ():
            self._accepted(entry.mailbox, entry.id, entry.accepted, entry.size, entry.seq > logged_through)
        return [entry for entry in entries if entry.id in settled]

    def accept_unlogged(self, entries: list[Entry]) -> list[Entry]:
        """Finds mail that has the sequence of an earlier message: the log would know of it, but does not."""
        unlogged = self._unlogged([(entry.id, entry.accepted, entry.size) for entry in entries])
        for entry in (found := [entry for entry in entries if entry.id in unlogged]):
            self._accepted(entry.mailbox, entry.id, entry.accepted, entry.size)
        return found

    def _unlogged(self, messages: list[Brief]) -> set[str]:
        if not messages:
            return set()
        since = self.index.events.reach()[0] or float("inf")
        recent = [message_id for message_id, accepted, _ in messages if accepted > since]
        logged = self.index.events.logged(map(_accepted_id, recent))
        unlogged = {message_id for message_id in recent if _accepted_id(message_id) not in logged}
        self.reissued.update(map(shard_of_message, unlogged))
        return unlogged

    def _accepted(self, mailbox: str, message_id: str, time: float, size: int, new: bool = False) -> None:
        data = Data(message_id, bytes=size)
        self._draft("delivery.accepted", _accepted_id(message_id), time, mailbox, data, new)

    def waiting(self, mailboxes: list[str], now: float) -> None:
        for mailbox, newest in self.index.mail.newest(mailboxes):
            self._draft("delivery.waiting", f"{newest}.waiting", now, mailbox, Data(newest))

    def noted(self, note: Note, note_id: str) -> None:
        """Raises Unreadable, and changes nothing, if the note is of an unknown kind."""
        event_id = f"note.{note_id}"
        match note.what:
            case "acknowledged" | "expired" | "purged" | "lost" if note.mailbox:
                self.settled(note.mailbox, note.messages, note.what, note.time, note.data.by)
            case "delivered" | "pushed" if note.mailbox:
                self._delivered(note.mailbox, note, note_id)
            case "granted":
                self._draft("mediation.granted", event_id, note.time, note.mailbox, Data())
            case "denied" | "conflict":
                kind = "mediation.denied" if note.what == "denied" else "registration.conflict"
                self._draft(kind, event_id, note.time, note.mailbox, Data(count=note.count))
            case "event" if note.kind and (
                note.data.message is None or is_mail(note.mailbox, note.data.message)
            ):
                self._draft(note.kind, event_id, note.time, note.mailbox, note.data)
            case reason if reason in get_args(ForwardRefusal):
                data = Data(reason=reason, count=note.count)
                self._draft("delivery.failed", event_id, note.time, note.mailbox, data)
            case _:
                raise Unreadable("a note is of an unknown kind")

    def settled(
        self, mailbox: str, messages: list[Brief], outcome: str, time: float, by: str | None = None
    ) -> None:
        held = self.index.mail.remove_messages(mailbox, [message_id for message_id, _, _ in messages])
        # Mail that took a lost message's sequence may leave before a recheck has noticed that.
        inherited = [m for m in messages if sequence_of(m[0]) <= self._inherited[shard_of_message(m[0])]]
        unlogged = self._unlogged([message for message in inherited if message[0] in held])
        for message_id, accepted, size in messages:
            # One that is not held may have been deleted before its stream was read.
            if message_id not in held or message_id in unlogged:
                self._accepted(mailbox, message_id, accepted, size)
            data = Data(message_id, bytes=size, waited_seconds=round(max(0.0, time - accepted), 3))
            if outcome == "acknowledged":
                data.by = by or "ack"
                self._draft(
                    "delivery.acknowledged", outcome_id(message_id), time, mailbox, data, message_id in held
                )
            else:
                data.reason = outcome
                self._draft("delivery.failed", outcome_id(message_id), time, mailbox, data)

    def _delivered(self, mailbox: str, note: Note, note_id: str) -> None:
        ids = {message_id: f"{message_id}.delivered.{note_id}" for message_id, _, _ in note.messages}
        # A write whose answer was lost is repeated, so the same note can come twice.
        logged = self.index.events.logged(ids.values())
        new = [
            key for key, event_id in ids.items() if event_id not in logged and event_id not in self._drafts
        ]
        attempts = self.index.mail.count_deliveries(mailbox, new)
        earlier = self.index.events.logged_deliveries(key for key in new if key not in attempts)
        for message_id in new:
            if (attempt := attempts.get(message_id)) is None:
                attempt = self._unindexed.get(message_id, earlier.get(message_id, 0)) + 1
                self._unindexed[message_id] = attempt
            if attempt <= LOGGED_DELIVERIES:
                data = Data(message_id, attempt=attempt, live=note.what == "pushed")
                self._draft("delivery.delivered", ids[message_id], note.time, mailbox, data, True)
            if attempt == ORDINARY_DELIVERIES + 1:
                data = Data(message_id, "unacknowledged", attempt=attempt)
                self._draft("delivery.failed", f"{message_id}.unacknowledged", note.time, mailbox, data)

    def unaccounted(self, shard: int, through: int) -> int:
        """How many of a shard's sequences, up to `through`, belong to neither waiting mail nor an outcome."""
        ahead = sum(seq > through for seq in self.lately_settled[shard])
        return through - self.index.mail.shard_depths[shard] - (self.checkpoint.settled[shard] - ahead)

    def vanished(self, stream: str, count: int, reason: str, now: float) -> None:
        """Mail of which only the number is known."""
        data = Data(reason=reason, count=count, stream=stream)
        self._draft("delivery.failed", f"vanished.{secrets.token_hex(8)}", now, None, data)
