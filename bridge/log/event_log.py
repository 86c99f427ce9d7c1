"""The stream of the delivery log. Each of its messages is a JSON batch of events of one type."""

from datetime import UTC, datetime

from bridge.link.connection import Link
from bridge.link.streams import Stream
from bridge.log.events import KINDS, Data, Event, type_of

BATCH_TYPE = "application/cloudevents-batch+json"
_TYPES: dict[str, str] = {kind: type_of(kind) for kind in KINDS}


class EventLog:
    def __init__(self, link: Link, store_id: str) -> None:
        self.stream = Stream(link, link.names.stream("EVENTS"))
        self.all_subjects = link.names.subject("events", ">")
        self._names = link.names
        self._latest = 0.0, datetime.fromtimestamp(0, UTC)
        self.source = f"urn:mediator:{store_id}"

    def subject(self, kind: str) -> str:
        return self._names.subject("events", kind)

    def event(self, kind: str, event_id: str, time: float, mailbox: str | None, data: Data) -> Event:
        if time != self._latest[0]:  # The events of one note share their time.
            self._latest = time, datetime.fromtimestamp(time, UTC)
        moment = self._latest[1]
        return Event("1.0", event_id, self.source, _TYPES.get(kind) or type_of(kind), moment, data, mailbox)

    async def append(self, subject: str, batch: bytes, after: int, writer: str) -> int:
        """Raises Conflict unless the log still ends at `after`: a deposed bookkeeper cannot write."""
        headers = {
            "Content-Type": BATCH_TYPE,
            "Nats-Expected-Last-Sequence": str(after),
            "Nats-Msg-Id": f"{writer}-{after}",
        }
        return await self.stream.append(subject, batch, headers)
