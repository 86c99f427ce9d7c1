"""Collecting mail, by polling or live, and acknowledging only what was handled.

Mail is fetched in passes. A pass asks for what lies behind the newest message that the wallet has seen and left
queued, so mail that stays, or that a handler is busy with, is neither in the way nor fetched again.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from math import inf
from typing import NoReturn

import anyio
from cachetools import LRUCache

from bridge.concurrency import background
from mediator.client.errors import WalletError
from mediator.client.handling import Handlers, Jobs
from mediator.client.home import Home
from mediator.client.link import MAX_DELIVERY_MESSAGES
from mediator.client.live import LiveFrames, live
from mediator.client.mail import Letter, Unreadable, id_of
from mediator.client.mailbox import RemoteMailbox
from mediator.client.transport import BACKOFF
from mediator.didcomm.errors import BAD_DID, ResolutionBusy
from mediator.didcomm.v2.message import Attachment

log = logging.getLogger("mediator.client")

PAGE_SIZE = 20
# Pages grow by this factor with the mail that stays queued, since more of the kind may follow.
PAGE_GROWTH = 8
REMEMBERED_IDS = 10_000
ACK_DELAY_SECONDS = 0.5
LIVE_RECHECK_SECONDS = 300.0
STEADY_SECONDS = 10.0
PARTING_ACK_SECONDS = 2.0


@dataclass
class Memory:
    """What one `drain` or `receive` leaves to the next."""

    failures: LRUCache[str, int] = field(default_factory=lambda: LRUCache(REMEMBERED_IDS))
    reported: LRUCache[str, bool] = field(default_factory=lambda: LRUCache(REMEMBERED_IDS))
    # The envelopes at the front of the mailbox that will never open.
    junk: list[str] = field(default_factory=list)


@dataclass
class _Pass:
    from_start: bool
    seen: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Unopened:
    """An envelope whose sender's DID could not be resolved. That may change."""

    attachment: Attachment
    failures: int
    due: float


class Receiver:
    def __init__(self, mailbox: RemoteMailbox, handlers: Handlers, memory: Memory, *, once: bool) -> None:
        self._mailbox = mailbox
        self._handlers = handlers
        self._memory = memory
        self._once = once
        self._wake = asyncio.Event()
        self._jobs = Jobs(handlers, memory.failures, self._wake.set, once=once)
        # All that was seen and is not acknowledged, in the mailbox's order, and whether it is junk.
        self._held = dict.fromkeys([] if handlers.on_unreadable else memory.junk, True)
        self._unopened: dict[str, _Unopened] = {}
        # A live delivery can cross a fetch, and an ack can be lost. Neither should run the handler twice.
        self._acknowledged: LRUCache[str, bool] = LRUCache(REMEMBERED_IDS)
        self._pass: _Pass | None = None
        self._passed_at = self._holding_since = -inf

    async def drain(self) -> int:
        async with self._handling():
            await self._collect(None)
        return self._jobs.letters_handled

    async def receive(self, home: Home, *, on_socket: bool) -> NoReturn:
        failures = 0
        async with self._handling():
            while True:
                started = anyio.current_time()
                try:
                    await (self._listen(home) if on_socket else self._collect(None))
                except WalletError as error:
                    if not error.passing:
                        raise
                    worked = self._passed_at > started and anyio.current_time() - started > STEADY_SECONDS
                    failures = 1 if worked else failures + 1
                    pause = BACKOFF.pause(failures, error.retry_after)
                    log.warning("Trying again in %.1f s. %s", pause, error)
                    await anyio.sleep(pause)
        raise AssertionError("the loop ends only with an exception")

    @asynccontextmanager
    async def _handling(self) -> AsyncIterator[None]:
        """Handlers run beside the collecting, so that a lost connection interrupts none."""
        try:
            async with background(self._jobs.run):
                yield
        except anyio.get_cancelled_exc_class():
            # Spare the next run a repeat of what this one has finished.
            if self._jobs.finished:
                with anyio.move_on_after(PARTING_ACK_SECONDS, shield=True), suppress(WalletError):
                    await self._acknowledge()
            raise
        finally:
            self._memory.junk = list(takewhile(self._held.__getitem__, self._held))

    async def _listen(self, home: Home) -> None:
        account = self._mailbox.account
        link = await account.link()
        try:
            async with live(link, await home.http(), self._wake.set) as frames:
                await self._collect(frames)
        except WalletError as error:
            if not await account.is_outdated(link, error):
                raise

    async def _collect(self, frames: LiveFrames | None) -> None:
        """Does one thing at a time, so that a fetch never names a message that an ack is deleting."""
        jobs = self._jobs
        # Live mode leaves the backlog alone, so it is fetched: after going live, to leave no gap.
        self._pass = _Pass(from_start=not self._held)
        while True:
            self._wake.clear()
            now, ack_due = anyio.current_time(), self._ack_due()
            if not self._pass and ((frames and frames.overflowed) or self._pass_due(frames) <= now):
                self._pass = _Pass(from_start=not self._held)
                await self._open_again()
            elif ack_due <= now:
                await self._acknowledge()
            elif self._pass and jobs.wants_more:
                if frames:
                    frames.overflowed = False
                await self._fetch(self._pass)
            elif frames and frames.are_waiting and not self._pass and not jobs.is_full:
                await self._take([one for one in await frames.take() if one.id not in self._acknowledged])
            elif self._once and not self._pass and jobs.is_done:
                return
            else:
                with anyio.move_on_at(ack_due if self._pass else min(ack_due, self._pass_due(frames))):
                    await self._wake.wait()

    def _ack_due(self) -> float:
        jobs = self._jobs
        if not jobs.finished:
            return inf
        page_is_done = len(jobs.finished) >= PAGE_SIZE or jobs.is_idle
        return -inf if page_is_done else jobs.first_finished_at + ACK_DELAY_SECONDS

    def _pass_due(self, frames: LiveFrames | None) -> float:
        interval = self._handlers.interval
        if self._once:
            return inf
        if not frames:
            return self._passed_at + interval
        # A mediator may hold back live deliveries while mail stays unacknowledged.
        stuck = max(self._passed_at, self._holding_since) + interval if self._held else inf
        return min(stuck, self._passed_at + LIVE_RECHECK_SECONDS)

    async def _acknowledge(self) -> None:
        ids = list(self._jobs.finished)
        status = await self._mailbox.ack(ids)
        del self._jobs.finished[: len(ids)]
        for id in ids:
            self._held.pop(id, None)
            self._acknowledged[id] = True
        if self._pass and not status.message_count and not self._held:
            self._end_pass()

    async def _fetch(self, this: _Pass) -> None:
        after = next(reversed(self._held), "")
        if this.from_start and after not in this.seen:
            after = ""
        limit = min(max(PAGE_SIZE, PAGE_GROWTH * len(self._held)), MAX_DELIVERY_MESSAGES)
        reply = await self._mailbox.request(limit, after=after)
        ids = [id_of(attachment) for attachment in reply.attachments]
        if not this.seen.issuperset(ids):
            await self._take(reply.attachments)
            this.seen.update(ids)
            for id in ids:
                self._held[id] = self._held.pop(id)
        elif this.from_start:
            for id in self._held.keys() - this.seen:
                self._forget(id)
            self._end_pass()
        elif isinstance(count := reply.body.get("message_count"), int) and count < len(self._held):
            # Something has expired or been purged. Only a look at everything shows what.
            self._pass = _Pass(from_start=True)
        else:
            self._end_pass()

    def _end_pass(self) -> None:
        self._pass, self._passed_at = None, anyio.current_time()

    def _forget(self, id: str) -> None:
        del self._held[id]
        self._unopened.pop(id, None)
        self._jobs.drop(id)

    async def _take(self, attachments: Sequence[Attachment]) -> None:
        new = [one for one in attachments if id_of(one) not in self._held]
        unhandled = [one for one in new if one.id not in self._acknowledged]
        items = await self._mailbox.open(unhandled)
        if not self._held:
            self._holding_since = anyio.current_time()
        for id in map(id_of, new):
            self._held[id] = False
            if id in self._acknowledged:
                self._jobs.finish(id)
        for attachment, item in zip(unhandled, items, strict=True):
            self._sort(attachment, item, 0)

    async def _open_again(self) -> None:
        due = [waiting for waiting in self._unopened.values() if waiting.due <= anyio.current_time()][
            :PAGE_SIZE
        ]
        items = await self._mailbox.open([waiting.attachment for waiting in due])
        for waiting, item in zip(due, items, strict=True):
            del self._unopened[item.id]
            self._sort(waiting.attachment, item, waiting.failures)

    def _sort(self, attachment: Attachment, item: Letter | Unreadable, failures: int) -> None:
        if isinstance(item, Letter) or (
            self._handlers.on_unreadable and not isinstance(item.error, ResolutionBusy)
        ):
            self._jobs.add(item)
            return
        if item.error.code == BAD_DID:
            due = anyio.current_time() + self._handlers.pause(failures + 1)
            self._unopened[item.id] = _Unopened(attachment, failures + 1, due)
        else:
            self._held[item.id] = True
        if item.id not in self._memory.reported:
            self._memory.reported[item.id] = True
            log.warning("Message %r cannot be opened, and stays queued: %s", item.id, item.error)
