"""Deciding which events new mail and the journal's notes call for. Nothing here talks to NATS.

An event's id follows from what it is about, and an id that is in the log is never written again. All the
outcomes of a message share one id, so the first wins, across crashes and races alike.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from typing import get_args

from cachetools import LRUCache

from bridge import timing
from bridge.books import pace
from bridge.books.index.database import Index
from bridge.books.index.tables import outcome_id
from bridge.books.portions import portion_of
from bridge.errors import Unreadable
from bridge.log.event_log import EventLog
from bridge.log.events import KINDS, Data, Event, ForwardRefusal, is_mail
from bridge.log.journal import Brief, Note
from bridge.log.record import Entry, sequence_of, shard_of_message
from bridge.mail.presence import Presence
from bridge.mail.redelivery import ORDINARY_DELIVERIES
from bridge.names import SHARDS

# Later deliveries of the same message are counted but not logged, so one wallet cannot fill the log.
LOGGED_DELIVERIES = 10

_ORDER: dict[str, int] = {kind: place for place, kind in enumerate(KINDS)}
# A new bookkeeper may still owe `delivery.waiting` for mail as young as this, up to so many messages of a shard.
_RECENT_SECONDS = 600
_RECENT_MESSAGES = 2000


def _accepted_id(message_id: str) -> str:
    return f"{message_id}.accepted"


class Drafts:
    """Events that wait to be logged. The index learns of each only when the log has taken it."""

    def __init__(self, index: Index, log: EventLog, on_reissued: Callable[[int], None]) -> None:
        """`on_reissued` hears of a shard in which a sequence that the log knows now holds another message."""
        self._index = index
        self._log = log
        self._on_reissued = on_reissued
        self._drafts: dict[str, Event] = {}
        # The drafts that the log may hold already. Most are known to be new, which saves looking them up.
        self._maybe_logged: list[str] = []
        # For each shard, the highest sequence that the log told of at the takeover.
        self._inherited = [0] * SHARDS
        # Deliveries of messages that are not in the index: their stream has not been read that far, or they are gone.
        self._unindexed: LRUCache[str, int] = LRUCache(10_000)

    def take_over(self) -> None:
        """Once the index has caught up with the log."""
        self._inherited = [self._index.events.highest_logged(shard) for shard in range(SHARDS)]

    def _draft(
        self, kind: str, event_id: str, time: float, mailbox: str | None, data: Data, new: bool = False
    ) -> None:
        if event_id not in self._drafts:
            self._drafts[event_id] = self._log.event(kind, event_id, time, mailbox, data)
            if not new:
                self._maybe_logged.append(event_id)

    def take(self) -> list[list[Event]]:
        """The drafted events that are not in the log yet, in groups of one kind and portion. Acceptances lead."""
        logged = self._index.events.logged(self._maybe_logged) if self._maybe_logged else ()
        drafts, self._drafts, self._maybe_logged = self._drafts, {}, []
        groups: dict[tuple[str, str], list[Event]] = defaultdict(list)
        for event in drafts.values():
            if event.id not in logged:
                groups[event.type, portion_of(event.type, event.data.reason, event.data.action)].append(event)
        return sorted(groups.values(), key=lambda events: _ORDER.get(events[0].kind, len(KINDS)))

    def arrived(self, entries: list[Entry], *, new: bool) -> None:
        """Mail of one shard that the index has just taken as waiting. What is not `new` is accepted already."""
        for entry in entries if self._unindexed else ():
            if count := self._unindexed.pop(entry.id, 0):
                self._index.mail.raise_deliveries([entry.id], count)
        if new:
            maybe_logged = set(self._index.events.maybe_logged(entries))
            for entry in entries:
                self._accepted(
                    entry.mailbox, entry.id, entry.accepted, entry.size, entry.id not in maybe_logged
                )

    def accept_unlogged(self, entries: list[Entry]) -> list[Entry]:
        """For mail that should have been accepted already. Drafts what the log lacks, and returns that mail."""
        unlogged = self._unlogged([(entry.id, entry.accepted, entry.size) for entry in entries])
        for entry in (found := [entry for entry in entries if entry.id in unlogged]):
            self._accepted(entry.mailbox, entry.id, entry.accepted, entry.size)
        return found

    def is_reissued(self, entries: list[Entry]) -> bool:
        """As `accept_unlogged`, but it drafts nothing."""
        return bool(self._unlogged([(entry.id, entry.accepted, entry.size) for entry in entries]))

    def _unlogged(self, messages: list[Brief]) -> set[str]:
        """Those whose acceptance the log lacks, although it reaches back that far: they reuse a sequence."""
        if not messages:
            return set()
        since = self._index.events.reach()[0] or float("inf")
        recent = [message_id for message_id, accepted, _ in messages if accepted > since]
        logged = self._index.events.logged(map(_accepted_id, recent))
        unlogged = {message_id for message_id in recent if _accepted_id(message_id) not in logged}
        for shard in set(map(shard_of_message, unlogged)):
            self._on_reissued(shard)
        return unlogged

    def _accepted(self, mailbox: str, message_id: str, time: float, size: int, new: bool = False) -> None:
        data = Data(message_id, bytes=size)
        self._draft("delivery.accepted", _accepted_id(message_id), time, mailbox, data, new)

    def waiting(self, mailboxes: list[str], as_of: float) -> None:
        """Every ack from before `as_of` has been read. With that time, the event cannot follow its message's ack."""
        for mailbox, newest, accepted in self._index.mail.newest(mailboxes):
            at = min(max(as_of, accepted), self._index.now())
            self._draft("delivery.waiting", f"{newest}.waiting", at, mailbox, Data(newest))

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
        held = self._index.mail.holds(message_id for message_id, _, _ in messages)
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
        logged = self._index.events.logged(ids.values())
        new = [
            key for key, event_id in ids.items() if event_id not in logged and event_id not in self._drafts
        ]
        # The log has only the first few deliveries, so they are counted in the index directly.
        attempts = self._index.mail.count_deliveries(mailbox, new)
        earlier = self._index.events.logged_deliveries(key for key in new if key not in attempts)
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

    def vanished(self, stream: str, count: int, reason: str, now: float) -> None:
        """Drafts an event for mail that is gone, and of which only the count is known."""
        data = Data(reason=reason, count=count, stream=stream)
        self._draft("delivery.failed", f"vanished.{secrets.token_hex(8)}", now, None, data)


class Waiting:
    """When a mailbox is announced as waiting. The event is there to wake a phone, so a burst of mail needs few."""

    def __init__(self, presence: Presence, index: Index) -> None:
        self._presence = presence
        self._index = index
        # For each mailbox with mail that no event has told of: the id and time of acceptance of the oldest such mail.
        self._unannounced: dict[str, tuple[str, float]] = {}
        self._announced: set[str] = set()
        self._pause_began = 0.0

    def take_over(self) -> None:
        since = self._index.now() - _RECENT_SECONDS
        for shard in range(SHARDS):
            for mailbox, message_id, accepted in self._index.mail.latest(shard, since, _RECENT_MESSAGES):
                self._unannounced.setdefault(mailbox, (message_id, accepted))

    def arrived(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._unannounced.setdefault(entry.mailbox, (entry.id, entry.accepted))

    @property
    def is_undecided(self) -> bool:
        """Whether some mail may yet have to be announced."""
        return bool(self._unannounced)

    def due(self, acks_read_at: float) -> list[str]:
        """The mailboxes to announce. The journal must have had no unread acks at that time."""
        self._presence.changes()  # It also forgets the sockets of nodes that have fallen silent.
        if time.monotonic() - self._pause_began > pace.WAITING_PAUSE_SECONDS:
            self._pause_began, self._announced = time.monotonic(), set()
        offline, live = acks_read_at - pace.COLLECTING_SECONDS, acks_read_at - timing.AWAY_SECONDS
        due = [
            mailbox
            for mailbox in list(self._unannounced)
            if mailbox not in self._announced
            and self._away(mailbox, live if mailbox in self._presence else offline)
        ]
        for mailbox in due:
            del self._unannounced[mailbox]
        self._announced.update(due)
        return due

    def _away(self, mailbox: str, overdue: float) -> bool:
        message_id, accepted = self._unannounced[mailbox]
        if not self._is_overdue(accepted, overdue):
            return False
        if (oldest := self._index.mail.first_from(mailbox, message_id)) is None:
            del self._unannounced[mailbox]
            return False
        self._unannounced[mailbox] = oldest
        return self._is_overdue(oldest[1], overdue)

    def _is_overdue(self, accepted: float, overdue: float) -> bool:
        # Mail that a wrong clock has stamped in the future must not put the event off until then.
        return accepted <= overdue or accepted > self._index.now() + timing.AWAY_SECONDS
