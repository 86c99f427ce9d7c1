"""Stored records: versioned msgpack, sealed, because the NATS system may be shared with others.

A struct that is read, changed and written back has a field `unknown`. It carries the fields that a later version
added, so that this version writes them back as they were.
"""

import os
from collections.abc import Mapping
from functools import lru_cache
from hashlib import blake2b
from typing import Any, TypeVar

import msgpack
import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from bridge.errors import Unreadable

VERSION = b"\x01"
# A sealed record of version 2 names its key. One of version 1 has the only key that there was then.
_SEALED_VERSION = b"\x02"
FIRST_GENERATION = 1
_GENERATION_BYTES = 2
_SALT_BYTES = 16
# Every record has a key of its own, so the nonce can be constant and no count of records wears a key out.
_NONCE = bytes(12)

T = TypeVar("T")
Unknown = dict[str, Any]
_PACKER = msgpack.Packer()


def _pack(value: object) -> bytes:
    fields = msgspec.to_builtins(value, builtin_types=(bytes,))
    if hasattr(value, "unknown"):
        fields = fields.pop("unknown", {}) | fields
    packed: bytes = _PACKER.pack(fields)
    return packed


def _unpack(data: bytes, shape: type[T]) -> T:
    try:
        fields = msgpack.unpackb(data, strict_map_key=False)
        known = getattr(shape, "__struct_encode_fields__", ())
        if "unknown" in known and isinstance(fields, dict):
            fields["unknown"] = {name: value for name, value in fields.items() if name not in known}
        return msgspec.convert(fields, shape, builtin_types=(bytes,))
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise Unreadable("a record has an unknown shape") from error


def encode(value: object) -> bytes:
    """A record that holds nothing secret."""
    return VERSION + _pack(value)


def decode(record: bytes, shape: type[T]) -> T:
    if record[:1] != VERSION:
        raise Unreadable("a record has an unknown version")
    return _unpack(record[1:], shape)


def _split(record: bytes) -> tuple[int, memoryview]:
    """The generation of a sealed record's key, and what follows it."""
    if record[:1] == _SEALED_VERSION:
        return int.from_bytes(record[1 : 1 + _GENERATION_BYTES]), memoryview(record)[1 + _GENERATION_BYTES :]
    if record[:1] == VERSION:
        return FIRST_GENERATION, memoryview(record)[1:]
    raise Unreadable("a record has an unknown version")


def generation_of(record: bytes) -> int:
    return _split(record)[0]


@lru_cache(maxsize=32)
def _keyed_hash(key: bytes, purpose: bytes, size: int) -> blake2b:
    """Copying one costs half as much as making one."""
    return blake2b(key=key, person=purpose, digest_size=size)


class StoreKeys:
    """A storage key for each generation, and one MAC key. Every look-up rests on that one, so it never changes."""

    def __init__(self, storage: Mapping[int, bytes], mac: bytes) -> None:
        self.storage = dict(storage)
        self._mac = mac
        # The generation that seals new records. The store's manifest names it.
        self.current = max(storage)

    def digest(self, purpose: bytes, data: bytes, size: int = 16) -> str:
        """A keyed hash, in hex. Hashes for different purposes are unrelated."""
        hashed = _keyed_hash(self._mac, purpose, size).copy()
        hashed.update(data)
        return hashed.hexdigest()

    def sign(self, generation: int, purpose: bytes, data: bytes, size: int = 16) -> str:
        """A keyed hash that only the holders of that generation can make, and that is void once it is retired."""
        # The first generation's storage key is left out, so that what format 1 signed still holds.
        return self.digest(
            purpose, data + (b"" if generation == FIRST_GENERATION else self.storage[generation]), size
        )

    @property
    def fingerprints(self) -> dict[int, str]:
        return {generation: self.digest(b"fingerprint", key) for generation, key in self.storage.items()}

    def _cipher(self, generation: int, salt: bytes | memoryview) -> AESGCM:
        if generation not in self.storage:
            raise Unreadable(f"a record is sealed with generation {generation}, which the key file lacks")
        return AESGCM(blake2b(salt, key=self.storage[generation], digest_size=32).digest())

    def seal(self, value: object, place: str) -> bytes:
        """`place` says where the record belongs. It opens nowhere else."""
        return self.seal_packed(_pack(value), place)

    def seal_packed(self, packed: bytes, place: str) -> bytes:
        salt = os.urandom(_SALT_BYTES)
        sealed = self._cipher(self.current, salt).encrypt(_NONCE, packed, place.encode())
        return b"".join((_SEALED_VERSION, self.current.to_bytes(_GENERATION_BYTES), salt, sealed))

    def open(self, record: bytes, place: str, shape: type[T]) -> T:
        return _unpack(self.open_packed(record, place), shape)

    def open_packed(self, record: bytes, place: str) -> bytes:
        generation, body = _split(record)
        try:
            return self._cipher(generation, body[:_SALT_BYTES]).decrypt(
                _NONCE, body[_SALT_BYTES:], place.encode()
            )
        except InvalidTag as error:
            raise Unreadable("a record does not open with the storage key") from error
