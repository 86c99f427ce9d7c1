"""Waking the node that holds a mailbox's live socket.

The node that stored a message announces it, if another has live sockets. An announcement can be lost, so listeners
look again at the mailboxes of a shard whose `Coverage` has skipped a gap.
"""

import asyncio
from contextlib import suppress
from typing import NoReturn, Protocol

from bridge import timing
from bridge.concurrency import background, beat, each
from bridge.link.broadcast import GatheringBroadcast, Words
from bridge.link.connection import Link
from bridge.mail.mailboxes import Mailboxes
from bridge.mail.presence import OthersLive
from bridge.names import SHARDS, shard_of

_GATHER_SECONDS = 0.005


class Listener(Protocol):
    def wake(self, seq: int) -> None:
        """Called with the sequence that was stored, or with 0 when anything may have been."""

    def doubt_position(self) -> None:
        """Called after an outage. The store may have come back with less, and issue its sequences again."""


class Wakeups:
    def __init__(self, link: Link, mailboxes: Mailboxes, doorbell: GatheringBroadcast) -> None:
        self.listeners: dict[str, set[Listener]] = {}
        self._link = link
        self._mailboxes = mailboxes
        self._doorbell = doorbell
        self._others = OthersLive(link)
        self._news = GatheringBroadcast(link, _GATHER_SECONDS, "wake", opening=[link.node])
        self._wanted, self._listening = asyncio.Event(), asyncio.Event()

    def announce(self, mailbox: str, seq: int) -> None:
        self._doorbell.add("mail")
        self._hear(mailbox, seq)
        if self._others.may_be:
            self._news.add(f"{mailbox}:{seq}")

    async def listen(self, mailbox: str, listener: Listener) -> None:
        self.listeners.setdefault(mailbox, set()).add(listener)
        self._wanted.set()
        await self._listening.wait()

    def leave(self, mailbox: str, listener: Listener) -> None:
        self.listeners[mailbox].discard(listener)
        if not self.listeners[mailbox]:
            del self.listeners[mailbox]

    async def run(self) -> NoReturn:
        """A process with no live socket hears no announcements, which spares it one for every message."""
        async with background(self._news.send), self._others.watching():
            while True:
                await self._wanted.wait()
                async with self._news.listening(self._on_announcement, self._on_outage):
                    self._listening.set()
                    while self.listeners:
                        await beat(timing.WAKEUPS_AUDIT_SECONDS)
                        await self._audit()
                    self._listening.clear()
                    self._wanted.clear()

    def _on_announcement(self, words: Words) -> None:
        for item in words[1:] if words[:1] != [self._link.node] else ():
            # A later version may add to an item, or add other items. If one is skipped here, `_audit` still finds its
            # mail.
            with suppress(ValueError):
                mailbox, seq, *_ = item.split(":")
                self._hear(mailbox, int(seq))

    def _hear(self, mailbox: str, seq: int) -> None:
        self._mailboxes.empties(mailbox).stored(mailbox, seq)
        self._wake(mailbox, seq)

    def _on_outage(self) -> None:
        for listeners in self.listeners.values():
            for listener in listeners:
                listener.doubt_position()

    def _wake(self, mailbox: str, seq: int) -> None:
        for listener in self.listeners.get(mailbox, ()):
            listener.wake(seq)

    async def _audit(self) -> None:
        skipped = await each(self._has_skipped, range(SHARDS))
        for mailbox in self.listeners if any(skipped) else ():
            if skipped[shard_of(mailbox)]:
                self._wake(mailbox, 0)

    async def _has_skipped(self, shard: int) -> bool:
        """Whether a gap has been skipped since the last call."""
        coverage = self._mailboxes.coverages[shard]
        with self._link.faults.reported("checking for missed wake-ups"):
            coverage.matches(await self._mailboxes.shards[shard].state())
        has_skipped, coverage.has_skipped = coverage.has_skipped, False
        return has_skipped
