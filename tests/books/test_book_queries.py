"""Paging and cost of the books' queries. Run as a script, it times them on a large index."""

import random
import sqlite3
import time
from typing import get_args

import pytest

from bridge import records
from bridge.accounts.registry import Account
from bridge.books import questions as q
from bridge.books.index.database import Index
from bridge.books.queries.answers import Queries, indexes_for_questions
from bridge.link.connection import Link
from bridge.link.options import NatsOptions
from bridge.log.event_log import EventLog
from bridge.log.events import BATCH_EVENTS, Data
from bridge.log.record import Entry
from mediator.config.settings import load_settings

DAY = 86_400
BUSY = f"{1:016x}"
LOG = EventLog(Link(NatsOptions(())), "0" * 32)
LIMITS = load_settings(mailbox_max_messages=10).limits


def books(accounts):
    """Five messages and ten events to an account on average, with many ties, and one very busy mailbox."""
    index, chance, now = Index(indexes=indexes_for_questions(LIMITS)), random.Random(1), time.time()
    mailboxes = [f"{number:016x}" for number in range(1, accounts + 1)]
    queries = Queries(index, set(mailboxes[::10]), {}, LIMITS)
    entries, events = [], []
    for number, mailbox in enumerate(mailboxes):
        index.set_account(
            mailbox, Account("", blocked=number % 7 == 3, heard=number % 49 * DAY if number % 3 else 0)
        )
        for _ in range((number + 5) % 11):
            accepted = now - chance.randrange(14 * 24) * 3600 - 1800
            entries.append(
                Entry(f"{len(entries):032x}", mailbox, 0, accepted, now + 14 * DAY, 1500, "", "", None)
            )
    index.mail.add_messages(entries, 14 * DAY, {entry.id: 4 for entry in entries[::20]})
    for number, entry in enumerate(entries):
        # Events are logged somewhat out of order.
        at = now - DAY * (1 - (number + chance.randrange(-40, 0)) / len(entries))
        failure = Data(
            f"f{number:031x}", "expired" if number % 50 else "purged", 2**20, waited_seconds=1e6 / 3
        )
        events.append(
            LOG.event("delivery.accepted", f"{entry.id}.accepted", at, entry.mailbox, Data(entry.id))
        )
        events.append(LOG.event("delivery.failed", f"{failure.message}.outcome", at, BUSY, failure))
    for start in range(0, len(events), BATCH_EVENTS):
        index.events.add_events(events[start : start + BATCH_EVENTS], 1 + start // BATCH_EVENTS)
    index.mail.sum_up(accounts)
    return index, queries


def questions(index, queries):
    """Every kind of page, at its start and further in."""
    middle = index.db.execute("SELECT max(position) / 2 FROM events").fetchone()[0]
    orders = [{"sort": sort} for sort in get_args(q.Sort)] + [{"state": s} for s in get_args(q.Listed)]
    for order in orders:
        yield q.MailboxesQuestion(**order, limit=10)
        cursor = queries.answer(q.MailboxesQuestion(**order, limit=index.accounts // 25)).next
        yield q.MailboxesQuestion(**order, cursor=cursor, limit=10)
    filters = [
        {},
        {"type": "delivery.failed"},
        {"reason": "purged"},
        {"reason": "too_large"},
        {"mailbox": BUSY},
    ]
    for only in [*filters, {"mailbox": BUSY, "reason": "too_large"}]:
        for place in (
            {},
            {"before": middle},
            {"after": middle},
            {"before": middle, "count": True},
        ):
            yield q.EventsQuestion(**only, **place, limit=10)
    yield from (q.MailboxQuestion(BUSY), q.MessagesQuestion(BUSY), q.TimelineQuestion(f"{3:032x}"))
    yield q.HeardBeforeQuestion(40 * DAY, False, limit=10)
    yield q.GenerationsQuestion([1, 2])
    yield q.OverviewQuestion("24h")


@pytest.fixture(scope="module")
def small():
    return books(500)


@pytest.fixture(autouse=True)
def low_caps(monkeypatch):
    monkeypatch.setattr("bridge.books.queries.events.SCANNED_EVENTS", 100)
    monkeypatch.setattr("bridge.books.questions.COUNT_MAX", 20)


def steps(index, queries, question):
    """How many instructions SQLite runs for it."""
    counted = []
    index.db.set_progress_handler(lambda: counted.append(1), 1)
    queries.answer(question)
    index.db.set_progress_handler(None, 1)
    return len(counted)


def test_no_page_costs_more_when_ten_times_as_much_is_stored(small):
    large = books(5000)
    for few, many in zip(questions(*small), questions(*large), strict=True):
        assert 0 < steps(*large, many) < 1.5 * steps(*small, few), many


def all_mailboxes(queries, **order):
    found, cursor = [], None
    while True:
        question = records.decode(
            records.encode(q.MailboxesQuestion(**order, cursor=cursor, limit=7)), q.MailboxesQuestion
        )
        page = queries.answer(question)
        found += page.mailboxes
        if not (cursor := page.next):
            return found


def test_pages_of_mailboxes_join_up(small):
    _, queries = small
    every = all_mailboxes(queries)
    assert len({mailbox.id for mailbox in every}) == 500
    assert every == sorted(every, key=lambda m: (m.depth, m.id), reverse=True)
    assert all_mailboxes(queries, sort="bytes") == sorted(every, key=lambda m: (m.bytes, m.id), reverse=True)
    holding = [mailbox for mailbox in every if mailbox.depth]
    assert all_mailboxes(queries, sort="age") == sorted(holding, key=lambda m: (m.oldest, m.id))
    for state in get_args(q.Filter):
        expected = sorted(mailbox.id for mailbox in every if state in mailbox.states)
        assert len(expected) > 20
        assert sorted(mailbox.id for mailbox in all_mailboxes(queries, state=state)) == expected
        largest = sorted((m for m in every if state in m.states), key=lambda m: (m.bytes, m.id), reverse=True)
        assert all_mailboxes(queries, state=state, sort="bytes") == largest
        assert all_mailboxes(queries, state=state, sort="age") == sorted(
            (m for m in largest if m.depth), key=lambda m: (m.oldest, m.id)
        )


def test_accounts_from_before_the_upgrade_are_unheard_only_when_asked_for(small, monkeypatch):
    monkeypatch.undo()
    _, queries = small
    candidates = [m for m in all_mailboxes(queries) if not {"live", "blocked"} & set(m.states)]
    early = [m for m in candidates if m.heard and m.heard.timestamp() <= 9 * DAY]
    page = queries.answer(q.HeardBeforeQuestion(9 * DAY, False, limit=q.PAGE_MAX))
    assert page.mailboxes == sorted(early, key=lambda m: (m.heard, m.id))
    assert (page.accounts, page.depth) == (len(early), sum(m.depth for m in early))
    never = [m for m in candidates if not m.heard]
    assert never and queries.answer(q.HeardBeforeQuestion(9 * DAY, True)).accounts == len(early) + len(never)


def all_events(queries, direction, **only):
    found, place = [], 0 if direction == "after" else None
    while True:
        page = queries.answer(q.EventsQuestion(**only, **{direction: place}, limit=33))
        found += page.events
        if (place := page.next) is None:
            return found


def test_pages_of_events_join_up_both_ways(small):
    index, queries = small
    every = all_events(queries, "after")
    assert len(every) == 2 * index.mail.depth
    assert every != sorted(every, key=lambda logged: logged.event.time)
    for only, wanted in (
        ({}, lambda event: True),
        ({"type": "delivery.failed"}, lambda event: event.data.reason),
        ({"mailbox": BUSY}, lambda event: event.subject == BUSY),
        ({"mailbox": BUSY, "reason": "purged"}, lambda event: event.data.reason == "purged"),
    ):
        expected = [logged for logged in every if wanted(logged.event)]
        assert expected == all_events(queries, "after", **only)
        in_time = sorted(expected, key=lambda logged: (logged.event.time, logged.position), reverse=True)
        assert all_events(queries, "before", **only) == in_time


def test_the_largest_pages_fit_the_smallest_server_payload(small):
    for question in (
        q.EventsQuestion(reason="expired", limit=q.PAGE_MAX),
        q.MailboxesQuestion(limit=q.PAGE_MAX),
    ):
        assert 50_000 < len(records.encode(small[1].answer(question))) < 256 * 1024


def test_depth_is_worked_back_and_time_before_the_log_is_left_out():
    index, now = Index(indexes=indexes_for_questions(LIMITS)), time.time() // 60 * 60
    queries = Queries(index, set(), {}, LIMITS)
    assert queries.answer(q.OverviewQuestion()).traffic == []
    index.mail.add_messages(
        [Entry("7" * 32, BUSY, 0, now - 2 * DAY, now + DAY, 10, "", "", None)], 14 * DAY, {}
    )
    happened = [
        ("delivery.accepted", now - 180, Data()),
        ("delivery.accepted", now - 180, Data()),
        ("delivery.failed", now - 120, Data(reason="too_large", count=9)),
        ("delivery.acknowledged", now - 120, Data()),
        ("delivery.failed", now - 60, Data(reason="expired")),
    ]
    index.events.add_events(
        [LOG.event(kind, str(n), at, BUSY, data) for n, (kind, at, data) in enumerate(happened)], 1
    )
    overview = queries.answer(q.OverviewQuestion())
    steps = [(step.accepted, step.acknowledged, step.failed, step.depth) for step in overview.traffic]
    assert steps[:4] == [(2, 0, 0, 3), (0, 1, 9, 2), (0, 0, 1, 1), (0, 0, 0, 1)]
    assert overview.failures == {"expired": 1, "too_large": 9}
    assert [group.under_seconds for group in overview.ages if group.messages] == [3 * DAY]
    # The log has nothing about this message, but its mailbox has.
    assert queries.answer(q.TimelineQuestion("7" * 12)).mailbox == BUSY
    assert queries.answer(q.TimelineQuestion("7" * 32, BUSY)).waiting.bytes == 10


async def test_a_query_cannot_change_the_index():
    index = Index()
    with pytest.raises(sqlite3.OperationalError, match="readonly"):
        await index.query(lambda: index.set_record(BUSY, 1))
    index.set_record(BUSY, 1)
    assert await index.query(lambda: index.has_record(BUSY))


if __name__ == "__main__":
    index, queries = books(100_000)
    print(f"{index.accounts} accounts, {index.mail.depth} messages, {2 * index.mail.depth} events")
    for question in questions(index, queries):
        began = time.process_time()
        queries.answer(question)
        print(f"{(time.process_time() - began) * 1000:7.1f} ms of CPU  {question}")
