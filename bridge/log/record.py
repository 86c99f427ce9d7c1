"""A stored message: a header that can be listed without the body, a sealed body, and an id."""

import hmac
import re
from functools import lru_cache

import msgspec

from bridge.errors import Unreadable
from bridge.link.streams import Stored
from bridge.names import shard_of
from bridge.records import FIRST_GENERATION, StoreKeys

# "<version> <accepted, µs> <expires, ms> <bytes> <keyed hash of the addressed name>", and from version 2 on any
# number of additions as " name=value". A reader passes over those that it does not know.
HEADER = "Mediator-Mail"
RETRY_HEADER = "Nats-Msg-Id"
TRACE_HEADER = "traceparent"
_VERSION = "2"
_READABLE = ("1", _VERSION)
# Shard and sequence (12 digits), the record's own stamp (8), and a MAC over both and the mailbox (12).
_ID = re.compile("[0-9a-f]{32}")


class _Body(msgspec.Struct):
    payload: bytes


# Mail is never written back, so it needs none of the care for unknown fields that other records get.
_PACK, _UNPACK = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(_Body).decode


class Entry(msgspec.Struct, gc=False):
    """All that is known of a message without opening it. Times are seconds since the epoch."""

    id: str
    mailbox: str
    seq: int
    accepted: float
    expires: float
    size: int
    name_hash: str
    retry_key: str
    trace: str | None
    # The generation of the key that seals it, so that a listing shows what still depends on each.
    generation: int = FIRST_GENERATION


class Mail(msgspec.Struct, gc=False):
    entry: Entry
    payload: bytes


def compose(
    keys: StoreKeys, mailbox: str, name_hash: str, payload: bytes, accepted: float, expires: float
) -> tuple[str, bytes]:
    """The header and the body of a new record."""
    header = (
        f"{_VERSION} {int(accepted * 1e6)} {int(expires * 1e3)} {len(payload)} {name_hash} k={keys.current}"
    )
    return header, keys.seal_packed(_PACK(_Body(payload)), f"{mailbox} {header}")


def entry_of(keys: StoreKeys, stored: Stored) -> Entry:
    mailbox = stored.subject.rpartition(".")[2]
    try:
        version, accepted, expires, size, name_hash, *additions = stored.headers[HEADER].split(" ")
        stamp = int(accepted)
        if version not in _READABLE:
            raise Unreadable("a message has an unknown version")
        return Entry(
            _id(keys, mailbox, stored.seq, stamp),
            mailbox,
            stored.seq,
            stamp / 1e6,
            int(expires) / 1e3,
            int(size),
            name_hash,
            stored.headers[RETRY_HEADER],
            stored.headers.get(TRACE_HEADER),
            _generation(*additions),
        )
    except (KeyError, ValueError) as error:
        raise Unreadable("a message has no usable header") from error


@lru_cache(maxsize=16)
def _generation(*additions: str) -> int:
    return int(dict(addition.partition("=")[::2] for addition in additions).get("k", FIRST_GENERATION))


def open_mail(keys: StoreKeys, stored: Stored) -> Mail:
    entry = entry_of(keys, stored)
    packed = keys.open_packed(stored.data, f"{entry.mailbox} {stored.headers[HEADER]}")
    try:
        return Mail(entry, _UNPACK(packed).payload)
    except ValueError as error:
        raise Unreadable("a message has an unknown shape") from error


def id_of(keys: StoreKeys, mailbox: str, seq: int, header: str) -> str:
    """The id of a record that `compose` made, once it is stored."""
    return _id(keys, mailbox, seq, int(header.split(" ", 2)[1]))


def _id(keys: StoreKeys, mailbox: str, seq: int, stamp: int) -> str:
    # The stamp tells this message from another that a restored store gave the same sequence.
    head = (shard_of(mailbox) << 76 | seq << 32 | stamp & 0xFFFFFFFF).to_bytes(10).hex()
    return head + _id_mac(keys, mailbox, head)


def _id_mac(keys: StoreKeys, mailbox: str, head: str) -> str:
    return keys.digest(b"message-id", (mailbox + head).encode(), 6)


def issued_for(keys: StoreKeys, mailbox: str, message_id: str) -> bool:
    return _ID.fullmatch(message_id) is not None and hmac.compare_digest(
        message_id[20:], _id_mac(keys, mailbox, message_id[:20])
    )


def shard_of_message(message_id: str) -> int:
    return int(message_id[0], 16)


def sequence_of(message_id: str) -> int:
    return int(message_id[1:12], 16)
