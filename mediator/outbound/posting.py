"""When a mailbox's next post is due, and which message it holds. `after` is a pure function from state to state.

Times are readings of the monotonic clock, and messages are known by their sequences.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from mediator.net.backoff import Backoff

BACKOFF = Backoff(0.5, 600)
ASIDE_BACKOFF = Backoff(30, 3600)
# An endpoint that listens again is given this long to finish starting, unless its agent is heard from. ACA-Py
# answers 200 for a moment before it can tell its controller of a message.
STARTING_SECONDS = 5.0
# The least pause before a try that comes early: because the agent was heard from, or for a weaker reason.
_HEARD_SECONDS = 0.5
_HASTENED_SECONDS = 5.0
REFUSALS_BEFORE_PASSING = 5
# While the oldest message keeps being refused, each later one is offered once. The endpoint may have been at fault
# then, so after this many more refusals all are offered again.
_ROUNDS_PER_SWEEP = 4
# These say that the endpoint is busy or down. Any other error status may be about the envelope.
NOT_ABOUT_THE_ENVELOPE = (408, 429, 502, 503, 504)

Phase = Literal[
    "ready",
    # The address has had its posts for the moment.
    "waiting_for_turn",
    "backing_off",
    # The endpoint listens again after it had stopped.
    "starting",
    # All that is left has stepped aside. New mail is posted at once.
    "only_aside",
    # The mailbox is empty, and the state can be forgotten.
    "done",
]


@dataclass(frozen=True, slots=True)
class Order:
    """Which message is posted next. Mail goes oldest first, but one that *steps aside* no longer holds up the rest.

    A refusal does not say whether the envelope or the endpoint is at fault. So an envelope steps aside only once the
    endpoint has kept refusing it and has then taken a later one.
    """

    # Whatever is left up to here has stepped aside.
    aside_through: int = 0
    # The endpoint has taken this message although it refused older ones. Any of those that it refuses again
    # steps aside at once.
    taken_out_of_turn: int = 0
    # The oldest message that has not stepped aside, and how often it was refused.
    oldest: int = 0
    refusals: int = 0
    # Whether later mail is being offered now, and how far that has come.
    passing: bool = False
    offered_through: int = 0

    @property
    def position(self) -> int:
        """The next message to post is the first one after this."""
        return max(self.oldest, self.offered_through) if self.passing else self.aside_through

    @property
    def stuck(self) -> bool:
        return self.refusals >= REFUSALS_BEFORE_PASSING

    def taken(self, seq: int) -> "Order":
        return Order(self.aside_through, seq if self.passing else self.taken_out_of_turn, self.oldest)

    def refused(self, seq: int) -> "Order":
        if self.passing:
            return replace(self, offered_through=seq)
        if seq < self.taken_out_of_turn:
            return replace(self, aside_through=seq)
        refusals = self.refusals + 1 if seq == self.oldest else 1
        offered = self.offered_through if refusals % _ROUNDS_PER_SWEEP else 0
        passing = refusals >= REFUSALS_BEFORE_PASSING
        return replace(self, oldest=seq, refusals=refusals, passing=passing, offered_through=offered)


@dataclass(frozen=True, slots=True)
class Failed:
    seq: int
    cause: str
    status: int | None = None
    retry_after: float = 0
    # Nothing listened there.
    stopped: bool = False


@dataclass(frozen=True, slots=True)
class Taken:
    seq: int


@dataclass(frozen=True, slots=True)
class WaitsForTurn:
    seconds: float


# "heard": the agent has made a request.
# "hastened": there is a weaker sign that a try may work, such as new mail.
# "listens": the endpoint takes connections again.
# "no_more_mail": no mail follows the order's position.
Event = Failed | Taken | WaitsForTurn | Literal["heard", "hastened", "listens", "no_more_mail"]


@dataclass(frozen=True, slots=True)
class Posting:
    phase: Phase = "ready"
    # No post is made before this.
    not_before: float = -math.inf
    order: Order = Order()
    tried_at: float = -math.inf
    # The last failure while posts fail, and how many there have been in a row.
    failure: Failed | None = None
    failures: int = 0
    # Pauses since the last success, or since the agent was heard from.
    pauses: int = 0
    # Until when the endpoint has asked to be left alone.
    asked_until: float = -math.inf
    # Nothing listened at the last try, and the agent has given no sign of life since.
    was_stopped: bool = False
    # When the mail that has stepped aside is offered again, and how often that has been.
    aside_due: float | None = None
    aside_rounds: int = 0

    @property
    def next_try(self) -> float:
        return self.aside_due if self.phase == "only_aside" and self.aside_due else self.not_before


def after(state: Posting, event: Event, now: float, luck: float = 0.5) -> Posting:
    """`luck`, from 0 to 1, varies the pauses."""
    match event:
        case Taken(seq):
            failure = state.failure if state.order.aside_through else None
            tried = replace(
                state, phase="ready", tried_at=now, was_stopped=False, order=state.order.taken(seq)
            )
            return replace(tried, pauses=0, failure=failure, failures=state.failures if failure else 0)
        case Failed():
            return _failed(state, event, now, luck)
        case WaitsForTurn(seconds):
            return replace(state, phase="waiting_for_turn", not_before=now + seconds)
        case "listens":
            return replace(state, phase="starting", not_before=now + STARTING_SECONDS, was_stopped=False)
        case "no_more_mail":
            return _at_the_end(state, now, luck)
        case "heard":
            return _heard(state, now)
        case "hastened":
            # It shortens our own pause, but neither one that the endpoint asked for nor the wait for a turn.
            keeps = state.phase == "waiting_for_turn" or state.asked_until > now
            sooner = min(state.not_before, math.inf if keeps else state.tried_at + _HASTENED_SECONDS)
            return replace(state, not_before=sooner, was_stopped=False)


def _failed(state: Posting, failed: Failed, now: float, luck: float) -> Posting:
    state = replace(state, phase="ready", tried_at=now, failure=failed, failures=state.failures + 1)
    state = replace(state, was_stopped=failed.stopped, asked_until=now + failed.retry_after)
    status = failed.status or 0
    if status >= 400 and status not in NOT_ABOUT_THE_ENVELOPE and not failed.retry_after:
        state = replace(state, order=state.order.refused(failed.seq))
        if state.order.position >= failed.seq:
            return state  # The next message is offered without a pause.
    return _backing_off(state, now, luck)


def _backing_off(state: Posting, now: float, luck: float) -> Posting:
    pause = BACKOFF.pause(state.pauses + 1, max(0, state.asked_until - now), luck)
    order = replace(state.order, passing=False)
    return replace(state, phase="backing_off", not_before=now + pause, pauses=state.pauses + 1, order=order)


def _at_the_end(state: Posting, now: float, luck: float) -> Posting:
    if state.order.passing:
        return _backing_off(state, now, luck)
    if not state.order.aside_through:
        return Posting("done")
    if state.aside_due is None:
        rounds = state.aside_rounds + 1
        state = replace(state, aside_rounds=rounds, aside_due=now + ASIDE_BACKOFF.pause(rounds, luck=luck))
    elif now >= state.aside_due:
        return replace(state, phase="ready", order=replace(state.order, aside_through=0), aside_due=None)
    return replace(state, phase="only_aside", failures=0)


def _heard(state: Posting, now: float) -> Posting:
    """The agent's own request counts for more than what its endpoint said earlier."""
    if state.pauses or state.asked_until > now:
        soon = state.tried_at + _HEARD_SECONDS
        state = replace(state, phase="ready", not_before=soon, pauses=0, asked_until=-math.inf)
    aside_due = state.aside_due and min(state.aside_due, state.tried_at + _HASTENED_SECONDS)
    return replace(state, was_stopped=False, aside_due=aside_due)
