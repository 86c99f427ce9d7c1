"""Standing by to be the bookkeeper with an index that is kept current, and being it."""

import logging
import sqlite3
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NoReturn

import anyio

from bridge.accounts.keylists import Keylists
from bridge.books.cache import Cache
from bridge.books.checkpoint import Checkpoint, books_duty
from bridge.books.figures import Figures, figures_of
from bridge.books.fold import Mirror, Stale
from bridge.books.index.database import Index
from bridge.books.journal_reader import JournalReader
from bridge.books.queries.answers import Queries
from bridge.books.question_service import QuestionService
from bridge.books.replica_health import ReplicaWatch
from bridge.books.shift import Follower
from bridge.books.sources import Sources
from bridge.concurrency import background
from bridge.limits import Limits
from bridge.link.duty import Deposed
from bridge.link.tail import WentBack
from bridge.mail.presence import Presence

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.25
_STANDBY_SECONDS = 1.0
# A node that has a long rebuild ahead leaves this much time to one whose index is current.
_HEAD_START_SECONDS = 2.0
# When a round takes this long, the journal's notes are set aside meanwhile.
_HELD_UP_SECONDS = 1.0
_PROGRESS_SECONDS = 10


async def _close(part: Mirror | JournalReader | Follower) -> None:
    with anyio.move_on_after(1, shield=True):
        await part.close()


@contextmanager
def _stale_if_cut_back() -> Iterator[None]:
    try:
        yield
    except WentBack as cut:
        raise Stale(str(cut)) from cut


class Bookkeeper:
    def __init__(self, sources: Sources, limits: Limits) -> None:
        self._sources = sources
        self._limits = limits
        self._faults = sources.link.faults
        self._keylists = Keylists(sources.registry_records, sources.registry, limits)
        self._duty = books_duty(sources.link)
        self.questions = QuestionService(sources.link, self._duty)
        self.replicas = ReplicaWatch(sources.link)
        # Set while this node is the bookkeeper, once its index has caught up.
        self.follower: Follower | None = None

    async def figures(self, expiring_before: float) -> Figures | None:
        """None unless this node keeps the books and has caught up."""
        if (follower := self.follower) is None or not follower.ready:
            return None
        async with follower.index.summed() as index:
            return figures_of(index, follower.checkpoint, expiring_before) if index else None

    async def run(self, cache_file: Path | None = None) -> None:
        sources = self._sources
        cache = Cache(
            cache_file, sources.log.source, sources.link.clock.now, lambda i: Queries(i, (), {}, self._limits)
        )
        while True:
            # Closing drops what the index has not committed, which may be more than the log has taken.
            try:
                with closing(cache.open()) as index:
                    await self._stand_by_and_serve(index)
            except Stale as reason:
                log.info("the bookkeeper's index is built anew: %s", reason)
                cache.discard()
                await anyio.sleep(_ROUND_SECONDS)
                continue
            except Deposed:
                log.info("another node has taken over the books")
            except sqlite3.DatabaseError as error:
                log.error("the bookkeeper's index failed, and is built anew: %s", error)
                cache.failed(error)
            except Exception:
                # Mail keeps flowing without the books, so a fault here must not end the node.
                log.exception("the bookkeeper failed, and starts again")
                cache.discard()
            await anyio.sleep(1)

    async def _stand_by_and_serve(self, index: Index) -> None:
        sources, totals = self._sources, dict[str, int]()
        presence, mirror = Presence(sources.link), Mirror(sources, index)
        queries = Queries(index, presence, totals, self._limits)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(_close, mirror)
            checkpoint = await stack.enter_async_context(self._duty.held(self._standing_by(mirror)))
            log.debug("this node keeps the books")
            totals.update(checkpoint.totals)
            checkpoint.totals = totals
            journal = JournalReader(sources.journal, index, checkpoint.journal)
            stack.push_async_callback(_close, journal)
            async with (
                self.questions.answering(lambda: self.follower, lambda: mirror.progress, queries),
                background(partial(self._while_held_up, journal, mirror), self.replicas.run),
            ):
                await self._catch_up(mirror, journal, checkpoint)
                follower = Follower(sources, self._keylists, self._duty, checkpoint, index, journal, presence)
                stack.push_async_callback(_close, follower)
                self.follower = follower
                try:
                    async with presence.watching():
                        await self._serve(follower)
                finally:
                    self.follower = None

    @asynccontextmanager
    async def _standing_by(self, mirror: Mirror) -> AsyncIterator[None]:
        current = anyio.Event()

        async def keep_current() -> None:
            while True:
                with self._faults.reported("keeping the index current"), _stale_if_cut_back():
                    await mirror.catch_up(await self._duty.read() or Checkpoint())
                    current.set()
                await anyio.sleep(_STANDBY_SECONDS)

        async with background(keep_current):
            with anyio.move_on_after(_HEAD_START_SECONDS):
                await current.wait()
            yield

    async def _catch_up(self, mirror: Mirror, journal: JournalReader, checkpoint: Checkpoint) -> None:
        while True:
            with self._faults.reported("rebuilding the index"), _stale_if_cut_back():
                await journal.end()
                await mirror.catch_up(checkpoint)
                return await mirror.close()
            await anyio.sleep(_ROUND_SECONDS)

    async def _serve(self, follower: Follower) -> NoReturn:
        while True:
            with self._faults.reported("keeping the books"), _stale_if_cut_back():
                if await follower.work():
                    continue
            await anyio.sleep(_ROUND_SECONDS)

    async def _while_held_up(self, journal: JournalReader, mirror: Mirror) -> None:
        told_at = time.monotonic()
        while True:
            await anyio.sleep(_HELD_UP_SECONDS / 4)
            if self.follower is None or time.monotonic() - self.follower.round_began > _HELD_UP_SECONDS:
                with self._faults.reported("setting the journal's notes aside"):
                    await journal.set_aside()
            if self.follower is None and time.monotonic() - told_at > _PROGRESS_SECONDS:
                log.info("the bookkeeper is rebuilding its index: %d%% done", mirror.progress * 100)
                told_at = time.monotonic()
