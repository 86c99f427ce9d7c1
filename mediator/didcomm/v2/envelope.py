"""Opening and making envelopes."""

import msgspec
from msgspec import Struct

from mediator.didcomm.dids import did_of, same_did
from mediator.didcomm.document import Document, Method
from mediator.didcomm.encoding import from_base64, parse, to_base64url
from mediator.didcomm.errors import BAD_CRYPTO, BAD_DID, EnvelopeError
from mediator.didcomm.identity import Identity, Secrets
from mediator.didcomm.keys import AGREEMENT_CURVES
from mediator.didcomm.limits import MAX_ATTACHMENTS, MAX_ENVELOPE_LAYERS, MAX_RECIPIENTS
from mediator.didcomm.resolver import Resolver
from mediator.didcomm.v2 import jwe, jws
from mediator.didcomm.v2.ciphers import CBC
from mediator.didcomm.v2.jwe import Channel as Channel
from mediator.didcomm.v2.message import SIGNED_TYPE, Message, decode_message, encode_message

_BAD_NESTING = (
    f"An envelope has at most {MAX_ENVELOPE_LAYERS} layers: anoncrypt, authcrypt and a signature, "
    "each once and in that order."
)


class Opened(Struct, frozen=True):
    message: Message
    # The identity of ours that was addressed; None if the message was only signed.
    identity: Identity | None
    # The DID that authcrypt proves, as the peer spelled it. `message.from_` alone proves nothing.
    sender: str | None
    signer: str | None
    channel: Channel | None
    # The same for every replay of an envelope, however it is respelled or wrapped in anoncrypt.
    fingerprint: bytes
    # `sender`, or the DID that it stands for if it is a short form. Accounts go by this one.
    long_sender: str | None = None
    # The message's JSON, for headers that `Message` does not know.
    plaintext: bytes = b""

    @property
    def encrypted(self) -> bool:
        return self.identity is not None

    @property
    def tagless(self) -> bool:
        return self.channel is not None and self.channel.tagless


class _Layer(Struct):
    """The members of a JWE and of a JWS, so that one parse reads either."""

    protected: str | None = None
    recipients: list[jwe.Recipient] | None = None
    encrypted_key: str | None = None
    iv: str = ""
    ciphertext: str | None = None
    tag: str = ""
    aad: str | None = None
    payload: str | None = None
    signatures: list[jws.Signature] | None = None
    signature: str | None = None
    # Of the only recipient, or the only signature, in the flattened form.
    header: jwe.Header | None = None

    @property
    def is_envelope(self) -> bool:
        return self.ciphertext is not None or self.payload is not None

    def as_jwe(self, ciphertext: str) -> jwe.Jwe:
        recipients = self.recipients
        if not recipients and self.header and self.encrypted_key:
            recipients = [jwe.Recipient(self.header, self.encrypted_key)]
        if not self.protected or not recipients:
            raise EnvelopeError("An encrypted envelope needs a protected header and recipients.")
        return jwe.Jwe(self.protected, recipients, self.iv, ciphertext, self.tag, self.aad)

    def only_signature(self) -> jws.Signature:
        if self.signatures is None and self.protected and self.signature:
            return jws.Signature(
                self.protected, self.signature, jws.Header(kid=self.header.kid if self.header else None)
            )
        if not self.signatures or len(self.signatures) > 1:
            raise EnvelopeError("A signed envelope needs exactly one signature.")
        return self.signatures[0]


_LAYER = msgspec.json.Decoder(_Layer)


async def unpack(
    data: bytes,
    secrets: Secrets,
    resolver: Resolver,
    *,
    allow_tagless: bool = False,
    max_attachments: int = MAX_ATTACHMENTS,
) -> Opened:
    """Open an encrypted or signed envelope, or raise EnvelopeError."""
    layer = parse(data, _LAYER, "The envelope")
    if not layer.is_envelope:
        raise EnvelopeError("The message is neither encrypted nor signed.", BAD_CRYPTO)
    identity, channel, signer, fingerprint = None, None, None, b""
    content: _Layer | Message = layer
    while isinstance(content, _Layer):
        if signer or (channel and content.ciphertext is not None):
            raise EnvelopeError(_BAD_NESTING)
        if content.ciphertext is not None:
            decrypted = await jwe.decrypt(
                content.as_jwe(content.ciphertext), secrets, resolver, allow_tagless
            )
            if identity and not decrypted.channel:
                raise EnvelopeError(_BAD_NESTING)
            data, identity = decrypted.plaintext, decrypted.identity
            channel, fingerprint = decrypted.channel, decrypted.fingerprint
        else:
            payload, signature = content.payload or "", content.only_signature()
            data = from_base64(payload, what="The payload")
            signer = await jws.verify(payload, signature, resolver)
            fingerprint = fingerprint or from_base64(signature.signature)
        content = _read_content(data, max_attachments)

    sender = did_of(channel.peer_kid) if channel else None
    if sender and signer and not same_did(sender, signer):
        raise EnvelopeError("The message is signed by someone other than its sender.", BAD_CRYPTO)
    if (proven := sender or signer) and content.from_ and not same_did(content.from_, proven):
        raise EnvelopeError("The from header disagrees with the proven sender.", BAD_CRYPTO)
    long_sender = await resolver.long_form(sender) if sender else None
    return Opened(content, identity, sender, signer, channel, fingerprint, long_sender, data)


def _read_content(data: bytes, max_attachments: int) -> _Layer | Message:
    # Nearly always a message, which then costs one parse.
    try:
        return decode_message(data, max_attachments)
    except EnvelopeError:
        layer = parse(data, _LAYER, "The message")
        if not layer.is_envelope:
            raise
        return layer


def _encoded(message: Message | bytes) -> bytes:
    return message if isinstance(message, bytes) else encode_message(message)


def seal(message: Message | bytes, channel: Channel) -> bytes:
    """Authcrypt a message, unchanged, to the peer of a channel."""
    return jwe.encrypt(_encoded(message), {channel.peer_kid: channel.peer_key}, channel.enc, channel)


async def channel_to(identity: Identity, did: str, resolver: Resolver) -> Channel:
    """A channel to the first key of `did` on a curve that `identity` has too."""
    document = await resolver.resolve(did)
    for method in _agreement_methods(document, did):
        for kid, key in identity.agreement_keys.items():
            if key.curve == method.curve:
                return Channel(kid, key, document.kid(method), method.key)
    raise EnvelopeError("The two DIDs have no key-agreement curve in common.", BAD_DID)


async def anoncrypt(message: Message | bytes, did: str, resolver: Resolver, enc: str = CBC) -> bytes:
    """Encrypt to every key of `did` that is on the curve of its first, or to the key that a DID URL names."""
    document = await resolver.resolve(did)
    methods = _agreement_methods(document, did)
    chosen = [method for method in methods if method.curve == methods[0].curve]
    return jwe.encrypt(_encoded(message), {document.kid(method): method.key for method in chosen}, enc)


def _agreement_methods(document: Document, url: str) -> list[Method]:
    """The keys that we can encrypt to. An Ed25519 key is given as its X25519 key."""
    if fragment := url.partition("#")[2]:
        named = [(fragment, document.agreement_key(url))]
    else:
        listed = document.key_agreement[:MAX_RECIPIENTS]
        named = [(method.fragment, method.key.for_agreement()) for method in listed]
    methods = [Method(name, key.curve, key.point) for name, key in named if key.curve in AGREEMENT_CURVES]
    if not methods:
        reasons = [key.reason for key in document.unusable if key.relationship == "keyAgreement"]
        refusal = f"The DID has no key-agreement key on {', '.join(AGREEMENT_CURVES)}."
        raise EnvelopeError(" ".join([refusal, *reasons[:1]]), BAD_DID)
    return methods


def sign(message: Message, identity: Identity) -> bytes:
    """Sign a message, unencrypted, as a JWS in the general JSON form."""
    kid, key = identity.signing_key
    payload = to_base64url(encode_message(message))
    signature = jws.sign(payload, key, SIGNED_TYPE)
    signature.header = jws.Header(kid=kid)
    return msgspec.json.encode({"payload": payload, "signatures": [signature]})
