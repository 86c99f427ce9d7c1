"""The answer to each question, from the index."""

from collections.abc import Collection, Mapping
from typing import get_args

import msgspec

from bridge.books import questions as q
from bridge.books import series
from bridge.books.index.database import Index
from bridge.books.index.events import LABELS
from bridge.books.queries.events import EventQueries
from bridge.books.queries.mailboxes import MailboxQueries
from bridge.books.series import moment
from bridge.limits import Limits

_MESSAGES = "SELECT mailbox, id, size, accepted, expires, deliveries FROM messages"


def _waiting(message: str, size: int, accepted: float, expires: float, deliveries: int) -> q.WaitingMessage:
    return q.WaitingMessage(message, size, moment(accepted), moment(expires), deliveries)


class Queries:
    """Made while the index is still empty, because it adds the indexes that only questions need."""

    def __init__(
        self, index: Index, live: Collection[str], totals: Mapping[str, int], limits: Limits
    ) -> None:
        self._index, self._db, self._totals, self._limits = index, index.db, totals, limits
        self._mailboxes = MailboxQueries(index, live, limits)
        self._events = EventQueries(index)

    def answer(self, question: q.Question) -> msgspec.Struct | None:
        """None if there is no such mailbox or message."""
        match question:
            case q.OverviewQuestion():
                return self._overview(question)
            case q.MailboxesQuestion():
                return self._mailboxes.page(question)
            case q.HeardBeforeQuestion():
                return self._mailboxes.heard_before(question)
            case q.GenerationsQuestion():
                return q.Generations(
                    {number: self._mailboxes.on_generation(number) for number in question.numbers}
                )
            case q.MailboxQuestion():
                return self._mailboxes.one(question.mailbox)
            case q.MessagesQuestion():
                return self._messages(question) if self._mailboxes.one(question.mailbox) else None
            case q.TimelineQuestion():
                return self._timeline(question)
            case q.EventsQuestion():
                return self._events.page(question)
        raise TypeError(type(question))

    def _overview(self, question: q.OverviewQuestion) -> q.Overview:
        now, limits = self._index.now(), self._limits
        (oldest,) = self._db.execute("SELECT min(oldest) FROM mailboxes").fetchone()
        log_since, failures_since = self._index.events.reach()
        steps, failures = series.traffic(self._index, question.window, log_since or float("inf"), now)
        span, width = series.WINDOWS[question.window]
        return q.Overview(
            time=moment(now),
            accounts=self._index.accounts,
            depth=self._index.mail.depth,
            bytes=self._index.mail.bytes,
            oldest=oldest and moment(oldest),
            quotas=q.Quotas(
                limits.mailbox_messages, limits.mailbox_bytes, limits.store_bytes, limits.retention_seconds
            ),
            states={state: self._mailboxes.count(state) for state in get_args(q.Filter)},
            totals={label: self._totals.get(label, 0) for label in LABELS},
            failures=failures,
            window_seconds=span,
            step_seconds=width,
            traffic=steps,
            ages=series.ages(self._index, now),
            log_since=moment(log_since) if log_since else None,
            failures_since=moment(failures_since) if failures_since else None,
            unfinished_removals=self._mailboxes.count("removed"),
        )

    def _messages(self, question: q.MessagesQuestion) -> q.MessagePage:
        query = f"{_MESSAGES} WHERE mailbox = ? AND id > ? ORDER BY id LIMIT ?"
        rows = self._db.execute(
            query, (question.mailbox, question.cursor or "", question.limit + 1)
        ).fetchall()
        page = [_waiting(*row[1:]) for row in rows[: question.limit]]
        return q.MessagePage(page, page[-1].id if len(rows) > len(page) else None)

    def _timeline(self, question: q.TimelineQuestion) -> q.Timeline | None:
        events = self._events.of_message(question.message)
        mailbox, message = question.mailbox, question.message
        if events:
            mailbox, message = events[0].event.subject, events[0].event.data.message or message
        # Mail can outlast its events.
        query = (
            f"{_MESSAGES} WHERE {'mailbox = :mailbox AND' if mailbox else ''} id BETWEEN :id AND :id || 'g'"
        )
        if row := self._db.execute(query, {"mailbox": mailbox, "id": message}).fetchone():
            return q.Timeline(row[1], row[0], _waiting(*row[1:]), events)
        return q.Timeline(message, mailbox, None, events) if mailbox and events else None
