"""The file that keeps the index between starts. It is a cache: safe to delete, and dropped at the least doubt."""

import hashlib
import logging
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from bridge.books.index.database import Index
from bridge.books.index.events import LABELS
from bridge.errors import Unreadable

log = logging.getLogger(__name__)

# Raise it when a stored value changes its meaning. A changed schema needs no such step.
_VERSION = 1
# The lock is held from the first access on, which keeps a second node out. With these two settings, a power cut can
# take the last commits, but cannot leave half of one.
_PRAGMAS = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"


class Cache:
    def __init__(
        self, path: Path | None, store_id: str, now: Callable[[], float], prepare: Callable[[Index], object]
    ) -> None:
        """Without a path, every index is a temporary one. `prepare` adds what questions need to the schema."""
        self._path = path
        self._now = now
        with closing(Index(now)) as blank:
            prepare(blank)
            schema = blank.db.execute("SELECT sql FROM sqlite_master ORDER BY name").fetchall()
        self._identity = hashlib.sha256(repr((_VERSION, store_id, LABELS, schema)).encode()).hexdigest()

    def open(self) -> Index:
        """What the file holds, or else an empty index."""
        while path := self._path:
            try:
                return self._open(path)
            except (OSError, sqlite3.OperationalError) as error:
                self._do_without(error)
            except (sqlite3.DatabaseError, Unreadable) as error:
                log.info("the bookkeeper's cache is of no use, and is made anew: %s", error)
                self.discard()
        return Index(self._now)

    def _open(self, path: Path) -> Index:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        db = sqlite3.connect(path, timeout=0, check_same_thread=False)
        try:
            db.executescript(_PRAGMAS)
            return Index(self._now, db, self._identity)
        except BaseException:
            db.close()
            raise

    def discard(self) -> None:
        """The index must be closed."""
        if path := self._path:
            try:
                path.with_name(f"{path.name}-wal").unlink(missing_ok=True)
                path.unlink(missing_ok=True)
            except OSError as error:
                self._do_without(error)

    def failed(self, error: sqlite3.DatabaseError) -> None:
        """After an error of the index, which is closed by now. A full disk is left to the mail."""
        self.discard()
        if isinstance(error, sqlite3.OperationalError):
            self._do_without(error)

    def _do_without(self, error: Exception) -> None:
        if self._path:
            log.warning(
                "the bookkeeper cannot use %s, so the next start will be slower: %s", self._path, error
            )
        self._path = None
