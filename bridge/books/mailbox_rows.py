"""The index's table of mailboxes: each one's account, and the sums of its waiting mail."""

import sqlite3

import msgspec

from bridge.accounts.registry import Account

_SCHEMA = """
CREATE TABLE mailboxes (
    id TEXT PRIMARY KEY, blocked INT DEFAULT 0, removed INT DEFAULT 0, is_being_removed INT DEFAULT 0,
    expired INT DEFAULT 0, lost INT DEFAULT 0, max_messages INT, max_bytes INT, heard REAL, generation INT,
    depth INT DEFAULT 0, bytes INT DEFAULT 0, oldest REAL, next_expiry REAL, deliveries INT DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX mailboxes_by_depth ON mailboxes (depth, id);
CREATE INDEX mailboxes_by_bytes ON mailboxes (bytes, id);
CREATE INDEX mailboxes_by_age ON mailboxes (oldest, id);
CREATE INDEX mailboxes_by_deliveries ON mailboxes (deliveries, id) WHERE deliveries > 0;
"""
_ACCOUNT_FIELDS = (
    "blocked",
    "removed",
    "is_being_removed",
    "expired",
    "lost",
    "max_messages",
    "max_bytes",
    "heard",
    "generation",
)
_SET_ACCOUNT = f"""INSERT INTO mailboxes (id, {", ".join(_ACCOUNT_FIELDS)}) VALUES (?{", ?" * len(_ACCOUNT_FIELDS)})
    ON CONFLICT DO UPDATE SET {", ".join(f"{field} = excluded.{field}" for field in _ACCOUNT_FIELDS)}"""


def create(db: sqlite3.Connection) -> None:
    db.executescript(_SCHEMA)


def set_account(db: sqlite3.Connection, mailbox: str, account: Account) -> int:
    """Returns by how much this changes the number of accounts."""
    known = db.execute("SELECT NOT removed FROM mailboxes WHERE id = ?", (mailbox,)).fetchone()
    db.execute(_SET_ACCOUNT, (mailbox, *(getattr(account, field) for field in _ACCOUNT_FIELDS)))
    return (not account.removed) - bool(known and known[0])


def sum_up(db: sqlite3.Connection, mailboxes: list[str]) -> None:
    ids = (msgspec.json.encode(mailboxes).decode(),)
    # Mail can be read before its account is; until then the row counts as no account.
    db.execute("INSERT OR IGNORE INTO mailboxes (id, removed) SELECT value, 1 FROM json_each(?)", ids)
    db.execute(
        """UPDATE mailboxes SET (depth, bytes, oldest, next_expiry, deliveries) = (
            SELECT count(*), coalesce(sum(size), 0), min(accepted), min(expires), coalesce(max(deliveries), 0)
            FROM messages WHERE mailbox = mailboxes.id
        ) WHERE id IN (SELECT value FROM json_each(?))""",
        ids,
    )
