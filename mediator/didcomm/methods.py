"""The DID methods whose document is written in the DID itself: did:key, did:peer:2 and did:peer:4."""

from typing import Any

import msgspec
import nacl.bindings

from mediator.didcomm.dids import PEER_2, PEER_4, canonical
from mediator.didcomm.document import Document, Method, Service, read_services
from mediator.didcomm.encoding import from_base58, from_base64, parse
from mediator.didcomm.errors import BAD_DID, EnvelopeError
from mediator.didcomm.keys import AGREEMENT_CURVES, PublicKey, read_multikey, write_multikey

_DID_KEY = "did:key:"
_JSON_MULTICODEC = b"\x80\x04"
_SERVICES = msgspec.json.Decoder(dict[str, Any] | list[Any])
_DOCUMENT = msgspec.json.Decoder(dict[str, Any])


def expand(did: str) -> Document:
    normal = canonical(did)
    if did.startswith(PEER_2 + "."):
        return _peer_2(did, normal.split(".")[1:])
    if did.startswith(PEER_4):
        return _peer_4(did, did.removeprefix(normal))
    if did.startswith(_DID_KEY):
        return _key(did, did.removeprefix(_DID_KEY))
    raise EnvelopeError(
        "The DID method is not supported. Use did:peer:2, did:peer:4, did:key or did:web.", BAD_DID
    )


def _key(did: str, multikey: str) -> Document:
    key = PublicKey.from_multikey(multikey)
    own = (Method(multikey, key.curve, key.point),)
    if key.curve == "Ed25519":
        point = nacl.bindings.crypto_sign_ed25519_pk_to_curve25519(key.point)
        return Document(did, (Method(write_multikey("X25519", point), "X25519", point),), own)
    return Document(did, own if key.curve in AGREEMENT_CURVES else (), () if key.curve == "X25519" else own)


def _peer_2(did: str, segments: list[str]) -> Document:
    methods: dict[str, list[Method]] = {purpose: [] for purpose in "AEVID"}
    services: list[Service] = []
    position = 0
    for segment in segments:
        purpose, value = segment[:1], segment[1:]
        if purpose in methods:
            position += 1
            if key := read_multikey(value):
                methods[purpose].append(Method(f"key-{position}", *key))
        elif purpose != "S":
            raise EnvelopeError("A did:peer:2 has a segment of unknown purpose.", BAD_DID)
        elif value:
            text = from_base64(value, BAD_DID)
            services += read_services(parse(text, _SERVICES, "A did:peer:2 service", BAD_DID))
    return Document(did, tuple(methods["E"]), tuple(methods["V"]), tuple(services))


def _peer_4(did: str, suffix: str) -> Document:
    if not suffix:
        raise EnvelopeError("A short did:peer:4 cannot be resolved. Send its long form.", BAD_DID)
    data = from_base58(suffix[2:]) if suffix.startswith(":z") else b""
    if not data.startswith(_JSON_MULTICODEC):
        raise EnvelopeError("A did:peer:4 does not hold a JSON document.", BAD_DID)
    return Document.from_json(parse(data[2:], _DOCUMENT, "A did:peer:4 document", BAD_DID), did)
