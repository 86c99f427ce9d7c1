"""Stored records: versioned msgpack, sealed, because the NATS system may be shared with others."""

import os
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import TypeVar

import msgpack
import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from bridge.errors import Unreadable

VERSION = b"\x01"
_SALT_BYTES = 16
# Every record has a key of its own, so the nonce can be constant and no count of records wears a key out.
_NONCE = bytes(12)

T = TypeVar("T")
_PACKER = msgpack.Packer()


def _pack(value: object) -> bytes:
    packed: bytes = _PACKER.pack(msgspec.to_builtins(value, builtin_types=(bytes,)))
    return packed


def _unpack(data: bytes, shape: type[T]) -> T:
    try:
        return msgspec.convert(msgpack.unpackb(data), shape, builtin_types=(bytes,))
    except (ValueError, msgspec.ValidationError) as error:
        raise Unreadable("a record has an unknown shape") from error


def _versioned(record: bytes) -> memoryview:
    if record[:1] != VERSION:
        raise Unreadable("a record has an unknown version")
    return memoryview(record)[1:]


def encode(value: object) -> bytes:
    """A record that holds nothing secret."""
    return VERSION + _pack(value)


def decode(record: bytes, shape: type[T]) -> T:
    return _unpack(bytes(_versioned(record)), shape)


@dataclass(frozen=True, slots=True)
class StoreKeys:
    storage: bytes = field(repr=False)
    mac: bytes = field(repr=False)

    def digest(self, purpose: bytes, data: bytes, size: int = 16) -> str:
        """A keyed hash, in hex. Hashes for different purposes are unrelated."""
        return blake2b(data, key=self.mac, person=purpose, digest_size=size).hexdigest()

    @property
    def fingerprint(self) -> str:
        return self.digest(b"fingerprint", self.storage)

    def _cipher(self, salt: bytes | memoryview) -> AESGCM:
        return AESGCM(blake2b(salt, key=self.storage, digest_size=32).digest())

    def seal(self, value: object, place: str) -> bytes:
        """`place` says where the record belongs. It opens nowhere else."""
        salt = os.urandom(_SALT_BYTES)
        return VERSION + salt + self._cipher(salt).encrypt(_NONCE, _pack(value), place.encode())

    def open(self, record: bytes, place: str, shape: type[T]) -> T:
        body = _versioned(record)
        try:
            plain = self._cipher(body[:_SALT_BYTES]).decrypt(_NONCE, body[_SALT_BYTES:], place.encode())
        except InvalidTag as error:
            raise Unreadable("a record does not open with the storage key") from error
        return _unpack(plain, shape)
