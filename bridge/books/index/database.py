"""What JetStream cannot tell: bytes and ages per mailbox, and the events of one mailbox or message.

It is a SQLite database that can be rebuilt from the streams, and holds opaque ids and numbers only. A commit stores
it together with how far each stream has been read, so a node that opens it again carries on from there.
"""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
import anyio.lowlevel
import msgspec

from bridge.accounts.registry import Account
from bridge.books import mailbox_rows
from bridge.books.index.events import TRAFFIC_STEP_SECONDS, IndexedEvents
from bridge.books.index.mail import IndexedMail
from bridge.books.index.tables import Summary
from bridge.errors import Unreadable

_TRAFFIC_SECONDS = 86_400
_COMMIT_SECONDS = 5.0
_SUM_STEP = 200

_SCHEMA = """
CREATE TABLE summary (id INTEGER PRIMARY KEY, identity TEXT, data BLOB);
CREATE TABLE messages (
    mailbox TEXT, id TEXT, size INT, accepted REAL, expires REAL, deliveries INT,
    PRIMARY KEY (mailbox, id)
) WITHOUT ROWID;
CREATE INDEX messages_by_expiry ON messages (expires);
CREATE INDEX messages_by_id ON messages (id);
CREATE TABLE events (
    position INTEGER PRIMARY KEY, id TEXT UNIQUE, label INT, mailbox TEXT, json TEXT, time REAL
);
CREATE TABLE batches (seq INTEGER PRIMARY KEY, share TEXT, bytes INT, time REAL);
CREATE INDEX batches_by_share ON batches (share, seq);
CREATE TABLE records (mailbox TEXT PRIMARY KEY, seq INT) WITHOUT ROWID;
CREATE INDEX records_by_seq ON records (seq);
CREATE TABLE notes (seq INTEGER PRIMARY KEY, data BLOB);
"""


class Index:
    def __init__(
        self, now: Callable[[], float] = time.time, db: sqlite3.Connection | None = None, identity: str = ""
    ) -> None:
        """Temporary without `db`. Raises Unreadable if `db` holds an index of another identity."""
        self.now = now
        self.db = db or sqlite3.connect("", check_same_thread=False)
        self.db.executescript("PRAGMA cache_size = -32768;" + ("" if db else "PRAGMA journal_mode = OFF;"))
        self._identity = identity
        summary = self._load()
        self.read = summary.read
        self.accounts = summary.accounts
        # Accounts' records that the registry holds, those of removed accounts included.
        self.records = summary.records
        self.events = IndexedEvents(self.db, summary)
        self.mail = IndexedMail(self.db, summary)
        # A commit runs in a thread. Any task but the one that commits takes this lock to use the database.
        self.lock = asyncio.Lock()
        self._closed = False
        self._committed_at, self._committed_changes = float("-inf"), -1

    def _load(self) -> Summary:
        tables = {name for (name,) in self.db.execute("SELECT name FROM sqlite_master")}
        if not tables:
            self.db.executescript(_SCHEMA)
            mailbox_rows.create(self.db)
            return Summary()
        query = "SELECT data FROM summary WHERE identity = ?"
        if "summary" not in tables or not (row := self.db.execute(query, (self._identity,)).fetchone()):
            raise Unreadable("it is unfinished, or belongs to another store, version or limits")
        try:
            return msgspec.msgpack.decode(row[0], type=Summary)
        except (msgspec.DecodeError, TypeError) as error:
            raise Unreadable("it is damaged") from error

    def close(self) -> None:
        self._closed = True
        self.db.close()

    async def commit_if_due(self) -> None:
        """To be called only where the index holds no outcome that the log does not."""
        if time.monotonic() - self._committed_at < _COMMIT_SECONDS:
            return
        async with self.summed():
            oldest = (self.now() - _TRAFFIC_SECONDS) // TRAFFIC_STEP_SECONDS
            for step in [step for step in self.events.traffic if step < oldest]:
                del self.events.traffic[step]
            if self.db.total_changes != self._committed_changes:
                summary = Summary(
                    self.read, self.accounts, self.records, self.mail.bytes, self.mail.shard_depths
                )
                summary.ages, summary.log_bytes, summary.traffic = (
                    self.mail.ages,
                    self.events.log_bytes,
                    {**self.events.traffic},
                )
                row = (self._identity, msgspec.msgpack.encode(summary))
                self.db.execute("INSERT OR REPLACE INTO summary VALUES (1, ?, ?)", row)
                self._committed_changes = self.db.total_changes
                await anyio.to_thread.run_sync(self.db.commit)
        self._committed_at = time.monotonic()

    @asynccontextmanager
    async def summed(self) -> AsyncIterator["Index | None"]:
        """Gives the index with its table of mailboxes up to date, or None if it has been closed meanwhile."""
        async with self.lock:
            while not self._closed and self.mail.sum_up(_SUM_STEP):
                await anyio.lowlevel.checkpoint()
            yield None if self._closed else self

    def has_record(self, mailbox: str) -> bool:
        return self.db.execute("SELECT 1 FROM records WHERE mailbox = ?", (mailbox,)).fetchone() is not None

    def set_record(self, mailbox: str, seq: int) -> None:
        if not self.db.execute("UPDATE records SET seq = ? WHERE mailbox = ?", (seq, mailbox)).rowcount:
            self.db.execute("INSERT INTO records VALUES (?, ?)", (mailbox, seq))
            self.records += 1

    def drop_record(self, mailbox: str) -> None:
        self.records -= self.db.execute("DELETE FROM records WHERE mailbox = ?", (mailbox,)).rowcount
        self.set_account(mailbox, Account("", removed=True))

    def records_between(self, after: int, through: int) -> set[tuple[str, int]]:
        return set(
            self.db.execute("SELECT mailbox, seq FROM records WHERE seq > ? AND seq <= ?", (after, through))
        )

    def unowned_after(self, mailbox: str, messages: int) -> tuple[list[str], str | None]:
        """Of the mailboxes of the next so many messages: those without an account's record, and the last one."""
        query = """SELECT mailbox, mailbox IN (SELECT mailbox FROM records)
            FROM (SELECT mailbox FROM messages WHERE mailbox > ? ORDER BY mailbox LIMIT ?) GROUP BY mailbox"""
        owned = dict(self.db.execute(query, (mailbox, messages)))
        return [found for found, has_record in owned.items() if not has_record], max(owned, default=None)

    def set_account(self, mailbox: str, account: Account) -> None:
        self.accounts += mailbox_rows.set_account(self.db, mailbox, account)
