"""A wallet on SICPA's didcomm, which packs and unpacks and leaves DIDs and transport to the app."""

import asyncio
import json
import uuid
from urllib.request import Request, urlopen

import base58
import did_peer_2
from authlib.jose import ECKey, OKPKey
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, x25519
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from didcomm.common.resolvers import ResolversConfig
from didcomm.did_doc.did_doc import DIDDoc
from didcomm.did_doc.did_resolver import DIDResolver
from didcomm.message import Message
from didcomm.pack_encrypted import PackEncryptedConfig, pack_encrypted
from didcomm.secrets.secrets_resolver_in_memory import SecretsResolverInMemory
from didcomm.secrets.secrets_util import jwk_to_secret
from didcomm.unpack import unpack
from pydid import DIDCommService, VerificationMethod
from serve import BASIC_MESSAGE, serve

CODECS = {"Ed25519": b"\xed\x01", "X25519": b"\xec\x01", "P-256": b"\x80\x24", "P-384": b"\x81\x24"}
NIST = {"P-256": ec.SECP256R1(), "P-384": ec.SECP384R1()}
CURVE25519 = {"Ed25519": ed25519.Ed25519PublicKey, "X25519": x25519.X25519PublicKey}


def to_multikey(key):
    form = (
        (Encoding.X962, PublicFormat.CompressedPoint) if key.kty == "EC" else (Encoding.Raw, PublicFormat.Raw)
    )
    return "z" + base58.b58encode(CODECS[key["crv"]] + key.get_public_key().public_bytes(*form)).decode()


def to_jwk(multikey):
    raw = base58.b58decode(multikey[1:])
    curve = next(name for name, codec in CODECS.items() if raw.startswith(codec))
    if curve in NIST:
        return ECKey.import_key(ec.EllipticCurvePublicKey.from_encoded_point(NIST[curve], raw[2:])).as_dict()
    return OKPKey.import_key(CURVE25519[curve].from_public_bytes(raw[2:])).as_dict()


def decode(did):
    if did.startswith("did:peer:4"):
        return json.loads(base58.b58decode(did.split(":")[3][1:])[2:])
    return did_peer_2.resolve(did)


class PeerResolver(DIDResolver):
    """The library reads only flat services, and wraps a forward only for the routing keys that one lists."""

    def __init__(self, list_routing_keys):
        self.list_routing_keys = list_routing_keys

    def _flat_service(self, uri):
        routing_keys = []
        if uri.startswith("did:") and self.list_routing_keys:
            mediator = decode(uri)
            routing_keys = [uri + mediator["keyAgreement"][0]]
            uri = mediator["service"][0]["serviceEndpoint"]["uri"]
        return DIDCommService(
            id="#service",
            service_endpoint=uri,
            recipient_keys=[],
            routing_keys=routing_keys,
            accept=["didcomm/v2"],
        )

    async def resolve(self, did):
        document = decode(did)
        uri = document["service"][0]["serviceEndpoint"]["uri"]
        return DIDDoc(
            id=did,
            authentication=[did + key for key in document["authentication"]],
            key_agreement=[did + key for key in document["keyAgreement"]],
            verification_method=[
                VerificationMethod(
                    id=did + method["id"],
                    type="JsonWebKey2020",
                    controller=did,
                    public_key_jwk=to_jwk(method["publicKeyMultibase"]),
                )
                for method in document["verificationMethod"]
            ],
            service=[self._flat_service(uri)],
        )


def post(packed):
    headers = {"Content-Type": "application/didcomm-encrypted+json"}
    request = Request(packed.service_metadata.service_endpoint, packed.packed_msg.encode(), headers)
    with urlopen(request, timeout=15) as response:
        return response.read().decode()


class Sicpa:
    def __init__(self):
        self._secrets = []
        self._letters = []

    def _resolvers(self, list_routing_keys=True):
        return ResolversConfig(SecretsResolverInMemory(self._secrets), PeerResolver(list_routing_keys))

    def _new_did(self, uri, curve):
        if curve in NIST:
            keys = [ECKey.generate_key(curve, is_private=True) for _ in range(2)]
        else:
            keys = [OKPKey.generate_key(name, is_private=True) for name in ("X25519", "Ed25519")]
        did = did_peer_2.generate(
            [
                did_peer_2.KeySpec.key_agreement(to_multikey(keys[0])),
                did_peer_2.KeySpec.verification(to_multikey(keys[1])),
            ],
            [{"type": "DIDCommMessaging", "serviceEndpoint": {"uri": uri, "accept": ["didcomm/v2"]}}],
        )
        for number, key in enumerate(keys, 1):
            self._secrets.append(jwk_to_secret(key.as_dict(is_private=True) | {"kid": f"{did}#key-{number}"}))
        return did

    async def _ask(self, name, body):
        request = Message(
            id=str(uuid.uuid4()),
            type="https://didcomm.org/" + name,
            frm=self.account,
            to=[self.mediator],
            body=body,
            custom_headers={"return_route": "all"},
        )
        packed = await pack_encrypted(self._resolvers(), request, self.mediator, self.account)
        reply = await unpack(self._resolvers(), post(packed))
        assert reply.metadata.authenticated
        assert reply.message.frm == self.mediator
        return reply.message

    async def enrol(self, mediator, url, curve="X25519"):
        self.mediator = mediator
        self.account = self._new_did("didcomm:transport/queue", curve)
        grant = await self._ask("coordinate-mediation/3.0/mediate-request", {})
        self.did = self._new_did(grant.body["routing_did"][0], curve)
        updates = [{"recipient_did": self.did, "action": "add"}]
        reply = await self._ask("coordinate-mediation/3.0/recipient-update", {"updates": updates})
        assert reply.body["updated"][0]["result"] == "success"
        return self.did

    async def send(self, to, content, anonymous=False, list_routing_keys=True, protect_sender=False):
        sender = None if anonymous else self.did
        letter = Message(
            id=str(uuid.uuid4()), type=BASIC_MESSAGE, frm=sender, to=[to], body={"content": content}
        )
        config = PackEncryptedConfig(protect_sender_id=protect_sender)
        post(await pack_encrypted(self._resolvers(list_routing_keys), letter, to, sender, pack_config=config))

    async def pickup(self):
        attachments = (await self._ask("messagepickup/3.0/delivery-request", {"limit": 10})).attachments
        if attachments:
            for attachment in attachments:
                letter = await unpack(self._resolvers(), attachment.data.json)
                self._letters.append(letter.message.body["content"])
            ids = [attachment.id for attachment in attachments]
            await self._ask("messagepickup/3.0/messages-received", {"message_id_list": ids})

    async def queued(self):
        return (await self._ask("messagepickup/3.0/status-request", {})).body["message_count"]

    async def letters(self):
        return self._letters

    async def close(self):
        pass


asyncio.run(serve(Sicpa))
