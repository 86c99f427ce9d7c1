"""The redelivery schedule, which pickup and live mode share. A message that a wallet cannot open blocks no other.

Many wallets acknowledge nothing of a batch in which one message fails. So mail that stays
unacknowledged is delivered in ever smaller groups, and steps aside once it has failed alone.
"""

from dataclasses import dataclass, field

from cachetools import LRUCache

from bridge.log.journal import Journal
from bridge.log.record import Entry

# This many deliveries are made as asked. The next is in a group of at most `_GROUP`, and the one after it alone.
ORDINARY_DELIVERIES = 5
_GROUP = 8
_ALONE = ORDINARY_DELIVERIES + 1
_ASIDE = _ALONE + 1
# While other mail keeps coming, one pickup in this many goes to mail that has stepped aside.
_RETRY_EVERY = 16
_REMEMBERED_MESSAGES = 200_000


@dataclass(slots=True)
class Attempts:
    """How often this node has delivered each message of one mailbox without an ack."""

    counts: dict[str, int] = field(default_factory=dict)
    passed_over: int = 0

    @property
    def ordinary(self) -> bool:
        return max(self.counts.values(), default=0) < ORDINARY_DELIVERIES

    def choose(self, waiting: list[Entry], limit: int) -> list[Entry]:
        active = [entry for entry in waiting if self.counts.get(entry.id, 0) < _ASIDE]
        aside = [entry for entry in waiting if self.counts.get(entry.id, 0) >= _ASIDE]
        tried = self.counts.get(active[0].id, 0) if active else 0
        if aside and not tried:
            self.passed_over += 1
            if not active or self.passed_over >= _RETRY_EVERY:
                self.passed_over = 0
                return [min(aside, key=lambda entry: self.counts[entry.id])]
        if tried < ORDINARY_DELIVERIES:
            return active[:limit]
        return active[: 1 if tried == _ALONE else min(limit, _GROUP)]

    def delivered(self, entries: list[Entry]) -> None:
        for entry in entries:
            count = self.counts.get(entry.id, 0)
            # Only a failure that was its own sets a message aside.
            self.counts[entry.id] = count + 1 if count < _ALONE or len(entries) == 1 else count

    def acknowledged(self, entries: list[Entry]) -> None:
        if max([self.counts.pop(entry.id, 0) for entry in entries], default=0) > _ASIDE:
            # The recipient has recovered, so the rest need not come one at a time.
            self.counts = {key: min(count, ORDINARY_DELIVERIES) for key, count in self.counts.items()}

    def forget_before(self, oldest: Entry) -> None:
        """Older mail was acknowledged through another node. Ids sort by sequence."""
        self.counts = {key: count for key, count in self.counts.items() if key >= oldest.id}

    def keep_only(self, waiting: list[Entry]) -> None:
        self.counts = {entry.id: self.counts[entry.id] for entry in waiting if entry.id in self.counts}


class Deliveries:
    """The one place where this node counts a delivery and tells the journal of it."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._attempts: LRUCache[str, Attempts] = LRUCache(
            _REMEMBERED_MESSAGES,
            getsizeof=lambda attempts: min(len(attempts.counts) + 2, _REMEMBERED_MESSAGES),
        )

    def of(self, mailbox: str) -> Attempts:
        return self._attempts.get(mailbox) or Attempts()

    def fetched(self, mailbox: str, entries: list[Entry]) -> None:
        attempts = self.of(mailbox)
        attempts.delivered(entries)
        self._keep(mailbox, attempts)
        self._journal.delivered(mailbox, entries, live=False)

    def sent_live(self, entry: Entry) -> bool:
        """Returns whether to repeat it. Live delivery sets nothing aside, since the wallet may only be asleep."""
        attempts = self.of(entry.mailbox)
        ordinary = attempts.counts.get(entry.id, 0) < ORDINARY_DELIVERIES
        if ordinary:
            attempts.delivered([entry])
            self._keep(entry.mailbox, attempts)
        self._journal.delivered(entry.mailbox, [entry], live=True)
        return ordinary

    def acknowledged(self, mailbox: str, entries: list[Entry]) -> None:
        attempts = self.of(mailbox)
        attempts.acknowledged(entries)
        self._keep(mailbox, attempts)

    def forget(self, mailbox: str) -> None:
        self._attempts.pop(mailbox, None)

    def _keep(self, mailbox: str, attempts: Attempts) -> None:
        if attempts.counts:
            self._attempts[mailbox] = attempts  # Stored anew, so that the cache learns its size.
        else:
            self.forget(mailbox)
