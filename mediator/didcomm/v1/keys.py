"""DIDComm v1 names a party by an Ed25519 key, and encrypts to the same key on the X25519 curve."""

import os
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from typing import Self

import nacl.bindings
import nacl.exceptions
from msgspec import Struct

from mediator.didcomm.dids import did_of
from mediator.didcomm.encoding import from_base58, from_base64, to_base58
from mediator.didcomm.errors import BAD_CRYPTO, EnvelopeError
from mediator.didcomm.key_spellings import read_multikey, write_multikey
from mediator.didcomm.keys import PrivateKey

_DID_KEY = "did:key:"
_KEY_BYTES = 32
_LONGEST_BASE58 = 44
_MULTIKEY_LENGTH = 48
# One request spells its keys several times, and each spelling is slow to make.
_REMEMBERED_SPELLINGS = 4096
_base58 = lru_cache(_REMEMBERED_SPELLINGS)(to_base58)
_on_x25519 = lru_cache(_REMEMBERED_SPELLINGS)(nacl.bindings.crypto_sign_ed25519_pk_to_curve25519)


@lru_cache(_REMEMBERED_SPELLINGS)
def _multikey(point: bytes) -> str:
    return write_multikey("Ed25519", point)


class Verkey(Struct, frozen=True, gc=False):
    """A public key. Its point is checked when something is encrypted to it, as most keys only route mail."""

    point: bytes

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads base58, a multikey, or a did:key with or without its fragment."""
        bare = did_of(text).removeprefix(_DID_KEY) if text.startswith(_DID_KEY) else text
        point = b""
        if len(bare) == _MULTIKEY_LENGTH:
            curve, found = read_multikey(bare)
            point = found if curve == "Ed25519" else b""
        elif bare == text and len(text) <= _LONGEST_BASE58 and (digits := text.lstrip("1")):
            # Base58 writes each leading zero byte as a "1".
            point = bytes(len(text) - len(digits)) + from_base58(digits)
        if len(point) != _KEY_BYTES:
            raise EnvelopeError("A key is not an Ed25519 key in base58 or as a did:key.", BAD_CRYPTO)
        return cls(point)

    @property
    def base58(self) -> str:
        return _base58(self.point)

    @property
    def multikey(self) -> str:
        return _multikey(self.point)

    @property
    def did(self) -> str:
        """The one name that stands for every spelling of the key."""
        return _DID_KEY + self.multikey

    def for_encryption(self) -> bytes:
        try:
            return _on_x25519(self.point)
        except nacl.exceptions.CryptoError:
            raise EnvelopeError("A public key is not on its curve, or is of low order.", BAD_CRYPTO) from None


@dataclass(frozen=True, slots=True)
class Keypair:
    seed: bytes = field(repr=False)
    public: Verkey
    # The X25519 form of the pair.
    box_secret: bytes = field(repr=False)
    box_public: bytes = field(repr=False)

    @classmethod
    def from_seed(cls, seed: bytes) -> Self:
        point, secret = nacl.bindings.crypto_sign_seed_keypair(seed)
        box_secret = nacl.bindings.crypto_sign_ed25519_sk_to_curve25519(secret)
        return cls(seed, Verkey(point), box_secret, nacl.bindings.crypto_scalarmult_base(box_secret))

    @classmethod
    def generate(cls) -> Self:
        return cls.from_seed(os.urandom(_KEY_BYTES))

    @classmethod
    def of(cls, key: PrivateKey) -> Self:
        """The same Ed25519 key, for use in v1."""
        return cls.from_seed(from_base64(key.to_jwk()["d"]))

    @classmethod
    def derived(cls, parent: PrivateKey, label: bytes = b"") -> Self:
        """A key that follows from another, and tells nothing about it. Each label gives a different one."""
        secret = from_base64(parent.to_jwk()["d"])
        return cls.from_seed(blake2b(label, key=secret, person=b"didcomm-v1", digest_size=32).digest())

    def sign(self, data: bytes) -> bytes:
        signed = nacl.bindings.crypto_sign(data, self.seed + self.public.point)
        return signed[: nacl.bindings.crypto_sign_BYTES]
