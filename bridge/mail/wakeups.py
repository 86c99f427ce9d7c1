"""Waking the node that holds a mailbox's live socket.

The node that stored a message announces it, if another has live sockets. An announcement can be lost, so listeners
compare what they heard with each shard's last sequence, and look again at the mailboxes of a shard with a gap.
"""

import asyncio
from contextlib import suppress
from typing import NoReturn, Protocol

from bridge.concurrency import background, beat, each
from bridge.link.broadcast import GatheringBroadcast, Words
from bridge.link.connection import Link
from bridge.link.streams import Stream
from bridge.mail.mailboxes import Mailboxes
from bridge.mail.presence import OthersLive
from bridge.names import SHARDS, shard_of

_AUDIT_SECONDS = 1.0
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
        self._heard: list[set[int]] = []
        # The last two readings of every shard's last sequence. What lies between has had time to be announced.
        self._readings: list[list[int]] = []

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
                self._heard, self._readings = [set() for _ in range(SHARDS)], []
                async with self._news.listening(self._on_announcement, self._on_outage):
                    self._listening.set()
                    while self.listeners:
                        await beat(_AUDIT_SECONDS)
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
        if self._listening.is_set():
            self._heard[shard_of(mailbox)].add(seq)
            self._wake(mailbox, seq)

    def _on_outage(self) -> None:
        for listeners in self.listeners.values():
            for listener in listeners:
                listener.doubt_position()

    def _wake(self, mailbox: str, seq: int) -> None:
        for listener in self.listeners.get(mailbox, ()):
            listener.wake(seq)

    async def _audit(self) -> None:
        """Wakes the mailboxes of each shard that stored a sequence which was not announced."""
        previous = self._readings[-1] if self._readings else [0] * SHARDS
        reading = await each(_last_sequence, self._mailboxes.shards)
        reading = [before if now is None else now for now, before in zip(reading, previous, strict=True)]
        doubtful = set(range(SHARDS)) if not self._readings else set()
        if len(self._readings) == 2:
            for shard, (start, end) in enumerate(zip(*self._readings, strict=True)):
                heard = self._heard[shard]
                if sum(start < seq <= end for seq in heard) != end - start:
                    doubtful.add(shard)
                self._heard[shard] = {seq for seq in heard if seq > end}
        self._readings = [*self._readings[-1:], [seq or 0 for seq in reading]]
        for mailbox in self.listeners if doubtful else ():
            if shard_of(mailbox) in doubtful:
                self._wake(mailbox, 0)


async def _last_sequence(stream: Stream) -> int | None:
    with stream.link.faults.reported("checking for missed wake-ups"):
        return (await stream.state()).last_seq
    return None
