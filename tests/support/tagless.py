"""Veramo's older form of authcrypt, as a wallet writes it and as the wallet's contact can forge it."""

import json
import os

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.concatkdf import ConcatKDFHash
from cryptography.hazmat.primitives.keywrap import aes_key_unwrap, aes_key_wrap

from mediator.didcomm.encoding import from_base64, to_base64url
from mediator.didcomm.identity import Identity, Secrets
from mediator.didcomm.keys import PrivateKey, PublicKey
from mediator.didcomm.resolver import Resolver
from mediator.didcomm.v2.envelope import unpack
from mediator.didcomm.v2.message import ENCRYPTED_TYPE, encode_message, new_message
from support.agent import TYPE, Agent, now

ALG = "ECDH-1PU+A256KW"


def _wrapping_key(secret):
    info = len(ALG).to_bytes(4) + ALG.encode() + bytes(8) + (256).to_bytes(4)
    return ConcatKDFHash(SHA256(), 32, info).derive(secret)


def _agreement_keys(did):
    document = now(Resolver().resolve(did))
    return {document.kid(method): method.key for method in document.key_agreement}


def _envelope(header, recipients, content_key, message):
    protected, iv = to_base64url(json.dumps(header).encode()), os.urandom(12)
    sealed = AESGCM(content_key).encrypt(iv, encode_message(message), protected.encode())
    fields = {"iv": iv, "ciphertext": sealed[:-16], "tag": sealed[-16:]}
    encoded = {name: to_base64url(value) for name, value in fields.items()}
    return json.dumps({"protected": protected, "recipients": recipients} | encoded).encode()


class TaglessAgent(Agent):
    def write(self, to, message, keys=None):
        """To each agreement key of a DID, or to the first so many."""
        ((skid, own),) = self.identity.agreement_keys.items()
        ephemeral, content_key = PrivateKey.generate("X25519"), os.urandom(32)
        header = {"typ": ENCRYPTED_TYPE, "alg": ALG, "enc": "A256GCM", "skid": skid}
        recipients = []
        for kid, key in list(_agreement_keys(to).items())[:keys]:
            wrapped = aes_key_wrap(_wrapping_key(ephemeral.exchange(key) + own.exchange(key)), content_key)
            recipients.append({"header": {"kid": kid}, "encrypted_key": to_base64url(wrapped)})
        return _envelope(header | {"epk": ephemeral.public.to_jwk()}, recipients, content_key, message)

    def seal(self, name, body=None, *, anonymous=False, **headers):
        if anonymous:
            return super().seal(name, body, anonymous=True, **headers)
        message = new_message(TYPE + name, body, from_=self.did, to=[self.mediator_did], **headers)
        return self.write(self.mediator_did, message, keys=1)

    def open(self, raw):
        raw = raw.encode() if isinstance(raw, str) else raw
        return now(unpack(raw, Secrets([self.identity]), self.resolver, allow_tagless=True))


class Forger(Agent):
    """A contact whose DID lists the mediator's key beside its own. What it seals passes for the wallet's."""

    def __init__(self, node):
        super().__init__(node)
        self.typ = ENCRYPTED_TYPE
        self._mediators_kid, key = next(iter(_agreement_keys(node.did).items()))
        self.did = f"{self.identity.did}.E{key.multikey}"

    def capture(self, envelope):
        """Takes any message that the wallet has written to this contact."""
        captured = json.loads(envelope)
        self._header = json.loads(from_base64(captured["protected"]))
        own_entry, entry = captured["recipients"]
        self._recipients = [entry | {"header": entry["header"] | {"kid": self._mediators_kid}}]
        self.victim = self._header["skid"].partition("#")[0]
        (own,) = self.identity.agreement_keys.values()
        sender = now(self.resolver.agreement_key(self._header["skid"]))
        epk = PublicKey.from_jwk(self._header.get("epk") or own_entry["header"]["epk"])
        wrapping_key = _wrapping_key(own.exchange(epk) + own.exchange(sender))
        self._content_key = aes_key_unwrap(wrapping_key, from_base64(own_entry["encrypted_key"]))
        return self

    def seal(self, name, body=None, **headers):
        message = new_message(TYPE + name, body, from_=self.victim, to=[self.mediator_did], **headers)
        return _envelope(self._header | {"typ": self.typ}, self._recipients, self._content_key, message)


def contact_of(wallet, identity=None):
    """A forger to whom the wallet has written once, from its account's DID or from another of its own."""
    forger, writer = Forger(wallet.node), TaglessAgent(wallet.node, identity or wallet.identity)
    return forger.capture(writer.write(forger.did, new_message(TYPE + "basicmessage/2.0/message")))


def new_did():
    return Identity.generate().did
