"""Public and private keys, and their JWK and multikey spellings.

The 25519 curves are libsodium's, which works on plain bytes and makes a key pair in half the time.
"""

import os
from collections.abc import Mapping
from typing import Any, Self

import base58
import nacl.bindings
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from mediator.didcomm.encoding import from_base58, from_base64, to_base64url
from mediator.didcomm.errors import BAD_CRYPTO, EnvelopeError

AGREEMENT_CURVES = ("X25519", "P-256", "P-384", "P-521")

_EC_CURVES: dict[str, ec.EllipticCurve] = {
    "P-256": ec.SECP256R1(),
    "P-384": ec.SECP384R1(),
    "P-521": ec.SECP521R1(),
    "secp256k1": ec.SECP256K1(),
}
_CURVES_25519 = ("X25519", "Ed25519")
_MULTICODECS = {
    "X25519": b"\xec\x01",
    "Ed25519": b"\xed\x01",
    "P-256": b"\x80\x24",
    "P-384": b"\x81\x24",
    "P-521": b"\x82\x24",
    "secp256k1": b"\xe7\x01",
}
_CURVES_BY_MULTICODEC = {prefix: curve for curve, prefix in _MULTICODECS.items()}
# libsodium reads this many from a key without checking its length.
_BYTES_25519 = 32
_FIELD_25519 = 2**255 - 19
_LOW_ORDER_X25519 = {
    0,
    1,
    _FIELD_25519 - 1,
    0x00B8495F16056286FDB1329CEB8D09DA6AC49FF1FAE35616AEB8413B7C7AEBE0,
    0x57119FD0DD4E22D8868E1C58C45C44045BEF839C55B1D0B1248C50A3BC959C5F,
}


def read_multikey(text: str) -> tuple[str, bytes] | None:
    """The curve and unchecked point of a multibase key, or None for a kind that is not supported."""
    if not text.startswith("z"):
        return None
    data = from_base58(text[1:])
    curve = _CURVES_BY_MULTICODEC.get(data[:2])
    return (curve, data[2:]) if curve else None


def read_jwk(jwk: Mapping[str, Any]) -> tuple[str, bytes] | None:
    """The curve and unchecked point of a JWK, or None for a kind that is not supported."""
    curve = jwk.get("crv")
    if not isinstance(curve, str) or curve not in _MULTICODECS:
        return None
    if curve in _EC_CURVES:
        size = _coordinate_size(_EC_CURVES[curve])
        return curve, b"\x04" + b"".join(_member(jwk, name).rjust(size, b"\0") for name in "xy")
    return curve, _member(jwk, "x")


def write_multikey(curve: str, point: bytes) -> str:
    return "z" + base58.b58encode(_MULTICODECS[curve] + point).decode()


def _member(jwk: Mapping[str, Any], name: str) -> bytes:
    value = jwk.get(name)
    if not isinstance(value, str):
        raise EnvelopeError("A JWK is incomplete.", BAD_CRYPTO)
    return from_base64(value, BAD_CRYPTO)


def _coordinate_size(curve: ec.EllipticCurve) -> int:
    return (curve.key_size + 7) // 8


class PublicKey:
    """A point that is known to be on its curve and not of low order."""

    __slots__ = ("_native", "curve", "point")

    def __init__(self, curve: str, point: bytes) -> None:
        self.curve = curve
        self.point = point
        self._native: ec.EllipticCurvePublicKey | None = None
        try:
            if curve == "X25519":
                coordinate = int.from_bytes(point, "little") % 2**255 % _FIELD_25519
                valid = len(point) == _BYTES_25519 and coordinate not in _LOW_ORDER_X25519
            elif curve == "Ed25519":
                valid = len(point) == _BYTES_25519 and nacl.bindings.crypto_core_ed25519_is_valid_point(point)
            else:
                self._native = ec.EllipticCurvePublicKey.from_encoded_point(_EC_CURVES[curve], point)
                self.point = self._native.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
                valid = True
        except ValueError:
            valid = False
        if not valid:
            raise EnvelopeError("A public key is not on its curve, or is of low order.", BAD_CRYPTO)

    @classmethod
    def from_jwk(cls, jwk: Mapping[str, Any]) -> Self:
        return cls._supported(read_jwk(jwk))

    @classmethod
    def from_multikey(cls, text: str) -> Self:
        return cls._supported(read_multikey(text))

    @classmethod
    def _supported(cls, found: tuple[str, bytes] | None) -> Self:
        if found is None:
            raise EnvelopeError("A key is on a curve that is not supported.", BAD_CRYPTO)
        return cls(*found)

    @property
    def multikey(self) -> str:
        return write_multikey(self.curve, self.point)

    def to_jwk(self) -> dict[str, str]:
        if self._native is None:
            return {"kty": "OKP", "crv": self.curve, "x": to_base64url(self.point)}
        numbers, size = self._native.public_numbers(), _coordinate_size(self._native.curve)
        x, y = (to_base64url(number.to_bytes(size)) for number in (numbers.x, numbers.y))
        return {"kty": "EC", "crv": self.curve, "x": x, "y": y}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PublicKey) and (self.curve, self.point) == (other.curve, other.point)

    def __hash__(self) -> int:
        return hash(self.point)


class PrivateKey:
    __slots__ = ("_native", "curve", "public")

    def __init__(self, curve: str, native: bytes | ec.EllipticCurvePrivateKey) -> None:
        self.curve = curve
        self._native = native
        if not isinstance(native, bytes):
            point = native.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
        elif len(native) != _BYTES_25519:
            raise ValueError("the key has the wrong length")
        elif curve == "X25519":
            point = nacl.bindings.crypto_scalarmult_base(native)
        else:
            point, _ = nacl.bindings.crypto_sign_seed_keypair(native)
        self.public = PublicKey(curve, point)

    @classmethod
    def generate(cls, curve: str) -> Self:
        if curve in _CURVES_25519:
            return cls(curve, os.urandom(_BYTES_25519))
        return cls(curve, ec.generate_private_key(_private_ec_curve(curve)))

    @classmethod
    def from_jwk(cls, jwk: Mapping[str, Any]) -> Self:
        public, secret = PublicKey.from_jwk(jwk), _member(jwk, "d")
        curve = public.curve
        try:
            if curve in _CURVES_25519:
                key = cls(curve, secret)
            else:
                key = cls(curve, ec.derive_private_key(int.from_bytes(secret), _private_ec_curve(curve)))
        except ValueError:
            raise EnvelopeError("A private key is not valid for its curve.", BAD_CRYPTO) from None
        if key.public != public:
            raise EnvelopeError("A private key does not match its public key.", BAD_CRYPTO)
        return key

    def to_jwk(self) -> dict[str, str]:
        secret = self._native
        if not isinstance(secret, bytes):
            secret = secret.private_numbers().private_value.to_bytes(_coordinate_size(secret.curve))
        return {**self.public.to_jwk(), "d": to_base64url(secret)}

    def exchange(self, peer: PublicKey) -> bytes:
        own, other = self._native, peer._native
        if self.curve == peer.curve:
            if isinstance(own, bytes) and self.curve == "X25519":
                return nacl.bindings.crypto_scalarmult(own, peer.point)
            if not isinstance(own, bytes) and other:
                return own.exchange(ec.ECDH(), other)
        raise EnvelopeError("The keys are not on one key-agreement curve.", BAD_CRYPTO)


def _private_ec_curve(curve: str) -> ec.EllipticCurve:
    if curve not in AGREEMENT_CURVES:
        raise EnvelopeError("Private keys on this curve are not supported.", BAD_CRYPTO)
    return _EC_CURVES[curve]
