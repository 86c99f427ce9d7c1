"""Carrying out the log's outcomes: deleting the mail, and counting it for its wallet. Any step may be repeated."""

from collections import Counter, deque
from dataclasses import dataclass, field

from bridge.accounts.registry import Registry
from bridge.concurrency import each
from bridge.errors import Fault, StoreFull
from bridge.log.events import Event
from bridge.log.record import sequence_of
from bridge.mail.mailboxes import Mailboxes


@dataclass(frozen=True, slots=True)
class _Counts:
    """The expired and lost mail in one batch of the log, by mailbox."""

    log_seq: int
    until: float
    expired: Counter[str] = field(default_factory=Counter)
    lost: Counter[str] = field(default_factory=Counter)


class Removals:
    def __init__(self, mailboxes: Mailboxes, registry: Registry) -> None:
        self._mailboxes = mailboxes
        self._registry = registry
        self._faults = mailboxes.link.faults
        self._counts: deque[_Counts] = deque()
        self._messages: list[tuple[str, str]] = []

    def follow(self, outcomes: list[Event], log_seq: int) -> None:
        if not (failures := [event for event in outcomes if event.data.reason]):
            return
        counts = _Counts(log_seq, max(event.time for event in failures).timestamp())
        for event in failures:
            assert event.subject and event.data.message
            # Lost mail may still be on another replica, and is delivered if it turns up.
            if event.data.reason != "lost":
                self.add(event.subject, event.data.message)
            if event.data.reason == "expired":
                counts.expired[event.subject] += 1
            elif event.data.reason == "lost":
                counts.lost[event.subject] += 1
        self._counts.append(counts)

    def add(self, mailbox: str, message_id: str) -> None:
        self._messages.append((mailbox, message_id))

    async def carry_out(self) -> None:
        """Only an outage interrupts it. One record or message that is at fault must not hold up the others."""
        while self._counts:
            await each(self._count, list(self._counts[0].expired | self._counts[0].lost))
            self._counts.popleft()
        await each(self._delete, self._messages)
        self._messages = []

    async def _count(self, mailbox: str) -> None:
        counts = self._counts[0]
        try:
            await self._registry.count_expired(
                mailbox, counts.expired[mailbox], counts.log_seq, counts.until, counts.lost[mailbox]
            )
        except (StoreFull, Fault) as error:
            self._faults.report("counting a wallet's expired or lost mail", error)

    async def _delete(self, message: tuple[str, str]) -> None:
        """If a deletion fails halfway, a restart of NATS brings the message back. The recheck then adds it again."""
        try:
            if await self._mailboxes.find(*message):
                await self._mailboxes.stream(message[0]).delete(sequence_of(message[1]))
        except Fault as error:
            self._faults.report("deleting mail that has an outcome", error)
