"""Plaintext messages: read as wallets write them, written as the specification asks."""

import re
import time
from datetime import UTC, datetime
from typing import Any, Self, cast

import msgspec
from msgspec import Raw, Struct, field

from mediator.didcomm.encoding import check_embeddable, from_base64, new_id, parse
from mediator.didcomm.errors import EnvelopeError
from mediator.didcomm.limits import MAX_ATTACHMENTS, MAX_ID_LENGTH

PLAIN_TYPE = "application/didcomm-plain+json"
SIGNED_TYPE = "application/didcomm-signed+json"
ENCRYPTED_TYPE = "application/didcomm-encrypted+json"

# As seconds this is the year 5138, and as milliseconds 1973.
_FIRST_MILLISECOND_TIME = 1e11
_NO_JSON = Raw()
_NO_ID = (None, "")
_TIMES = (int, float, str)
_TEXT = msgspec.json.Decoder(str)
_TYPE_URI = re.compile(r"(.+/)([^/]+)/(\d+)(?:\.\d+){0,2}/([^/]+)")
_LONGEST_TYPE = 200
_PUNCTUATION = str.maketrans("", "", "-_.")


class AttachmentData(Struct, omit_defaults=True):
    json: Raw = _NO_JSON
    base64: str | None = None
    links: Any = None
    hash: Any = None
    jws: Any = None


class Attachment(Struct, omit_defaults=True):
    id: str | None = None
    data: AttachmentData = field(default_factory=AttachmentData)
    media_type: str | None = None
    format: str | None = None
    filename: str | None = None
    description: str | None = None
    byte_count: int | None = None

    @classmethod
    def of_json(cls, id: str | None, raw: bytes) -> Self:
        """Embed `raw` verbatim and unchecked."""
        return cls(id, AttachmentData(json=Raw(raw)))

    def json_bytes(self) -> bytes:
        """The exact bytes of the attached JSON object, checked to be safe for `of_json`."""
        data = bytes(self.data.json)
        if data in (b"", b"null"):
            if self.data.base64 is None:
                raise EnvelopeError("An attachment needs data.json or data.base64. Links are never fetched.")
            data = from_base64(self.data.base64, what="An attachment's data.base64")
        if data.startswith(b'"'):  # Libraries that hold a packed message as text attach that text.
            data = parse(data, _TEXT, "An attachment's JSON").encode()
        check_embeddable(data)
        return data


# Told apart from an empty list, which is written: an empty Pickup 4.0 delivery needs one.
_NOT_GIVEN = cast(list[Attachment], ())


class Message(Struct, omit_defaults=True):
    id: str
    type: str
    from_: str | None = field(default=None, name="from")
    to: list[str] | None = None
    thid: str | None = None
    pthid: str | None = None
    created_time: int | float | str | None = None
    expires_time: int | float | str | None = None
    return_route: str | None = None
    from_prior: str | None = None
    # Values from a factory of our own are written even under omit_defaults.
    body: dict[str, Any] = field(default_factory=lambda: {})  # noqa: PIE807
    attachments: list[Attachment] = _NOT_GIVEN
    ack: list[str] | None = None
    typ: str | None = field(default_factory=lambda: PLAIN_TYPE)

    @property
    def created_at(self) -> float | None:
        return _seconds(self.created_time)

    @property
    def is_timed_in_milliseconds(self) -> bool:
        return isinstance(self.created_time, int | float) and self.created_time >= _FIRST_MILLISECOND_TIME

    @property
    def expires_at(self) -> float | None:
        return _seconds(self.expires_time)


class _AttachmentAsSent(Struct):
    id: str | int | None = None
    data: AttachmentData | None = None
    media_type: Any = None
    format: Any = None
    filename: Any = None
    description: Any = None
    byte_count: Any = None

    def tidied(self) -> Attachment:
        return Attachment(
            None if self.id in _NO_ID else str(self.id),
            self.data or AttachmentData(),
            self.media_type if type(self.media_type) is str else None,
            self.format if type(self.format) is str else None,
            self.filename if type(self.filename) is str else None,
            self.description if type(self.description) is str else None,
            self.byte_count if type(self.byte_count) is int else None,
        )


class _MessageAsSent(Struct):
    """Each header with every type that libraries give it. One that decides nothing may have any."""

    id: str | int
    type: str
    from_: str | None = field(default=None, name="from")
    to: list[str] | str | None = None
    thid: str | int | None = None
    pthid: str | int | None = None
    created_time: Any = None
    expires_time: Any = None
    return_route: Any = None
    from_prior: str | None = None
    body: dict[str, Any] | tuple[()] | str | None = None
    attachments: list[_AttachmentAsSent] | _AttachmentAsSent | None = None
    ack: Any = None
    typ: Any = None

    def tidied(self) -> Message:
        body = self.body or {}
        if isinstance(body, str):
            body = parse(body.encode(), _BODY, "The message's `body`")
        return Message(
            str(self.id),
            self.type,
            self.from_ or None,
            [self.to] if isinstance(self.to, str) else self.to,
            None if self.thid in _NO_ID else str(self.thid),
            None if self.pthid in _NO_ID else str(self.pthid),
            self.created_time if type(self.created_time) in _TIMES else None,
            self.expires_time if type(self.expires_time) in _TIMES else None,
            self.return_route.lower() or None if type(self.return_route) is str else None,
            self.from_prior or None,
            body,
            list(map(_AttachmentAsSent.tidied, _as_list(self.attachments))) if self.attachments else [],
            [id for id in _as_list(self.ack) if isinstance(id, str)] or None if self.ack else None,
            self.typ if self.typ and type(self.typ) is str else PLAIN_TYPE,
        )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


_MESSAGE = msgspec.json.Decoder(_MessageAsSent)
_BODY = msgspec.json.Decoder(dict[str, Any])


def new_message(type: str, body: dict[str, Any] | None = None, **headers: Any) -> Message:
    if "id" not in headers:
        headers["id"] = new_id()
    headers.setdefault("created_time", int(time.time()))
    return Message(type=type, body=body or {}, **headers)


def encode_message(message: Message) -> bytes:
    return msgspec.json.encode(message)


def decode_message(data: bytes, max_attachments: int = MAX_ATTACHMENTS) -> Message:
    message = parse(data, _MESSAGE, "The message").tidied()
    if len(message.attachments) > max_attachments:
        raise EnvelopeError(f"The message has more than {max_attachments} attachments.")
    if max(len(message.id), len(message.thid or ""), len(message.pthid or "")) > MAX_ID_LENGTH:
        raise EnvelopeError(f"A message or thread id is longer than {MAX_ID_LENGTH} characters.")
    return message


def _seconds(value: float | str | None) -> float | None:
    """Wallets write seconds, milliseconds or ISO 8601. Zero, and what cannot be read, count as absent."""
    if value is None:
        return None
    try:
        if isinstance(value, str) and not value.isdecimal():
            moment = datetime.fromisoformat(value)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        number = float(value)
    except (ValueError, OverflowError):
        return None
    seconds = number / 1000 if number >= _FIRST_MILLISECOND_TIME else number
    return seconds if 0 < seconds < _FIRST_MILLISECOND_TIME else None


def comparable_type(message_type: str) -> tuple[str, ...] | None:
    """The specification compares types without their case, their punctuation or their minor version."""
    if len(message_type) > _LONGEST_TYPE or not (parts := _TYPE_URI.fullmatch(message_type.lower())):
        return None
    site, protocol, major, name = parts.groups()
    return site, protocol.translate(_PUNCTUATION), major, name.translate(_PUNCTUATION)
