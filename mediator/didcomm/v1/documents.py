"""The DID documents of a handshake: reading where a peer takes its mail, and writing ours in the peer's own form."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from typing import Any

import msgspec

from mediator.didcomm.dids import PEER_2, PEER_4, canonical
from mediator.didcomm.encoding import (
    for_either_alphabet,
    from_base58,
    from_base64,
    parse,
    to_base58,
    to_base64url,
    to_multihash,
)
from mediator.didcomm.errors import BAD_DID, EnvelopeError
from mediator.didcomm.key_spellings import read_method_key
from mediator.didcomm.v1.keys import Verkey

PEER_1 = "did:peer:1"
# Later keys and services are ignored.
MAX_KEYS = MAX_SERVICES = 16
MAX_ROUTING_KEYS = 8
MAX_ENDPOINT_LENGTH = 2048

Json = dict[str, Any]

_SERVICE_TYPES = ("did-communication", "IndyAgent")
_ABBREVIATIONS = {"t": "type", "s": "serviceEndpoint", "r": "routingKeys"}
_JSON_MULTICODEC = b"\x80\x04"
# Credo 0.5 takes no other spelling of it.
_CONTEXT = "https://w3id.org/did/v1"
_SUITE = "Ed25519VerificationKey2018"
_OBJECT = msgspec.json.Decoder(Json)
_SERVICES = msgspec.json.Decoder(Json | list[Any])


@dataclass(frozen=True, slots=True)
class Service:
    """`endpoint` is a URL, or a marker such as `didcomm:transport/queue` where the agent has none."""

    endpoint: str
    routing_keys: tuple[Verkey, ...] = ()


def read_document(data: bytes) -> Json:
    return parse(data, _OBJECT, "A DID document", BAD_DID)


def embedded_document(did: str) -> Json:
    """The document that a did:peer:2 or a long did:peer:4 holds."""
    short = canonical(did)
    if did.startswith(PEER_2 + "."):
        return _peer_2_document(short.split(".")[1:])
    if did.startswith(f"{short}:z") and did.startswith(PEER_4):
        data = from_base58(did.removeprefix(f"{short}:z"))
        if data.startswith(_JSON_MULTICODEC):
            return read_document(data.removeprefix(_JSON_MULTICODEC))
    raise EnvelopeError("Send a did:peer:2 or a long did:peer:4, or attach the DID's document.", BAD_DID)


def _peer_2_document(segments: list[str]) -> Json:
    services = [
        {_ABBREVIATIONS.get(name, name): value for name, value in service.items()}
        for segment in segments
        if segment.startswith("S")
        for service in _objects(parse(from_base64(segment[1:], BAD_DID), _SERVICES, "A service", BAD_DID))
    ]
    keys = [{"publicKeyMultibase": segment[1:]} for segment in segments if not segment.startswith("S")]
    return {"verificationMethod": keys, "service": services}


def services_of(document: Json, key: Verkey) -> list[Service]:
    """The v1 services of a document that lists `key`, the preferred one first."""
    listed = (_objects(document.get(name)) for name in ("publicKey", "verificationMethod", "authentication"))
    if not any(_holds(method, key) for methods in listed for method in islice(methods, MAX_KEYS)):
        raise EnvelopeError("The DID document does not list the key that sent it.", BAD_DID)
    found = [entry for entry in _objects(document.get("service")) if entry.get("type") in _SERVICE_TYPES]
    return [_read_service(entry) for entry in sorted(found[:MAX_SERVICES], key=_priority)]


def _objects(value: Any) -> Iterator[Json]:
    return (entry for entry in (value if isinstance(value, list) else [value]) if isinstance(entry, dict))


def _holds(method: Json, key: Verkey) -> bool:
    with suppress(EnvelopeError):
        return read_method_key(method) == ("Ed25519", key.point)
    return False


def _priority(service: Json) -> int:
    priority = service.get("priority")
    return priority if isinstance(priority, int) else 0


def _read_service(service: Json) -> Service:
    match service.get("serviceEndpoint"), service.get("routingKeys") or []:
        case str(endpoint), list(keys) if (
            len(endpoint) <= MAX_ENDPOINT_LENGTH
            and len(keys) <= MAX_ROUTING_KEYS
            and all(isinstance(key, str) for key in keys)
        ):
            return Service(endpoint, tuple(map(Verkey.parse, keys)))
    raise EnvelopeError(
        f"A service needs an endpoint of at most {MAX_ENDPOINT_LENGTH} characters,"
        f" and at most {MAX_ROUTING_KEYS} routing keys.",
        BAD_DID,
    )


def _services(endpoints: Sequence[str], recipient_key: str, kind: str, id_prefix: str) -> list[Json]:
    return [
        {
            "id": f"{id_prefix}{priority}",
            "type": kind,
            "priority": priority,
            "recipientKeys": [recipient_key],
            "routingKeys": [],
            "serviceEndpoint": endpoint,
        }
        for priority, endpoint in enumerate(endpoints)
    ]


def unqualified(key: Verkey, endpoints: Sequence[str], prefix: str = "") -> tuple[str, Json]:
    """A DID in the manner of Indy, and its document, in which `prefix` stands before the DID."""
    did = to_base58(key.point[:16])
    own = prefix + did
    return did, {
        "@context": _CONTEXT,
        "id": own,
        "publicKey": [{"id": f"{own}#1", "type": _SUITE, "controller": own, "publicKeyBase58": key.base58}],
        "authentication": [{"type": "Ed25519SignatureAuthentication2018", "publicKey": f"{own}#1"}],
        "service": _services(endpoints, key.base58, "IndyAgent", f"{own}#indy"),
    }


def _peer_document(key: Verkey, endpoints: Sequence[str], **method: str) -> Json:
    return {
        "@context": [_CONTEXT],
        "verificationMethod": [{"id": "#key-1", "type": _SUITE, "publicKeyBase58": key.base58, **method}],
        "authentication": ["#key-1"],
        "service": _services(endpoints, "#key-1", "did-communication", "#didcomm-"),
    }


def with_v1_service(document: Json, kid: str, key: Verkey, endpoints: Sequence[str]) -> Json:
    """A public DID's document, to which a wallet can also send a handshake's request without an invitation."""
    did, suite = document["id"], "Ed25519VerificationKey2020"
    added: dict[str, list[Any]] = {
        "verificationMethod": [
            {"id": kid, "type": suite, "controller": did, "publicKeyMultibase": key.multikey}
        ],
        "authentication": [kid],
        "service": _services(endpoints, kid, "did-communication", f"{did}#didcomm-"),
    }
    return document | {name: document[name] + entries for name, entries in added.items()}


def _multihash(data: bytes) -> str:
    return "z" + to_multihash(sha256(data).digest())


def peer_1(key: Verkey, endpoints: Sequence[str]) -> tuple[str, Json]:
    """The DID is a hash of its document, so the document cannot name it as the key's controller."""
    document = _peer_document(key, endpoints, controller="#id")
    did = PEER_1 + _multihash(msgspec.json.encode(document))
    return did, document | {"id": did}


def peer_2(key: Verkey, endpoints: Sequence[str]) -> str:
    short_names = {name: short for short, name in _ABBREVIATIONS.items()}
    segments = [
        to_base64url(
            for_either_alphabet({short_names.get(name, name): value for name, value in service.items()})
        )
        for service in _services(endpoints, "#key-1", "did-communication", "#didcomm-")
    ]
    return ".S".join([f"{PEER_2}.V{key.multikey}", *segments])


def peer_4(key: Verkey, endpoints: Sequence[str]) -> str:
    document = msgspec.json.encode(_peer_document(key, endpoints))
    encoded = "z" + to_base58(_JSON_MULTICODEC + document)
    return f"{PEER_4}{_multihash(encoded.encode())}:{encoded}"
