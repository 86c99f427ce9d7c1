"""Live delivery: mail for one socket, a message at a time, as it is stored. It holds no consumer."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio
from anyio.lowlevel import checkpoint

from bridge import timing
from bridge.accounts.records import Recipient
from bridge.errors import StoreError
from bridge.log.record import Mail, sequence_of
from bridge.mail.access import Access
from bridge.mail.mailboxes import Mailboxes
from bridge.mail.presence import Announcer
from bridge.mail.reader import Reader
from bridge.mail.redelivery import Deliveries
from bridge.mail.wakeups import Wakeups

_REMEMBERED_REPEATS = 1000
_RETRY_SECONDS = 1.0

Turn = Callable[[], Awaitable[object]]


class Feed:
    """Yields mail in order, and ends when the account is blocked, removed or rotated. It outlasts outages.

    Call `handed_over` for each message once it has been written to the socket.
    """

    def __init__(self, live: "Live", owner: Recipient, turn: Turn, *, repeat: bool) -> None:
        self.position = 0
        self._repeat = repeat
        self._live = live
        self._owner = owner
        self._mailbox = owner.mailbox
        self._turn = turn
        self._announced = 0
        # Mail may have been stored that no wake-up named, so the mailbox is read until nothing follows.
        self._unsure = True
        self._ended = False
        # When `position` was last known to be right, and how many outages since then `_rewind` has yet to handle.
        self._right_at = live.mailboxes.link.clock.now()
        self._outages = 0
        self._wakeup = asyncio.Event()
        # When each message is due again, and its id. An idle feed holds no queue, since an empty one is large.
        self._repeats: deque[tuple[float, str]] | None = None

    def wake(self, seq: int) -> None:
        self._announced = max(self._announced, seq)
        self._unsure |= not seq
        self._wakeup.set()

    def doubt_position(self) -> None:
        self._outages += 1

    def end(self) -> None:
        self._ended = True
        self._wakeup.set()

    def __aiter__(self) -> "Feed":
        return self

    async def __anext__(self) -> Mail:
        mail = None
        while not self._ended:
            self._wakeup.clear()
            try:
                mail = mail or await self._new() or await self._repeated()
                if mail and await self._still_allowed():
                    return mail
            except StoreError as error:
                self._live.mailboxes.link.faults.report("live delivery", error)
                self._unsure = True
                await anyio.sleep(_RETRY_SECONDS)
                continue
            with anyio.move_on_after(self._repeats[0][0] - time.monotonic() if self._repeats else None):
                await self._wakeup.wait()
        raise StopAsyncIteration

    def handed_over(self, mail: Mail) -> None:
        """Counts and logs the delivery."""
        again = self._live.deliveries.sent_live(mail.entry)
        if again and self._repeat:
            self._repeats = self._repeats or deque(maxlen=_REMEMBERED_REPEATS)
            self._repeats.append((time.monotonic() + timing.REPEAT_LIVE_SECONDS, mail.entry.id))

    async def _still_allowed(self) -> bool:
        if not await self._live.access.holds(self._owner):
            self.end()
        return not self._ended

    async def _rewind(self) -> None:
        """A store that was damaged or restored gives out sequences again, so new mail may lie behind the position."""
        mailboxes, since, outages = self._live.mailboxes, self._right_at, self._outages
        now = mailboxes.link.clock.now()
        if mailboxes.link.clock.is_future(since):
            since = 0  # The clock was set back, so any of the mail may be new.
        last = (await mailboxes.stream(self._mailbox).state()).last_seq
        newer = [entry.seq - 1 for entry in await mailboxes.listing(self._mailbox) if entry.accepted > since]
        self.position, self._right_at, self._unsure = min(self.position, last, *newer), now, True
        self._outages -= outages

    async def _new(self) -> Mail | None:
        if self._outages:
            await self._turn()
            await self._rewind()
        while self._unsure or self._announced > self.position:
            await self._turn()
            if not self.position:
                # A leader that has lost mail would have the feed skip the backlog, so compare the replicas first.
                stream = self._live.mailboxes.stream(self._mailbox)
                await stream.copies.fullest(await stream.recent_state())
            unsure, announced = self._unsure, self._announced
            self._unsure, self._announced = False, 0
            if not (page := await self._live.reader.page(self._mailbox, self.position)):
                continue  # The position stays: a server that lost the write gives its sequence out again.
            self.position, self._announced = page[0].entry.seq, max(self._announced, announced)
            self._unsure |= unsure
            if not self._outages:
                self._right_at = self._live.mailboxes.link.clock.now()
            return page[0]
        return None

    async def _repeated(self) -> Mail | None:
        while self._repeats and self._repeats[0][0] <= time.monotonic():
            await self._turn()
            message_id = self._repeats[0][1]
            page = await self._live.reader.page(self._mailbox, sequence_of(message_id) - 1)
            self._repeats.popleft()
            if page and page[0].entry.id == message_id:
                return page[0]
        self._repeats = self._repeats or None
        return None


class Live:
    def __init__(
        self,
        mailboxes: Mailboxes,
        reader: Reader,
        deliveries: Deliveries,
        wakeups: Wakeups,
        announcer: Announcer,
        access: Access,
    ) -> None:
        self.mailboxes = mailboxes
        self.reader = reader
        self.deliveries = deliveries
        self.access = access
        self._wakeups = wakeups
        self._announcer = announcer

    @asynccontextmanager
    async def feed(
        self, owner: Recipient, *, backlog: bool, repeat: bool, turn: Turn = checkpoint
    ) -> AsyncIterator[Feed]:
        """With `backlog`, the feed begins with what is queued. With `repeat`, unacknowledged mail comes again.

        `turn` is awaited before each read, so that one client's many sockets do not queue ahead of all others.
        """
        feed, mailbox = Feed(self, owner, turn, repeat=repeat), owner.mailbox
        try:
            await self._wakeups.listen(mailbox, feed)
            if not backlog:
                feed.position = (await self.mailboxes.stream(mailbox).state()).last_seq
            self._announcer.changed(mailbox)
            with self.access.watching(owner, feed.end):
                yield feed
        finally:
            self._wakeups.leave(mailbox, feed)
            self._announcer.changed(mailbox)
