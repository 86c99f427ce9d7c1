"""Checking what a consumer delivered against the stream's leader.

On a cluster a consumer usually stands on a follower. One that lags would deliver mail that was acknowledged. One
that is damaged would pass over mail.
"""

import math
from typing import NamedTuple

from bridge import timing
from bridge.concurrency import each
from bridge.link.streams import State
from bridge.log.record import Entry
from bridge.mail.mailboxes import Mailboxes


class View(NamedTuple):
    """A mailbox as a replica had it at a pull."""

    messages: int
    last_pulled: int
    # It had all mail that was accepted before this time.
    complete_before: float


def complete_before(mailboxes: Mailboxes, state: State, server: str) -> float:
    return (
        mailboxes.link.clock.now() - timing.FOLLOWER_LAG_SECONDS if server in state.up_to_date else -math.inf
    )


async def leader_agrees(mailboxes: Mailboxes, state: State, view: View, batch: list[Entry]) -> bool:
    """Whether the leader too has `batch`, the start of the view, as the oldest mail. `state` has the leader's count."""
    if len(batch) > 1 and await _same_by_count(mailboxes, state, view, batch[0].mailbox):
        return True
    mailbox, sequences = batch[0].mailbox, [entry.seq for entry in batch]
    following = await each(lambda seq: mailboxes.after(mailbox, seq), [0, *sequences[:-1]])
    return [stored and stored.seq for stored in following] == sequences


async def _same_by_count(mailboxes: Mailboxes, state: State, view: View, mailbox: str) -> bool:
    """A follower that had the newest message, and as many as the leader, has missed no deletion."""
    if view.messages != sum(state.subjects.values()) or not (stored := await mailboxes.newest(mailbox)):
        return False
    return stored.seq == view.last_pulled or any(
        entry.accepted < view.complete_before for entry in mailboxes.entries([stored])
    )
