"""Checking what a consumer delivered against the stream's leader.

On a cluster a consumer usually stands on a follower. One that lags would deliver mail that was acknowledged. One
that is damaged would pass over mail, which the deletion of everything up to the acknowledged batch would then take.
"""

from bridge.concurrency import each
from bridge.link.consumers import Consumer
from bridge.link.streams import State
from bridge.mail.mailboxes import Mailboxes
from bridge.mail.record import Entry

# A follower that holds a write applies it with the leader's next heartbeat, which comes every second.
_APPLIED_SECONDS = 2.0


async def leader_agrees(mailboxes: Mailboxes, state: State, consumer: Consumer, batch: list[Entry]) -> bool:
    """Whether the batch is the mailbox's oldest mail. `state` is the leader's, with the mailbox's count."""
    on_leader = not mailboxes.replicated or consumer.server == state.leader
    if on_leader or await _same_by_count(mailboxes, state, consumer, batch):
        return True
    mailbox, sequences = batch[0].mailbox, [entry.seq for entry in batch]
    following = await each(lambda seq: mailboxes.after(mailbox, seq), [0, *sequences[:-1]])
    return [stored and stored.seq for stored in following] == sequences


async def _same_by_count(mailboxes: Mailboxes, state: State, consumer: Consumer, batch: list[Entry]) -> bool:
    """A follower that has the newest message, and as many as the leader, has missed no deletion."""
    if len(batch) == 1 or len(batch) + consumer.pending != sum(state.subjects.values()):
        return False
    if not (stored := await mailboxes.newest(batch[0].mailbox)):
        return False
    if stored.seq == batch[-1].seq:
        return True
    applied = mailboxes.link.clock.now() - _APPLIED_SECONDS
    settled = any(entry.accepted < applied for entry in mailboxes.entries([stored]))
    return settled and consumer.server in state.up_to_date
