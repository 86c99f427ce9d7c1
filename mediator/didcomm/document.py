"""What DIDComm needs from a DID document: keys by relationship, and endpoints."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from msgspec import Struct

from mediator.didcomm.dids import PEER_2, old_fragments, same_did
from mediator.didcomm.encoding import from_base58
from mediator.didcomm.errors import BAD_CRYPTO, BAD_DID, EnvelopeError
from mediator.didcomm.keys import PublicKey, read_jwk, read_multikey, write_multikey
from mediator.didcomm.limits import MAX_ENDPOINTS_PER_SERVICE, MAX_FRAGMENT_LENGTH

PROFILE = "didcomm/v2"
SERVICE_TYPE = "DIDCommMessaging"

# Suites that write a bare key, with no multicodec prefix to name its curve.
_CURVES_BY_SUITE = {
    "X25519KeyAgreementKey2019": "X25519",
    "Ed25519VerificationKey2018": "Ed25519",
    "EcdsaSecp256k1VerificationKey2019": "secp256k1",
}
_LONGEST_KEY_TEXT = 200


class Method(Struct, frozen=True, array_like=True):
    """A verification method. Its point is checked only when used: most are never used."""

    fragment: str
    curve: str
    point: bytes

    @property
    def key(self) -> PublicKey:
        return PublicKey(self.curve, self.point)


class Service(Struct, frozen=True, array_like=True):
    """A DIDComm v2 endpoint. `uri` is a URL, or the DID of a mediator."""

    uri: str
    routing_keys: tuple[str, ...] = ()


class Document(Struct, frozen=True, array_like=True):
    did: str
    key_agreement: tuple[Method, ...] = ()
    authentication: tuple[Method, ...] = ()
    services: tuple[Service, ...] = ()

    @classmethod
    def from_json(cls, document: Mapping[str, Any], did: str | None = None) -> Self:
        """Read a DID document. Methods and services of other kinds are left out."""
        did = did or document["id"]
        listed = {
            fragment: entry
            for entry in _as_list(document.get("verificationMethod"))
            if isinstance(entry, dict) and (fragment := _own_fragment(entry.get("id"), did))
        }

        def methods(relationship: str) -> tuple[Method, ...]:
            found: dict[str, Method] = {}
            for entry in _as_list(document.get(relationship)):
                embedded = isinstance(entry, dict)
                fragment = _own_fragment(entry.get("id") if embedded else entry, did)
                if not fragment or fragment in found:
                    continue
                if key := _read_key(entry if embedded else listed.get(fragment, {})):
                    found[fragment] = Method(fragment, *key)
            return tuple(found.values())

        services = tuple(read_services(document.get("service")))
        return cls(did, methods("keyAgreement"), methods("authentication"), services)

    @property
    def endpoints(self) -> list[str]:
        return [service.uri for service in self.services]

    def kid(self, method: Method) -> str:
        return f"{self.did}#{method.fragment}"

    def agreement_key(self, kid: str) -> PublicKey:
        return self._find(self.key_agreement, kid, "keyAgreement")

    def authentication_key(self, kid: str) -> PublicKey:
        return self._find(self.authentication, kid, "authentication")

    def _find(self, methods: tuple[Method, ...], kid: str, relationship: str) -> PublicKey:
        fragment = kid.partition("#")[2]
        for method in methods:
            if method.fragment == fragment:
                return method.key
        if self.did.startswith(PEER_2):
            for method in methods:
                if fragment in old_fragments(write_multikey(method.curve, method.point)):
                    return method.key
        raise EnvelopeError(f"The key is not listed under {relationship} in its DID document.", BAD_CRYPTO)


def read_services(services: Any) -> Iterator[Service]:
    """DIDComm v2 endpoints in any spelling: flat, nested or listed, with did:peer:2's abbreviations."""
    for service in _as_list(services):
        if not isinstance(service, dict):
            continue
        if not any(kind in (SERVICE_TYPE, "dm") for kind in _as_list(_field(service, "type", "t"))):
            continue
        for endpoint in _as_list(_field(service, "serviceEndpoint", "s"))[:MAX_ENDPOINTS_PER_SERVICE]:
            uri, details = (
                (endpoint.get("uri"), endpoint) if isinstance(endpoint, dict) else (endpoint, service)
            )
            accept = _as_list(_field(details, "accept", "a"))
            if uri and isinstance(uri, str) and (not accept or PROFILE in accept):
                routing_keys = _as_list(_field(details, "routingKeys", "r"))
                yield Service(uri, tuple(key for key in routing_keys if isinstance(key, str)))


def _field(entry: Mapping[str, Any], name: str, abbreviation: str) -> Any:
    return entry.get(name, entry.get(abbreviation))


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _own_fragment(reference: Any, did: str) -> str | None:
    if not isinstance(reference, str):
        return None
    owner, _, fragment = reference.rpartition("#")
    if len(fragment) > MAX_FRAGMENT_LENGTH:
        raise EnvelopeError(f"A key's id is longer than {MAX_FRAGMENT_LENGTH} characters.", BAD_DID)
    return fragment if not owner or same_did(owner, did) else None


def _read_key(method: Mapping[str, Any]) -> tuple[str, bytes] | None:
    match method:
        case {"publicKeyJwk": dict(jwk)}:
            return read_jwk(jwk)
        case {"publicKeyMultibase": str(text)} if len(text) <= _LONGEST_KEY_TEXT:
            return read_multikey(text)
        case {"publicKeyBase58": str(text), "type": str(suite)} if len(text) <= _LONGEST_KEY_TEXT:
            if curve := _CURVES_BY_SUITE.get(suite):
                return curve, from_base58(text.lstrip("1")).rjust(32, b"\0")
    return None
