"""The events of the delivery log: CloudEvents that hold metadata only."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Literal, get_args

import msgspec

from bridge.errors import Unreadable
from bridge.names import SHARDS

Kind = Literal[
    "delivery.accepted",
    "delivery.waiting",
    "delivery.delivered",
    "delivery.acknowledged",
    "delivery.failed",
    "mediation.granted",
    "mediation.denied",
    "registration.conflict",
    "endpoint.failed",
    "push.sent",
    "push.failed",
    "operator.action",
]
# Why a forward was refused, and why accepted mail did not reach its recipient.
ForwardRefusal = Literal[
    "mailbox_full",
    "store_full",
    "too_large",
    "unknown_recipient",
    "rate_limited",
    "already_expired",
    "blocked",
]
Reason = Literal["expired", "lost", "purged", "unacknowledged", ForwardRefusal]
# What stood for the recipient's acknowledgement.
Evidence = Literal["ack", "ping", "socket", "endpoint", "response"]
KINDS: tuple[Kind, ...] = get_args(Kind)
BATCH_EVENTS = 1000

MAILBOX_ID = r"\A[0-9a-f]{16}\Z"
MESSAGE_ID = rf"\A[0-{SHARDS - 1}][0-9a-f]{{31}}\Z"
_MAILBOX, _MESSAGE = re.compile(MAILBOX_ID), re.compile(MESSAGE_ID)


def type_of(kind: str) -> str:
    return f"mediator.{kind}.v1"


def is_mail(mailbox: str | None, message_id: str) -> bool:
    """Whether these are ids as this version makes them."""
    return bool(mailbox and _MAILBOX.match(mailbox) and _MESSAGE.match(message_id))


class Data(msgspec.Struct, omit_defaults=True, gc=False):
    """Words are plain strings here, because a later version may have logged one that this one does not know."""

    message: str | None = None
    reason: str | None = None
    bytes: int | None = None
    # How many refusals or messages the event stands for, where it is not about one message.
    count: int | None = None
    attempt: int | None = None
    live: bool | None = None
    waited_seconds: float | None = None
    stream: str | None = None
    by: str | None = None
    # Why a push or a post failed, and the HTTP status if there was one.
    cause: str | None = None
    status: int | None = None
    # What an operator did, and the name of the token that allowed it.
    action: str | None = None
    token_name: str | None = None
    # The token, invitation or generation of keys that an operator acted on.
    target: str | None = None

    @property
    def full_cause(self) -> str | None:
        return self.cause and with_status(self.cause, self.status)


def with_status(cause: str, status: int | None) -> str:
    return f"{cause} (HTTP {status})" if status else cause


@lru_cache(maxsize=256)
def kind_of(event_type: str) -> str:
    return event_type.removeprefix("mediator.").removesuffix(".v1")


class Event(msgspec.Struct, omit_defaults=True, gc=False):
    specversion: str
    id: str
    source: str
    type: str
    time: datetime
    data: Data
    # The mailbox's id.
    subject: str | None = None

    @property
    def kind(self) -> str:
        """One of KINDS, unless a later version wrote the event."""
        return kind_of(self.type)


_BATCH = msgspec.json.Decoder(list[msgspec.Raw])
_EVENT = msgspec.json.Decoder(Event)


def decode_batch(data: bytes, report: Callable[[Unreadable], object] = lambda _: None) -> list[Event]:
    """The events that can be read. `report` hears of the others."""
    try:
        parts = _BATCH.decode(data)
    except ValueError:
        report(Unreadable("a batch of events is no JSON array"))
        return []
    events = []
    for part in parts:
        try:
            events.append(_EVENT.decode(part))
        except ValueError:
            report(Unreadable("an event has an unknown shape"))
    return events
