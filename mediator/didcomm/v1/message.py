"""Plaintext messages. A v1 message has no body: its fields stand beside its headers and decorators."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct, field

from mediator.didcomm.encoding import name_the_field, new_id, parse
from mediator.didcomm.errors import EnvelopeError
from mediator.didcomm.limits import MAX_ID_LENGTH
from mediator.didcomm.v1.envelope import pack
from mediator.didcomm.v1.keys import Verkey

PREFIX = "https://didcomm.org/"
# What message types began with before RFC 0348. Some agents still write it.
LEGACY_PREFIX = "did:sov:BzCbsNYhMrjHiqZDTUASHg;spec/"
FORWARD = f"{PREFIX}routing/1.0/forward"

T = TypeVar("T")
# A message to be written.
Outgoing = dict[str, Any]
_Id = Annotated[str, Meta(max_length=MAX_ID_LENGTH)]


class _Thread(Struct):
    thid: _Id | None = None
    pthid: _Id | None = None


class _Transport(Struct):
    return_route: str | None = None


class _Timing(Struct):
    out_time: str | None = None
    expires_time: str | None = None


class Message(Struct):
    """The headers of a message that was read. `read_fields` gives the rest."""

    written_type: _Id = field(name="@type")
    id: _Id | None = field(default=None, name="@id")
    thread: _Thread | None = field(default=None, name="~thread")
    transport: _Transport | None = field(default=None, name="~transport")
    timing: _Timing | None = field(default=None, name="~timing")

    @property
    def type(self) -> str:
        if self.has_legacy_prefix:
            return PREFIX + self.written_type.removeprefix(LEGACY_PREFIX)
        return self.written_type

    @property
    def has_legacy_prefix(self) -> bool:
        return self.written_type.startswith(LEGACY_PREFIX)

    @property
    def thid(self) -> str | None:
        return (self.thread.thid if self.thread else None) or self.id

    @property
    def pthid(self) -> str | None:
        return self.thread.pthid if self.thread else None

    @property
    def return_route(self) -> str | None:
        return self.transport.return_route if self.transport else None

    @property
    def created_at(self) -> float | None:
        return _seconds(self.timing.out_time) if self.timing else None

    @property
    def expires_at(self) -> float | None:
        return _seconds(self.timing.expires_time) if self.timing else None


_MESSAGE = msgspec.json.Decoder(Message)


def decode_message(plaintext: bytes) -> Message:
    return parse(plaintext, _MESSAGE, "The message")


def read_fields(plaintext: bytes, shape: type[T]) -> T:
    """The fields that `shape` names, of a message that `decode_message` has accepted."""
    try:
        return msgspec.json.decode(plaintext, type=shape, strict=False)
    except msgspec.ValidationError as error:
        raise EnvelopeError(name_the_field(error, "The message")) from None
    except ValueError:
        raise EnvelopeError("The message is not valid JSON.") from None


def new_message(message_type: str, fields: dict[str, Any] | None = None, **thread: str | None) -> Outgoing:
    """`thread` takes `thid` and `pthid`."""
    message = {"@type": message_type, "@id": new_id(), **(fields or {})}
    if given := {name: value for name, value in thread.items() if value}:
        message["~thread"] = given
    return message


def encode_message(message: Outgoing, *, legacy_prefix: bool = False) -> bytes:
    if legacy_prefix:
        message = message | {"@type": LEGACY_PREFIX + message["@type"].removeprefix(PREFIX)}
    return msgspec.json.encode(message)


def wrap_in_forwards(envelope: bytes, to: Verkey, routing_keys: Sequence[Verkey]) -> bytes:
    """An envelope for `to`, as it is sent through the mediators that its DID document names (RFC 0094)."""
    for routing_key in routing_keys:
        forward = new_message(FORWARD, {"to": to.base58, "msg": Raw(envelope)})
        envelope, to = pack(encode_message(forward), routing_key), routing_key
    return envelope


def write_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _seconds(text: str | None) -> float | None:
    """A time that cannot be read counts as absent."""
    try:
        moment = datetime.fromisoformat(text or "")
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
