"""A *drain* reads one mailbox in order, page by page, through one explicit-ack consumer."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from bridge.link.consumers import Consumer, Pulled
from bridge.link.streams import State, Stored
from bridge.link.versions import keeps_purges
from bridge.log.record import Entry, Mail
from bridge.mail.mailboxes import Mailboxes
from bridge.mail.replicas import View, complete_before, leader_agrees
from bridge.mail.vouched import Vouched

# From a follower, this many pages are pulled at once. That saves pulls. And if they reach the mailbox's end, one read
# of the leader is enough to check a page.
FOLLOWERS_PAGES = 4


class Drain:
    """Its consumer has read the mailbox from the start. After an error or an empty page it is of no further use."""

    def __init__(self, mailboxes: Mailboxes, vouched: Vouched, mailbox: str, consumer: Consumer) -> None:
        # By id, oldest first: what was delivered, and the subject that acknowledges it.
        self.unacknowledged: dict[str, tuple[Entry, str]] = {}
        # A purge deletes everything up to a sequence. So it may delete those messages only while this is true: no
        # replica holds other mail before or between them.
        self._gapless = False
        # The servers that hold the mailbox. Each applies a purge by itself, so each must be able to keep it.
        self._holders = [consumer.server]
        self.consumer = consumer
        self._mailboxes = mailboxes
        self._vouched = vouched
        self._mailbox = mailbox
        self._subject = mailboxes.subject(mailbox)
        # What has been pulled and not yet delivered, and the most bytes that it may be.
        self._ahead: list[Pulled] = []
        self._max_bytes = 0
        self._complete_before = 0.0
        # Whether the consumer is known to have skipped no message that the leader counts.
        self._pulled_all = True

    @property
    def reads_ahead(self) -> bool:
        return bool(self._ahead)

    @property
    def kilobytes(self) -> int:
        """About how much memory it takes."""
        return 10 + len(self.unacknowledged) + sum(1 + len(pulled.data) // 1024 for pulled in self._ahead)

    def can_give(self, after: int, count: int, max_bytes: int) -> bool:
        """Whether its next page is the mail behind the sequence `after`, or for 0 the oldest."""
        if last := next(reversed(self.unacknowledged.values()), None):
            # On a cluster, a page is checked against the mailbox's count. That works only for the oldest mail.
            follows = after == last[0].seq and not self._mailboxes.replicated
            return follows and self.consumer.pending > 0 and not self.consumer.spent
        if after:
            return False
        if self._ahead:
            return count <= len(self._ahead) and max_bytes >= self._max_bytes
        return not self.consumer.spent

    async def next_page(
        self, state: State, count: int, max_bytes: int, opened: Callable[[Sequence[Stored]], list[Mail]]
    ) -> list[Mail]:
        """The next page of mail. `state` has the mailbox's count.

        The page is empty if the leader's copy has other mail first, or if a message is unreadable or has expired.
        """
        replicated = self._mailboxes.replicated
        # What was pulled earlier may be out of date, wherever it came from.
        from_leader = not self._ahead and self.consumer.server == state.leader
        if not self._ahead:
            await self._pull(
                state, count if from_leader or not replicated else count * FOLLOWERS_PAGES, max_bytes
            )
        pulled, self._ahead = self._ahead, self._ahead[count:]
        page = opened([message for message in pulled[:count] if message.subject == self._subject])
        if not page or len(page) < len(pulled[:count]):
            return []
        view = View(len(pulled) + self.consumer.pending, pulled[-1].seq, self._complete_before)
        # A reused consumer can be moved forward by a late purge of its previous mailbox. It then counts too few.
        whole = from_leader and view.messages >= sum(state.subjects.values())
        entries = [mail.entry for mail in page]
        if replicated and not (whole or await leader_agrees(self._mailboxes, state, view, entries)):
            return []
        self._gapless = self._pulled_all and self._vouched.covers(self._mailbox, state)
        if self._gapless and replicated and view.messages < sum(state.subjects.values()):
            # The counts differ, so the page was confirmed by single reads. A new leader may have answered those, and
            # nobody has vouched for that one.
            self._gapless = (await self._mailboxes.stream(self._mailbox).state()).term == state.term
        if state.leader:
            self._holders = [state.leader, *state.reachable, *state.offline]
        self.unacknowledged |= {e.id: (e, p.ack_subject) for e, p in zip(entries, pulled, strict=False)}
        return page

    async def _pull(self, state: State, count: int, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._complete_before = complete_before(self._mailboxes, state, self.consumer.server)
        consumer, count = self.consumer, min(count, *state.subjects.values())
        async with self._mailboxes.reading_bodies:
            self._ahead = await consumer.pull(count, max_bytes)
        # A server skips a damaged record but still counts it. So the counts show that nothing was skipped only at the
        # mailbox's end. Before the end, only the leader's copy is trusted: the bookkeeper has read all of it.
        full = consumer.server == state.leader and (len(self._ahead) == count or consumer.spent)
        self._pulled_all &= state.leader is None or full or not consumer.pending

    def named_by(self, message_ids: set[str]) -> tuple[list[Entry], list[Entry]]:
        """The unacknowledged messages with these ids, and the oldest of them that one purge may delete."""
        known = self.unacknowledged
        may_purge = self._gapless and keeps_purges(self._mailboxes.link.oldest_release(self._holders))
        oldest = takewhile(message_ids.__contains__, known) if may_purge else ()
        return [known[key][0] for key in message_ids if key in known], [known[key][0] for key in oldest]

    async def acknowledge(self, message_ids: set[str]) -> bool:
        """Returns whether the drain goes on. One that ends has no use for the acks."""
        subjects = [self.unacknowledged.pop(key)[1] for key in message_ids & self.unacknowledged.keys()]
        if goes_on := bool(self.unacknowledged or self._ahead or self.consumer.pending):
            await self.consumer.acknowledge(subjects)
        return goes_on
