"""An attempt to post an event to the operator's webhook, and what it tells of that event."""

from datetime import datetime
from typing import Literal

import msgspec

from bridge.errors import Unreadable

Outcome = Literal["delivered", "retrying", "failed"]


class _Data(msgspec.Struct):
    message: str | None = None
    reason: str | None = None


class Summary(msgspec.Struct):
    """All that webhooks read of an event. The event itself is posted as it was logged, whatever it holds."""

    id: str
    type: str
    subject: str | None = None
    data: _Data = msgspec.field(default_factory=_Data)


def summary_of(event: bytes) -> Summary:
    try:
        return msgspec.json.decode(event, type=Summary)
    except msgspec.DecodeError as error:
        raise Unreadable("an event has an unknown shape") from error


class Attempt(msgspec.Struct):
    position: int
    time: datetime
    event_id: str
    event_type: str
    attempt: int
    outcome: Outcome
    # The receiver's HTTP status, if it gave one, and what went wrong in our own words.
    status: int | None
    error: str | None
    # Whether this final failure has been queued again.
    replayed: bool = False
    # How the latest attempt of that replay went, once there has been one.
    replay_outcome: Outcome | None = None
    # What the event is about.
    mailbox: str | None = None
    message: str | None = None
    reason: str | None = None

    def describe(self, event: Summary) -> None:
        self.mailbox, self.message, self.reason = event.subject, event.data.message, event.data.reason
