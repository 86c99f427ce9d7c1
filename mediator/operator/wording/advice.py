"""What the states of mailboxes and accounts are called, and what to do about each."""

from datetime import datetime
from typing import NamedTuple

from bridge.books.questions import (
    NEAR_LIMIT,
    UNACKNOWLEDGED_DELIVERIES,
    Filter,
    Listed,
    MailboxSummary,
    Overview,
    State,
)
from mediator.config.types import size
from mediator.operator import shapes
from mediator.operator.wording.units import age, capped, counted, time_left


class Explained(NamedTuple):
    name: str
    meaning: str
    advice: str


STATES: dict[State, Explained] = {
    "unacknowledged": Explained(
        "Fetching without acknowledging",
        f"A message was delivered {UNACKNOWLEDGED_DELIVERIES} times or more, and is still here.",
        "Have the wallet's maker check that it sends messages-received with the attachment ids, "
        "also for mail that it cannot open.",
    ),
    "full": Explained(
        "Full",
        "It holds all that it may, and senders are being refused.",
        "Get the owner to collect, or give this mailbox a higher limit. Purge it if it is junk.",
    ),
    "near_limit": Explained(
        "Near its limit",
        f"It holds {NEAR_LIMIT:.0%} or more of what it may. At the limit, senders are refused.",
        "Get the owner to collect, or give this mailbox a higher limit. Purge it if it is junk.",
    ),
    "expiring": Explained(
        "About to expire",
        "Mail here will soon be removed without an acknowledgement.",
        "Wake the wallet, by a push for example. Raising RETENTION_DAYS helps only later mail.",
    ),
    "waiting": Explained(
        "Offline and waiting",
        "Mail is held for a wallet that has no live socket.",
        "Nothing to do: this is the mediator's job. A registered device or the delivery.waiting webhook can wake it.",
    ),
    "live": Explained("Live", "A socket is open, and new mail is pushed to it at once.", "Nothing to do."),
    "blocked": Explained(
        "Blocked",
        "Its requests and new mail for it are refused. Waiting mail stays until it expires.",
        "Unblock it, or remove the account.",
    ),
    "idle": Explained("Empty", "No mail waits, and no socket is live.", "Nothing to do."),
    "removed": Explained(
        "Removed",
        "The account is closed, but mail or records of it are left.",
        "Remove it again to delete the rest.",
    ),
}
CALM: tuple[State, ...] = ("waiting", "live", "idle")
# What is said of one mailbox in trouble, and of several.
TROUBLES: dict[Filter, tuple[str, str]] = {
    "unacknowledged": ("is fetching without acknowledging", "are fetching without acknowledging"),
    "full": ("is full, and refuses mail", "are full, and refuse mail"),
    "near_limit": ("is near its limit", "are near their limits"),
    "expiring": ("holds mail that is about to expire", "hold mail that is about to expire"),
}
FILTERS: tuple[Filter, ...] = (*TROUBLES, "waiting", "live", "blocked")
ENDPOINT_ADVICE = "Their mail is kept, and posted again. The log gives each cause."
LOST_ADVICE = "The store was damaged. Run mediator doctor, and ask the senders of that mail to send it again."
UNREGISTERED = "Its wallet has unregistered this DID or key, so all mail to it is refused."
_SERVICES = {"fcm": "FCM", "apns": "APNs"}
_COLLECTING = {
    "pickup": "by asking for its mail",
    "implicit": "on a socket that it keeps open",
    "endpoint": "by posts to its own endpoint",
}


def states(mailbox: MailboxSummary) -> list[State]:
    """Those worth naming: a full mailbox is also near its limit."""
    return [state for state in mailbox.states if state != "near_limit" or "full" not in mailbox.states]


def findings(
    account: shapes.AccountDetails, now: datetime, *, troubled: bool = False
) -> list[tuple[str, Explained]]:
    """What to say of an account, each with the name of its colour."""
    found: list[tuple[str, Explained]] = []
    if account.lost:
        found.append(("failed", Explained("Mail was lost", f"{lost(account.lost)}.", LOST_ADVICE)))
    if account.post_failure:
        found.append(("failed", _failing_posts(account.post_failure, now)))
    if account.pushing and account.pushing.failure:
        found.append(("failed", _failed_push(account.pushing)))
    troubled = troubled or bool(found) or any(state not in CALM for state in account.states)
    # Beside a trouble, nothing may say that there is nothing to do.
    return found + [
        (state, STATES[state]._replace(advice="") if troubled and state in CALM else STATES[state])
        for state in states(account)
    ]


def _failing_posts(post: shapes.PostFailure, now: datetime) -> Explained:
    what = f"{counted(post.failures, 'post')} in a row failed" if post.failures else "It refuses some mail"
    next_try = f"The mail is kept, and the next try is in {time_left(post.next_attempt, now)}."
    return Explained("Its endpoint fails", f"{what}: {post.cause}.", next_try)


def _failed_push(pushing: shapes.Pushing) -> Explained:
    what_to_do = "See the log for other pushes." if pushing.registered else "The wallet must register again."
    return Explained("Its phone was not woken", f"The last push failed: {pushing.failure}.", what_to_do)


def account_facts(account: shapes.AccountDetails, now: datetime) -> dict[str, str]:
    if account.didcomm is None or account.collects is None:
        return {"Account": "removed"}
    keys = f"key generation {account.key_generation}" if account.key_generation else "imported keys"
    return {
        "DIDComm": f"{account.didcomm}, on {keys}",
        "Collects": _COLLECTING[account.collects],
        "Device": _device(account.pushing, now),
        "Limits": limits(account),
        "Last heard": heard(account, now),
    }


def _device(pushing: shapes.Pushing | None, now: datetime) -> str:
    if pushing is None:
        return "none registered"
    service = pushing.service
    held = f"registered for {_SERVICES.get(service, service)}" if service else "no longer registered"
    if pushing.last_push is None:
        return f"{held}; the mediator has sent it no push"
    return f"{held}; the last push {'failed' if pushing.failure else 'was sent'} {age(pushing.last_push, now)} ago"


def troubles(overview: Overview) -> list[tuple[Listed, str]]:
    # A full mailbox is also near its limit, and is spoken of once.
    counts = overview.states.copy()
    counts["near_limit"] -= counts["full"]
    said: list[tuple[Listed, str]] = []
    if count := overview.unfinished_removals:
        said.append(
            ("removed", f"{capped(count)} {'removal is' if count == 1 else 'removals are'} unfinished")
        )
    for state, (one, several) in TROUBLES.items():
        more = "more " if state == "near_limit" and counts["full"] else ""
        if count := counts[state]:
            said.append(
                (
                    state,
                    f"{capped(count)} {more}" + (f"mailbox {one}" if count == 1 else f"mailboxes {several}"),
                )
            )
    return said


def lost(messages: int) -> str:
    return f"{counted(messages, 'accepted message')} {'was' if messages == 1 else 'were'} lost"


def limits(mailbox: MailboxSummary | shapes.LimitsSet) -> str:
    own = mailbox.own_limits
    return (
        f"{counted(mailbox.max_messages, 'message')}{'' if own.messages else ' (default)'} and "
        f"{size(mailbox.max_bytes)}{'' if own.bytes else ' (default)'}"
    )


def heard(mailbox: MailboxSummary, now: datetime) -> str:
    if mailbox.heard is None:
        return "not since the upgrade from 0.1.0"
    # The time is noted once a day.
    days = (now - mailbox.heard).days
    return f"about {counted(days, 'day')} ago" if days >= 1 else "within the last day"


def failing_endpoints(accounts: int) -> str:
    return "1 agent's endpoint fails" if accounts == 1 else f"{accounts:,} agents' endpoints fail"
