"""Answers about mailboxes. A list walks one index from a key, so a page costs the same however much is stored."""

import heapq
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from bridge.books import questions as q
from bridge.books.index.database import Index
from bridge.books.questions import moment
from bridge.limits import Limits

_COLUMNS = """id, depth, bytes, oldest, (SELECT max(id) FROM messages WHERE mailbox = mailboxes.id), next_expiry,
    deliveries, expired, lost, max_messages, max_bytes, heard, blocked, removed, registry_bytes"""
_EXISTS = "(depth > 0 OR is_being_removed OR NOT removed)"
_UNFINISHED = "removed AND (depth > 0 OR is_being_removed)"
_UNATTENDED = f"depth > 0 AND deliveries < {q.UNACKNOWLEDGED_DELIVERIES} AND NOT blocked AND NOT removed"
_ENDLESS = 2**62


@dataclass(frozen=True, slots=True)
class _Walk:
    index: str | None
    key: str
    descending: bool
    where: str = "true"


_SORTED = {
    "depth": _Walk("by_depth", "depth", True, _EXISTS),
    "bytes": _Walk("by_bytes", "bytes", True, _EXISTS),
    "age": _Walk("by_age", "oldest", False),
    "registry": _Walk("by_registry", "registry_bytes", True, _EXISTS),
}
_HEARD_BEFORE = _Walk(
    "by_heard",
    "heard",
    False,
    "NOT removed AND NOT blocked AND heard <= :until AND NOT live(id)",
)


def _filled(limits: Limits, least: float) -> str:
    """SQL for a mailbox's `fill`. It must round as `_described` does."""
    return f"""max(1.0 * depth / coalesce(max_messages, {limits.mailbox_messages}),
        1.0 * bytes / coalesce(max_bytes, {limits.mailbox_bytes})) >= {least}"""


def mailbox_indexes(limits: Limits) -> str:
    return f"""
        CREATE INDEX mailboxes_blocked ON mailboxes (depth, id) WHERE blocked;
        CREATE INDEX mailboxes_unfinished ON mailboxes (depth, id) WHERE {_UNFINISHED};
        CREATE INDEX mailboxes_full ON mailboxes (depth, id) WHERE {_filled(limits, 1)};
        CREATE INDEX mailboxes_near_limit ON mailboxes (depth, id) WHERE {_filled(limits, q.NEAR_LIMIT)};
        CREATE INDEX mailboxes_unattended ON mailboxes (oldest, id) WHERE {_UNATTENDED};
        CREATE INDEX mailboxes_by_expiry ON mailboxes (next_expiry, id) WHERE next_expiry IS NOT NULL;
        CREATE INDEX mailboxes_by_heard ON mailboxes (heard, id) WHERE NOT removed AND NOT blocked;
        CREATE INDEX mailboxes_by_generation ON mailboxes (generation) WHERE NOT removed;
    """


class MailboxQueries:
    def __init__(self, index: Index, live: Collection[str], limits: Limits) -> None:
        self._index, self._db, self._live, self._limits = index, index.db, live, limits
        self._soon = min(86_400, limits.retention_seconds / 10)
        full, near_limit = _filled(limits, 1), _filled(limits, q.NEAR_LIMIT)
        # SQLite uses a partial index only if the query repeats its condition.
        unacknowledged = f"deliveries > 0 AND deliveries >= {q.UNACKNOWLEDGED_DELIVERIES}"
        self._db.create_function("live", 1, live.__contains__)
        self._in_state: dict[q.Listed, _Walk] = {
            "removed": _Walk("unfinished", "depth", True, _UNFINISHED),
            "blocked": _Walk("blocked", "depth", True, "blocked"),
            "unacknowledged": _Walk("by_deliveries", "deliveries", True, unacknowledged),
            "full": _Walk("full", "depth", True, full),
            "near_limit": _Walk("near_limit", "depth", True, near_limit),
            "expiring": _Walk("by_expiry", "next_expiry", False, "next_expiry <= :soon"),
            "live": _Walk(None, "depth", True, f"id IN (SELECT value FROM json_each(:live)) AND {_EXISTS}"),
            "waiting": _Walk("unattended", "oldest", False, f"{_UNATTENDED} AND NOT live(id)"),
        }

    def _rows(self, walk: _Walk, select: str, cursor: str | None, limit: int, **values: object) -> list[Any]:
        """`select` is a query with `{}` in place of its FROM clause and all that follows."""
        beyond, order, start = ("<", "DESC", _ENDLESS) if walk.descending else (">", "ASC", -1)
        key, _, mailbox = (cursor or f"{start}_").partition("_")
        rows = f"""FROM mailboxes {f"INDEXED BY mailboxes_{walk.index}" if walk.index else ""}
            WHERE ({walk.key}, id) {beyond} (:key, :id) AND {walk.where}
            ORDER BY {walk.key} {order}, id {order} LIMIT :limit"""
        values |= {"key": float(key), "id": mailbox, "limit": limit, "soon": self._index.now() + self._soon}
        return self._db.execute(select.format(rows), values).fetchall()

    def _page(self, walk: _Walk, cursor: str | None, limit: int, **values: object) -> q.MailboxPage:
        rows = self._rows(walk, f"SELECT {walk.key}, {_COLUMNS} {{}}", cursor, limit + 1, **values)
        page = [self._described(*row[1:]) for row in rows[:limit]]
        return q.MailboxPage(page, "{}_{}".format(*rows[limit - 1]) if len(rows) > limit else None)

    def count(self, state: q.Listed) -> int:
        if state == "live":
            return min(len(self._live), q.COUNT_MAX)
        count: int = self._rows(
            self._in_state[state], "SELECT count(*) FROM (SELECT 1 {})", None, q.COUNT_MAX
        )[0][0]
        return count

    def page(self, question: q.MailboxesQuestion) -> q.MailboxPage:
        state, cursor, limit = question.state, question.cursor, question.limit
        ordered = _SORTED[question.sort or "depth"]
        if state is None:
            return self._page(ordered, cursor, limit)
        if question.sort is None:
            return (
                self._live_page(cursor, limit)
                if state == "live"
                else self._page(self._in_state[state], cursor, limit)
            )
        # A state has few mailboxes, which are sorted anew for each page. `waiting` has many, so there the index of
        # the wanted order is walked, and other mailboxes are skipped.
        members = self._in_state[state]
        walk = replace(
            ordered, where=members.where, index=ordered.index if state == "waiting" else members.index
        )
        live = msgspec.json.encode(list(self._live) if state == "live" else []).decode()
        return self._page(walk, cursor, limit, live=live)

    def _live_page(self, cursor: str | None, limit: int) -> q.MailboxPage:
        after = (cursor or "").partition("_")[2]
        ids = heapq.nsmallest(limit + 1, (mailbox for mailbox in self._live if mailbox > after))
        page = list(filter(None, map(self.one, ids[:limit])))
        return q.MailboxPage(page, f"0_{ids[limit - 1]}" if len(ids) > limit else None)

    def heard_before(self, question: q.HeardBeforeQuestion) -> q.HeardBefore:
        # A `heard` of 0 stands for never. The cursor "0_g" skips those rows, since ids are hex and so sort before "g".
        start, totals = None if question.never_too else "0_g", (None, None)
        page = self._page(_HEARD_BEFORE, question.cursor or start, question.limit, until=question.time)
        if question.cursor is None:
            select = "SELECT count(*), coalesce(sum(depth), 0) FROM (SELECT depth {})"
            (totals,) = self._rows(_HEARD_BEFORE, select, start, q.COUNT_MAX, until=question.time)
        return q.HeardBefore(page.mailboxes, page.next, *totals)

    def on_generation(self, generation: int) -> int:
        query = "SELECT count(*) FROM (SELECT 1 FROM mailboxes WHERE generation = ? AND NOT removed LIMIT ?)"
        count: int = self._db.execute(query, (generation, q.COUNT_MAX)).fetchone()[0]
        return count

    def one(self, mailbox: str) -> q.MailboxSummary | None:
        row = self._db.execute(
            f"SELECT {_COLUMNS} FROM mailboxes WHERE id = ? AND {_EXISTS}", (mailbox,)
        ).fetchone()
        return self._described(*row) if row else None

    def _described(
        self,
        mailbox: str,
        depth: int,
        size: int,
        oldest: float | None,
        newest: str | None,
        expiry: float | None,
        deliveries: int,
        expired: int,
        lost: int,
        own_messages: int | None,
        own_bytes: int | None,
        heard: float | None,
        blocked: bool,
        removed: bool,
        registry_bytes: int,
    ) -> q.MailboxSummary:
        max_messages, max_bytes = (
            own_messages or self._limits.mailbox_messages,
            own_bytes or self._limits.mailbox_bytes,
        )
        fill, live = max(depth / max_messages, size / max_bytes), mailbox in self._live
        unacknowledged = deliveries >= q.UNACKNOWLEDGED_DELIVERIES
        holds: dict[q.State, bool] = {
            "removed": removed,
            "blocked": blocked,
            "unacknowledged": unacknowledged,
            "full": fill >= 1,
            "near_limit": fill >= q.NEAR_LIMIT,
            "expiring": expiry is not None and expiry <= self._index.now() + self._soon,
            "live": live,
            "waiting": depth > 0 and not (live or unacknowledged or blocked or removed),
        }
        return q.MailboxSummary(
            id=mailbox,
            states=[state for state, held in holds.items() if held] or ["idle"],
            depth=depth,
            bytes=size,
            fill=fill,
            max_messages=max_messages,
            max_bytes=max_bytes,
            own_limits=q.OwnLimits(own_messages, own_bytes),
            oldest=moment(oldest) if oldest else None,
            newest=newest,
            next_expiry=moment(expiry) if expiry else None,
            deliveries=deliveries,
            expired=expired,
            lost=lost,
            heard=moment(heard) if heard else None,
            registry_bytes=registry_bytes,
        )
