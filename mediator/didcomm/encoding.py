"""Base64, base58 and JSON, as they are read from peers: bounded, and failing only with EnvelopeError."""

import json
import os
import re
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
import pybase64

from mediator.didcomm.errors import BAD_DID, BAD_MESSAGE, EnvelopeError
from mediator.didcomm.limits import MAX_ATTACHED_JSON_DEPTH, MAX_JSON_DEPTH

T = TypeVar("T")

SHA256_MULTIHASH = b"\x12\x20"
_BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_BASE58_DIGITS = bytes(_BASE58.find(chr(byte)) % 256 for byte in range(256))
_BASE58_PAIRS = [high + low for high in _BASE58 for low in _BASE58]
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LARGEST_NUMBER = 1e308
_DIGITS_OF_LARGEST_NUMBER = b"0" * 309
_MISSING_FIELD = re.compile(r"Object missing required field `([^`]+)`")
_FIELD_PATH = re.compile(r" - at `\$\.?([^`]+)`$")


def new_id() -> str:
    """A random UUID, for a quarter of what the uuid module takes."""
    digits = os.urandom(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"


def to_base64url(data: bytes) -> str:
    return pybase64.b64encode_as_string(data, b"-_").rstrip("=")


def to_padded_base64url(data: bytes) -> str:
    return pybase64.b64encode_as_string(data, b"-_")


def for_either_alphabet(value: object) -> bytes:
    """JSON whose base64 is the same in both alphabets, since Veramo, aries-vcx and Swift each read only one.

    Of printable ASCII, only three characters lead to the digits in which the alphabets differ.
    """
    text = json.dumps(value, separators=(",", ":"))
    return re.sub(r"[?>~]", lambda match: f"\\u{ord(match[0]):04x}", text).encode()


def from_base64(text: str, code: str = BAD_MESSAGE, what: str = "A value") -> bytes:
    """Decode either alphabet, padded or not."""
    try:
        return pybase64.b64decode(
            text.replace("+", "-").replace("/", "_") + "=" * (-len(text) % 4), b"-_", True
        )
    except ValueError:
        raise EnvelopeError(f"{what} is not valid base64.", code) from None


def from_base58(text: str) -> bytes:
    """Decode a multicodec value, which never starts with a zero byte."""
    digits = text.encode("ascii", "replace").translate(_BASE58_DIGITS)
    if not digits or digits[0] == 0 or 255 in digits:
        raise EnvelopeError("A DID holds a value that is not valid base58.", BAD_DID)
    number = _base58_number(digits)
    return number.to_bytes((number.bit_length() + 7) // 8)


def to_base58(data: bytes) -> str:
    """Four digits at a time. The base58 package takes four times as long for the document in a did:peer:4."""
    number, digits = int.from_bytes(data), list[str]()
    while number:
        number, four = divmod(number, 58**4)
        digits += _BASE58_PAIRS[four % 58**2], _BASE58_PAIRS[four // 58**2]
    zeros = len(data) - len(data.lstrip(b"\0"))
    return "1" * zeros + "".join(reversed(digits)).lstrip("1")


def to_multihash(sha256_digest: bytes) -> str:
    """In base58, without a multibase prefix."""
    return to_base58(SHA256_MULTIHASH + sha256_digest)


def _base58_number(digits: bytes) -> int:
    # Digit by digit, as the base58 package does it, is quadratic: too slow for a long did:peer:4.
    if len(digits) > 128:
        half = len(digits) // 2
        scale: int = 58**half
        return _base58_number(digits[:-half]) * scale + _base58_number(digits[-half:])
    number = 0
    for digit in digits:
        number = number * 58 + digit
    return number


def check_depth(data: bytes, limit: int = MAX_JSON_DEPTH) -> None:
    # Counts opening brackets. `replace` finds them with memchr, many times faster than `count`.
    if len(data) - len(data.replace(b"[", b"", limit + 1).replace(b"{", b"", limit + 1)) <= limit:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = unescaped.translate(_DEPTH_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    steps = b"".join(structure.split(b'"')[::2])
    if b"\x01" * (limit + 1) in steps or max(accumulate(memoryview(steps).cast("b")), default=0) > limit:
        raise EnvelopeError(f"JSON is nested more than {limit} levels deep.")


def name_the_field(error: msgspec.ValidationError, what: str) -> str:
    """Say which field is at fault. msgspec's own text can quote the input, but its paths hold only our names."""
    place, missing = _FIELD_PATH.search(str(error)), _MISSING_FIELD.match(str(error))
    path = ".".join(found[1] for found in (place, missing) if found)
    if missing:
        return f"{what} lacks the field `{path}`."
    return f"{what} has an invalid `{path}`." if path else f"{what} is the wrong kind of JSON value."


def parse(data: bytes, decoder: msgspec.json.Decoder[T], what: str, code: str = BAD_MESSAGE) -> T:
    check_depth(data)
    try:
        return decoder.decode(data)
    except msgspec.ValidationError as error:
        raise EnvelopeError(name_the_field(error, what), code) from None
    except ValueError:
        raise EnvelopeError(f"{what} is not valid JSON.", code) from None


def _check_number(text: str) -> None:
    if abs(float(text)) > _LARGEST_NUMBER:
        raise EnvelopeError("Attached JSON holds a number that is out of range.")


_ANY_OBJECT = msgspec.json.Decoder(dict[str, Any], float_hook=_check_number)


def check_embeddable(data: bytes) -> None:
    """Pass only one JSON object that the strictest wallet can parse when it is set inside a delivery."""
    check_depth(data, MAX_ATTACHED_JSON_DEPTH)
    try:
        _ANY_OBJECT.decode(data)
        # msgspec takes integers that overflow other parsers, and has no hook for them.
        if _DIGITS_OF_LARGEST_NUMBER in data.translate(_DIGITS_TO_ZERO):
            json.loads(data, parse_int=_check_number)
    except ValueError:
        raise EnvelopeError("An attachment is not one JSON object in valid UTF-8.") from None
