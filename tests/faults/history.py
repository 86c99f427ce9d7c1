"""What senders and wallets saw, and the checks on it."""

import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

_counting = threading.Lock()


@dataclass(frozen=True)
class Receipt:
    wallet: str
    id: str
    label: str
    # When the request was sent, or the socket opened, that brought it.
    asked: float


@dataclass
class Request:
    envelope: bytes
    # Of the mail, if it is a forward.
    label: str | None = None
    # The agent that wrote it, if that never confirms mail. Only a request that a node has seen is harmless then.
    unconfirming_wallet: object = None
    answered: bool = False


@dataclass
class History:
    """A label names one message, and begins with the name of the wallet that it is for."""

    sends: dict[str, int] = field(default_factory=dict)
    accepted: dict[str, float] = field(default_factory=dict)
    receipts: list[Receipt] = field(default_factory=list)
    ack_sent: dict[str, float] = field(default_factory=dict)
    ack_confirmed: dict[str, float] = field(default_factory=dict)
    # Wallet, and when its request was sent and answered.
    found_empty: list[tuple[str, float, float]] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)
    # From when to when a damaged replica may have led. It hides mail from pickups and acks, and brings other mail back.
    misled: list[tuple[float, float]] = field(default_factory=list)

    # By client.
    requests: dict[str, list[Request]] = field(default_factory=dict)
    replays: list[str] = field(default_factory=list)
    # Mail that the stranger took from a wallet that never confirms, with a request that no node had answered.
    intercepted: set[str] = field(default_factory=set)

    def record(self, client, request):
        if (known := self.requests.setdefault(client, [request]))[0] is not request:
            known.append(request)
        return request

    def sent(self, label):
        with _counting:
            self.sends[label] = self.sends.get(label, 0) + 1

    def delivered(self):
        return {receipt.label for receipt in list(self.receipts)} | self.intercepted

    @contextmanager
    def short_leader(self):
        began = time.monotonic()
        yield
        self.misled.append((began, time.monotonic()))

    def was_misled(self, *times):
        return any(began <= moment <= ended for moment in times for began, ended in self.misled)

    def received(self, wallet, batch, asked):
        self.receipts += [Receipt(wallet, letter.id, letter.label, asked) for letter in batch]

    def mark(self, times, keys):
        now = time.monotonic()
        for key in keys:
            times.setdefault(key, now)


# Its mail expires within seconds, and it never collects.
ABSENT = "absent"
# Each collects only when a fault tells it to.
HOARDER = "hoarder"


def addressee(label):
    return label.partition("/")[0]


def check_mail(history):
    ids = defaultdict(set)
    for receipt in history.receipts:
        ids[receipt.label].add(receipt.id)
    never, delivered = float("inf"), history.delivered()
    return {
        "lost": [
            label for label in history.accepted if label not in delivered and addressee(label) != ABSENT
        ],
        "misdelivered": [
            r.label
            for r in history.receipts
            if addressee(r.label) != r.wallet or r.label not in history.sends
        ],
        "returned_after_ack": [
            r.label
            for r in history.receipts
            if history.ack_confirmed.get(r.id, never) < r.asked
            and not history.was_misled(r.asked, history.ack_confirmed[r.id])
        ],
        "more_ids_than_sends": [label for label in ids if len(ids[label]) > history.sends.get(label, 0)],
        "wrongly_empty": _wrongly_empty(history, ids),
    }


def _wrongly_empty(history, ids):
    """Mail that was accepted before a request which found nothing, and was acknowledged only after it."""
    empty = defaultdict(list)
    for wallet, asked, answered in history.found_empty:
        if not history.was_misled(asked):
            empty[wallet].append((asked, answered))
    missed = []
    for label, accepted in history.accepted.items():
        if label in ids:
            acknowledged = min(history.ack_sent.get(key, float("inf")) for key in ids[label])
            if any(
                accepted < asked and answered < acknowledged for asked, answered in empty[addressee(label)]
            ):
                missed.append(label)
    return missed


def check_losses(history, events, waiting):
    """For a damaged store, which may lose mail but must say so. `waiting` are the ids still in mailboxes."""
    reports = [event["data"] for event in events if event["data"].get("reason") == "lost"]
    received = {receipt.id for receipt in history.receipts}
    reported = sum(data.get("count", 1) for data in reports if data.get("message") not in received)
    missing = len(check_mail(history)["lost"])
    return {
        "lost_silently": [f"{missing} gone, {reported} logged as lost"] if reported < missing else [],
        "wrongly_lost": [data["message"] for data in reports if data.get("message") in waiting],
    }


def check_log(history, events, waiting, ever_stored):
    """`waiting` are the ids still in mailboxes. `ever_stored` is how many sequences the mail streams have issued."""
    accepted, outcomes, expired, acknowledged = Counter(), Counter(), set(), set(history.ack_sent)
    for event in events:
        message, reason = event["data"].get("message"), event["data"].get("reason")
        if event["type"] == "mediator.delivery.accepted.v1":
            accepted[message] += 1
        elif event["type"] == "mediator.delivery.acknowledged.v1" or reason in ("expired", "purged", "lost"):
            outcomes[message] += 1
            if reason:
                expired.add(message)
            elif event["data"].get("by") in ("socket", "ping", "endpoint"):
                acknowledged.add(message)
    known = {*accepted, *outcomes, *waiting, *history.ack_sent}
    due = sum(addressee(label) == ABSENT for label in history.accepted)
    return {
        "not_logged_once": [key for key in known if accepted[key] != 1],
        "not_one_outcome": [key for key in known if outcomes[key] + (key in waiting) != 1],
        "wrong_outcome": [key for key in outcomes if (key in expired) == (key in acknowledged)],
        "wrongly_lost": [e["data"].get("message") for e in events if e["data"].get("reason") == "lost"],
        "repeated_events": [key for key, count in Counter(e["id"] for e in events).items() if count > 1],
        "log_totals": [
            complaint
            for complaint, wrong in (
                (f"{ever_stored} stored, {len(accepted)} logged", ever_stored != len(accepted)),
                (f"{due} due to expire, {len(expired)} logged", len(expired) < due),
            )
            if wrong
        ],
    }
