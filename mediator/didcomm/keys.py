"""Public and private keys.

The 25519 curves are libsodium's, which works on plain bytes and makes a key pair in half the time.
"""

import os
from collections.abc import Mapping
from typing import Any, Self

import nacl.bindings
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from mediator.didcomm.encoding import to_base64url
from mediator.didcomm.errors import BAD_CRYPTO, EnvelopeError
from mediator.didcomm.key_spellings import jwk_member, read_jwk, read_multikey, write_multikey

AGREEMENT_CURVES = ("X25519", "P-256", "P-384", "P-521")

_EC_CURVES: dict[str, ec.EllipticCurve] = {
    "P-256": ec.SECP256R1(),
    "P-384": ec.SECP384R1(),
    "P-521": ec.SECP521R1(),
    "secp256k1": ec.SECP256K1(),
}
_CURVES_25519 = ("X25519", "Ed25519")
# libsodium reads this many from a key without checking its length.
_BYTES_25519 = 32
_FIELD_25519 = 2**255 - 19
# X25519 ignores a point's top bit, and reads the rest modulo the field, so 0 and 1 have a second spelling.
_COORDINATE_BITS = 2**255 - 1
_LOW_ORDER_X25519 = {
    0,
    1,
    _FIELD_25519 - 1,
    _FIELD_25519,
    _FIELD_25519 + 1,
    0x00B8495F16056286FDB1329CEB8D09DA6AC49FF1FAE35616AEB8413B7C7AEBE0,
    0x57119FD0DD4E22D8868E1C58C45C44045BEF839C55B1D0B1248C50A3BC959C5F,
}


def _coordinate_size(curve: ec.EllipticCurve) -> int:
    return (curve.key_size + 7) // 8


class PublicKey:
    """A point that is known to be on its curve and not of low order."""

    __slots__ = ("curve", "ec_key", "point")

    def __init__(self, curve: str, point: bytes) -> None:
        self.curve = curve
        self.point = point
        # None on the 25519 curves, whose library takes the bytes of the point.
        self.ec_key: ec.EllipticCurvePublicKey | None = None
        try:
            if curve == "X25519":
                coordinate = int.from_bytes(point, "little") & _COORDINATE_BITS
                valid = len(point) == _BYTES_25519 and coordinate not in _LOW_ORDER_X25519
            elif curve == "Ed25519":
                valid = len(point) == _BYTES_25519 and nacl.bindings.crypto_core_ed25519_is_valid_point(point)
            else:
                self.ec_key = ec.EllipticCurvePublicKey.from_encoded_point(_EC_CURVES[curve], point)
                self.point = self.ec_key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
                valid = True
        except ValueError:
            valid = False
        if not valid:
            raise EnvelopeError("A public key is not on its curve, or is of low order.", BAD_CRYPTO)

    @classmethod
    def from_jwk(cls, jwk: Mapping[str, Any]) -> Self:
        return cls(*read_jwk(jwk))

    @classmethod
    def from_multikey(cls, text: str) -> Self:
        return cls(*read_multikey(text))

    def for_agreement(self) -> "PublicKey":
        """An Ed25519 key agrees keys as the X25519 key that is derived from it. Any other does so as it is."""
        if self.curve != "Ed25519":
            return self
        return PublicKey("X25519", nacl.bindings.crypto_sign_ed25519_pk_to_curve25519(self.point))

    @property
    def multikey(self) -> str:
        return write_multikey(self.curve, self.point)

    def to_jwk(self) -> dict[str, str]:
        if self.ec_key is None:
            return {"kty": "OKP", "crv": self.curve, "x": to_base64url(self.point)}
        numbers, size = self.ec_key.public_numbers(), _coordinate_size(self.ec_key.curve)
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
        public, secret = PublicKey.from_jwk(jwk), jwk_member(jwk, "d")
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

    def for_agreement(self) -> "PrivateKey":
        """The private half of `public.for_agreement()`."""
        if self.curve != "Ed25519" or not isinstance(self._native, bytes):
            return self
        secret = nacl.bindings.crypto_sign_ed25519_sk_to_curve25519(self._native + self.public.point)
        return PrivateKey("X25519", secret)

    def exchange(self, peer: PublicKey) -> bytes:
        own, other = self._native, peer.ec_key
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
