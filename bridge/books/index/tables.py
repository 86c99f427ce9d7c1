"""What the tables of the index share: how far they have been read, their sums, and the ranges of ids."""

import sqlite3
from collections.abc import Iterable
from typing import Any

import msgspec

from bridge.names import SHARDS


class Read(msgspec.Struct):
    """Through which sequence each stream has been read into the index."""

    log: int = 0
    log_mark: str = ""
    registry: int = 0
    mail: list[int] = msgspec.field(default_factory=lambda: [0] * SHARDS)
    # For each shard, the sequences of stored messages whose header means nothing to this version.
    unreadable: list[set[int]] = msgspec.field(default_factory=lambda: [set() for _ in range(SHARDS)])
    retention: float = float("inf")


class Summary(msgspec.Struct):
    """What is counted in memory, and stored with each commit."""

    read: Read = msgspec.field(default_factory=Read)
    accounts: int = 0
    records: int = 0
    bytes: int = 0
    shard_depths: list[int] = msgspec.field(default_factory=lambda: [0] * SHARDS)
    ages: dict[int, int] = {}
    traffic: dict[int, dict[str, int]] = {}
    log_bytes: dict[str, int] = {}


def outcome_id(message_id: str) -> str:
    return f"{message_id}.outcome"


def ids_between(shard: int, after: int, through: int | None) -> tuple[str, str]:
    """Exclusive bounds for the ids of these sequences' messages, and of their events."""
    return f"{shard:x}{after:011x}g", f"{shard:x}g" if through is None else f"{shard:x}{through:011x}g"


def among(db: sqlite3.Connection, query: str, keys: Iterable[Any]) -> sqlite3.Cursor:
    """Runs a query that takes the keys as one JSON list."""
    return db.execute(query, (msgspec.json.encode(list(keys)).decode(),))
