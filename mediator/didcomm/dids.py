"""DID syntax, and one spelling for each DID."""

import re
from hashlib import sha256

from mediator.didcomm.encoding import SHA256_MULTIHASH, from_base58, to_multihash
from mediator.didcomm.errors import BAD_DID, EnvelopeError
from mediator.didcomm.limits import MAX_DID_LENGTH, MAX_FRAGMENT_LENGTH

DID_JWK = "did:jwk:"
DID_KEY = "did:key:"
PEER_0 = "did:peer:0"
PEER_2 = "did:peer:2"
PEER_3 = "did:peer:3"
PEER_4 = "did:peer:4"

# "=" is outside DID syntax, but older did:peer:2 services are padded with it.
_DID = re.compile(r"did:[a-z0-9]+:[A-Za-z0-9._:%=-]*[A-Za-z0-9._=-]")
_PEER_4_SHORT_LENGTH = 57


def did_of(url: str) -> str:
    """The DID in a DID URL, as it is spelled there."""
    return url.partition("#")[0].partition("?")[0]


def canonical(did: str) -> str:
    """The one string that stands for every spelling of this DID or DID URL.

    Stores look names up by a hash of this string, so it must never change for a DID that it takes today.
    """
    bare = did_of(did)
    if len(bare) > MAX_DID_LENGTH:
        raise EnvelopeError(f"A DID is longer than {MAX_DID_LENGTH} characters.", BAD_DID)
    if len(did) - len(bare) > 1 + MAX_FRAGMENT_LENGTH:
        raise EnvelopeError(f"A DID's fragment is longer than {MAX_FRAGMENT_LENGTH} characters.", BAD_DID)
    if not _DID.fullmatch(bare):
        raise EnvelopeError("A DID is malformed.", BAD_DID)
    if bare.startswith(PEER_2):
        return bare.replace("=", "")
    if bare.startswith(PEER_4):
        return _short_form(bare)
    return bare


def alias(name: str) -> str | None:
    """The did:peer:3 that stands for a canonical did:peer:2. No other name has an alias."""
    if not name.startswith(PEER_2 + "."):
        return None
    digest = sha256(name.removeprefix(PEER_2).encode()).digest()
    return f"{PEER_3}z{to_multihash(digest)}"


def is_short_form(did: str) -> bool:
    """Whether this DID is only the hash of another, and so holds no keys."""
    return did.startswith(PEER_3) or (did.startswith(PEER_4) and len(did) == _PEER_4_SHORT_LENGTH)


def same_did(one: str, other: str) -> bool:
    if one == other:
        return True
    one, other = canonical(one), canonical(other)
    return one == other or alias(one) == other or one == alias(other)


def old_fragments(multikey: str) -> tuple[str, ...]:
    """What libraries called a key of a did:peer:2 before the method numbered them."""
    return multikey, multikey[1:], multikey[1:9]


def _short_form(did: str) -> str:
    digest, separator, document = did.removeprefix(PEER_4).partition(":")
    if not digest.startswith("z") or len(PEER_4 + digest) != _PEER_4_SHORT_LENGTH:
        raise EnvelopeError("A did:peer:4 is malformed.", BAD_DID)
    if separator and from_base58(digest[1:]) != SHA256_MULTIHASH + sha256(document.encode()).digest():
        raise EnvelopeError("A did:peer:4 does not match its hash.", BAD_DID)
    return PEER_4 + digest
