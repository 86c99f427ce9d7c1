"""Every way in which DIDs and their documents spell a public key.

Each reader gives a curve and a point that is not yet checked, or raises an EnvelopeError that names the spelling.
"""

import base64
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, x25519
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_pem_public_key

from mediator.didcomm.encoding import from_base58, from_base64, parse, to_base58
from mediator.didcomm.errors import BAD_CRYPTO, EnvelopeError

Point = tuple[str, bytes]

_MULTICODECS = {
    "X25519": b"\xec\x01",
    "Ed25519": b"\xed\x01",
    "P-256": b"\x80\x24",
    "P-384": b"\x81\x24",
    "P-521": b"\x82\x24",
    "secp256k1": b"\xe7\x01",
}
_CURVES_BY_MULTICODEC = {prefix: curve for curve, prefix in _MULTICODECS.items()}
# `jwk_jcs-pub`: what follows is a JWK, as in EBSI's did:key.
_JWK_MULTICODEC = b"\xd1\xd6\x03"
_COORDINATE_BYTES = {"P-256": 32, "P-384": 48, "P-521": 66, "secp256k1": 32}
_BYTES_25519 = 32
# How a method's type names its curve, as in `EcdsaSecp256r1VerificationKey2019`.
_CURVES_BY_WORD = {
    "x25519": "X25519",
    "curve25519": "X25519",
    "ed25519": "Ed25519",
    "secp256k1": "secp256k1",
    **{f"p{bits}": f"P-{bits}" for bits in (256, 384, 521)},
}
_CURVE_WORD = re.compile("|".join(_CURVES_BY_WORD))
_CURVES_BY_SEC_NAME = {"secp256k1": "secp256k1", **{f"secp{bits}r1": f"P-{bits}" for bits in (256, 384, 521)}}
_LONGEST_KEY_TEXT = 1024
_JWK = msgspec.json.Decoder(dict[str, Any])
_CURVE_LIST = ", ".join(_MULTICODECS)


def write_multikey(curve: str, point: bytes) -> str:
    return "z" + to_base58(_MULTICODECS[curve] + point)


def read_multikey(text: str) -> Point:
    """A key as did:key and did:peer write it."""
    return _read_text("multibase", text, _from_multibase, None)


def read_jwk(jwk: Mapping[str, Any]) -> Point:
    curve = jwk.get("crv")
    if not isinstance(curve, str) or curve not in _MULTICODECS:
        raise EnvelopeError(f"A JWK's crv is none of {_CURVE_LIST}.", BAD_CRYPTO)
    if size := _COORDINATE_BYTES.get(curve):
        # Java writes a coordinate as a signed number, which may be a byte short or have a zero in front.
        x, y = (jwk_member(jwk, name).lstrip(b"\0").rjust(size, b"\0") for name in "xy")
        return curve, b"\x04" + x + y
    return curve, jwk_member(jwk, "x")


def jwk_member(jwk: Mapping[str, Any], name: str) -> bytes:
    value = jwk.get(name)
    if not isinstance(value, str):
        raise EnvelopeError(f"A JWK lacks its {name}.", BAD_CRYPTO)
    return from_base64(value, BAD_CRYPTO, f"A JWK's {name}")


def read_method_key(method: Mapping[str, Any]) -> Point:
    """The key of a verification method."""
    match method.get("publicKeyJwk"):
        case dict(jwk):
            return read_jwk(jwk)
        case str(text):
            return _read_jwk_text(text.encode(errors="replace"))
    for member, decode in _TEXT_MEMBERS.items():
        if isinstance(encoded := method.get(member), str):
            return _read_text(member, encoded, decode, _curve_named_in(str(method.get("type"))))
    if isinstance(pem := method.get("publicKeyPem"), str):
        return _read_pem(pem)
    members = ", ".join(("publicKeyJwk", *_TEXT_MEMBERS, "publicKeyPem"))
    raise EnvelopeError(f"A verification method has none of {members}.", BAD_CRYPTO)


def _curve_named_in(name: str) -> str | None:
    found = _CURVE_WORD.search(name.lower().replace("-", ""))
    return _CURVES_BY_WORD[found[0]] if found else None


def _read_text(spelling: str, text: str, decode: Callable[[str], bytes], named_curve: str | None) -> Point:
    """A multicodec prefix names the curve. Only a key that has none takes it from its method's type."""
    if len(text) > _LONGEST_KEY_TEXT:
        raise EnvelopeError(f"A {spelling} key is longer than {_LONGEST_KEY_TEXT} characters.", BAD_CRYPTO)
    try:
        data = decode(text)
    except (ValueError, EnvelopeError):
        raise EnvelopeError(f"A {spelling} key cannot be decoded.", BAD_CRYPTO) from None
    curve = named_curve
    # A bare key may start like a prefix by chance, so its length decides first.
    if len(data) not in (_BYTES_25519, 2 * _COORDINATE_BYTES.get(named_curve or "", 0)):
        if data.startswith(_JWK_MULTICODEC):
            return _read_jwk_text(data.removeprefix(_JWK_MULTICODEC))
        if data[:2] in _CURVES_BY_MULTICODEC:
            curve, data = _CURVES_BY_MULTICODEC[data[:2]], data[2:]
    if curve is None:
        raise EnvelopeError(
            f"A {spelling} key has no multicodec prefix, and no type, that names one of {_CURVE_LIST}.",
            BAD_CRYPTO,
        )
    if curve in _COORDINATE_BYTES and len(data) == 2 * _COORDINATE_BYTES[curve]:
        data = b"\x04" + data  # Both coordinates, without the byte that says so.
    return curve, data


def _read_jwk_text(text: bytes) -> Point:
    return read_jwk(parse(text, _JWK, "A JWK", BAD_CRYPTO))


def _read_pem(text: str) -> Point:
    try:
        key = load_pem_public_key(text[:_LONGEST_KEY_TEXT].encode())
    except (ValueError, UnsupportedAlgorithm):
        raise EnvelopeError("A publicKeyPem key cannot be decoded.", BAD_CRYPTO) from None
    if isinstance(key, x25519.X25519PublicKey):
        return "X25519", key.public_bytes_raw()
    if isinstance(key, ed25519.Ed25519PublicKey):
        return "Ed25519", key.public_bytes_raw()
    if isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in _CURVES_BY_SEC_NAME:
        point = key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
        return _CURVES_BY_SEC_NAME[key.curve.name], point
    raise EnvelopeError(f"A publicKeyPem key is on none of {_CURVE_LIST}.", BAD_CRYPTO)


def _from_base58(text: str) -> bytes:
    """A bare key, unlike a multicodec value, may start with zero bytes, each of which is written as a 1."""
    digits = text.lstrip("1")
    return bytes(len(text) - len(digits)) + from_base58(digits)


def _from_base32(text: str) -> bytes:
    return base64.b32decode(text + "=" * (-len(text) % 8), casefold=True)


_MULTIBASES: dict[str, Callable[[str], bytes]] = {
    "z": _from_base58,
    **dict.fromkeys("uUmM", from_base64),
    **dict.fromkeys("fF", bytes.fromhex),
    **dict.fromkeys("bB", _from_base32),
}


def _from_multibase(text: str) -> bytes:
    if text[:1] not in _MULTIBASES:
        raise ValueError("the base is not known")
    return _MULTIBASES[text[0]](text[1:])


_TEXT_MEMBERS: dict[str, Callable[[str], bytes]] = {
    "publicKeyMultibase": _from_multibase,
    "publicKeyBase58": _from_base58,
    "publicKeyBase64": from_base64,
    "publicKeyBase64url": from_base64,
    "publicKeyHex": lambda text: bytes.fromhex(text.removeprefix("0x")),
}
