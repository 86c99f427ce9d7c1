"""What events and webhook attempts are called."""

from typing import get_args

from bridge.books.questions import (
    Overview,
    Total,
)
from bridge.log.events import Data, Event, ForwardRefusal
from bridge.webhooks.attempts import Attempt
from mediator.config.types import size
from mediator.operator import shapes
from mediator.operator.wording.units import age, counted, duration

WEBHOOKS_STOPPED = "Posting has stopped, because the receiver answered 410. A replay resumes it."
FAILURES: dict[str, str] = {
    "lost": "Lost",
    "expired": "Expired",
    "mailbox_full": "Refused: mailbox full",
    "store_full": "Refused: store full",
    "too_large": "Refused: too large",
    "unknown_recipient": "Refused: unknown recipient",
    "blocked": "Refused: account blocked",
    "rate_limited": "Refused: too many requests",
    "already_expired": "Refused: already expired",
    "purged": "Purged",
    "unacknowledged": "Not acknowledged",
}
KINDS = {
    "delivery.accepted": "Accepted",
    "delivery.waiting": "Waiting",
    "delivery.delivered": "Delivered",
    "delivery.acknowledged": "Acknowledged",
    "delivery.failed": "Failed",
    "mediation.granted": "Mediation granted",
    "mediation.denied": "Mediation denied",
    "registration.conflict": "DID conflict",
    "endpoint.failed": "Post failed",
    "push.sent": "Push sent",
    "push.failed": "Push failed",
    "operator.action": "Operator action",
}
_ACTIONS = {
    "purge": "Mailbox purged",
    "remove": "Account removed",
    "block": "Blocked",
    "unblock": "Unblocked",
    "set_limits": "Limits set",
    "free_name": "Name freed",
    "replay": "Webhook replayed",
    "invite": "Invitation made",
    "revoke_invitation": "Invitation revoked",
    "create_token": "Token made",
    "revoke_token": "Token revoked",
    "rotate_keys": "Keys rotated",
    "retire_keys": "Keys retired",
    "look_up_device": "Device looked up",
    "sign_in": "Signed in",
    "sign_out": "Signed out",
}
_REPLAYS = {None: "queued", "retrying": "being retried", "delivered": "delivered", "failed": "failed again"}
_EVIDENCE = {
    "ping": "confirmed by the answer to a ping",
    "socket": "confirmed by the socket",
    "endpoint": "taken by its endpoint",
    "response": "written in a response",
}


def total(found: Total, shown: str | None) -> str:
    noun = "refusal" if shown in get_args(ForwardRefusal) else "case"
    cases = f"{counted(found.cases, noun)} in " if found.cases and found.cases != found.events else ""
    return ("At least " if found.more else "") + cases + counted(found.events, "event")


def log_reach(overview: Overview) -> str:
    if overview.log_since is None and overview.failures_since is None:
        return "It is empty."
    everything, failures = age(overview.log_since, overview.time), age(overview.failures_since, overview.time)
    if overview.failures_since is None or failures == everything:
        return f"It reaches back {everything}."
    if overview.log_since is None:
        return f"It reaches back {failures} for failures, and holds no routine events."
    return f"It reaches back {everything}, and {failures} for failures."


def event_name(event: Event) -> str:
    """A later version's events show under the names that it gave them."""
    if action := event.data.action:
        return _ACTIONS.get(action, action)
    return kind_name(event.kind, event.data.reason)


def kind_name(kind: str, reason: str | None) -> str:
    return FAILURES.get(reason, reason) if reason else KINDS.get(kind, kind)


def event_detail(event: Event) -> str:
    data = event.data
    waited = data.waited_seconds
    # Only successful posts count as deliveries, so their number is no attempt's.
    delivery = data.attempt if event.kind == "delivery.delivered" else None
    parts = (
        event.kind == "delivery.waiting" and "not being collected",
        data.live is not None and ("pushed" if data.live else "fetched"),
        data.by and _EVIDENCE.get(data.by),
        data.cause,
        data.status and f"HTTP {data.status}",
        delivery > 1 and f"delivery {delivery}" if delivery else data.attempt and f"attempt {data.attempt}",
        data.reason == "unacknowledged" and "the mail is kept",
        data.target,
        data.count and _count(data, data.count),
        data.stream and ("while no node ran" if data.reason == "expired" else "of mailboxes unknown"),
        data.bytes and size(data.bytes),
        waited is not None and "after " + (f"{waited * 1000:.0f} ms" if waited < 1 else duration(waited)),
        data.token_name and f"by {data.token_name}",
    )
    return ", ".join(part for part in parts if isinstance(part, str))


def _count(data: Data, count: int) -> str:
    if data.action == "retire_keys":
        return f"{counted(count, 'account')} cut off"
    if data.action:
        return counted(count, {"replay": "event", "invite": "use"}.get(data.action, "message"))
    return counted(count, "message" if data.reason else "time")


def answer_to(attempt: Attempt) -> str:
    return (
        ": ".join(filter(None, (f"HTTP {attempt.status}" if attempt.status else None, attempt.error))) or "-"
    )


def attempt_event(attempt: Attempt) -> str:
    return kind_name(attempt.event_type.removeprefix("mediator.").removesuffix(".v1"), attempt.reason)


def replay_result(attempt: Attempt) -> str:
    return f"Replayed: {_REPLAYS[attempt.replay_outcome]}"


def unreplayed(webhooks: shapes.Webhooks) -> str:
    one = webhooks.unreplayed == 1
    return f"{counted(webhooks.unreplayed, 'final failure')} {'has' if one else 'have'} not been replayed"


def backlog(webhooks: shapes.Webhooks) -> str:
    return f"{counted(webhooks.pending, 'event')} still to post, the oldest for {duration(webhooks.oldest_seconds)}"
