"""Envelopes, against joserfc as an independent implementation, and what is refused."""

import base64
import hashlib
import json
import os

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.concatkdf import ConcatKDFHash
from cryptography.hazmat.primitives.keywrap import aes_key_wrap
from joserfc import jwe as jose_jwe
from joserfc import jws as jose_jws
from joserfc.drafts.jwe_ecdh_1pu import register_ecdh_1pu
from joserfc.jwa import JWEEncModel
from joserfc.jwk import ECKey, OKPKey, import_key
from msgspec.structs import replace
from nacl.secret import Aead

from mediator.didcomm import limits
from mediator.didcomm.document import Document, Method
from mediator.didcomm.errors import EnvelopeError
from mediator.didcomm.identity import Identity, Secrets
from mediator.didcomm.keys import AGREEMENT_CURVES, PrivateKey, PublicKey
from mediator.didcomm.resolver import Resolver
from mediator.didcomm.v2 import jwe
from mediator.didcomm.v2.ciphers import CBC, CIPHERS, GCM
from mediator.didcomm.v2.envelope import anoncrypt, channel_to, seal, sign, unpack
from mediator.didcomm.v2.message import ENCRYPTED_TYPE, SIGNED_TYPE, encode_message, new_message

pytestmark = pytest.mark.filterwarnings("ignore::joserfc.errors.SecurityWarning")


class XChaCha(JWEEncModel):
    """joserfc's own needs pycryptodome. The specification's vectors check the cipher itself."""

    name, description, iv_size, cek_size = "XC20P", "XChaCha20-Poly1305", 192, 256

    def encrypt(self, plaintext, cek, iv, aad):
        sealed = Aead(cek).encrypt(plaintext, aad, iv).ciphertext
        return sealed[:-16], sealed[-16:]

    def decrypt(self, ciphertext, tag, cek, iv, aad):
        return Aead(cek).decrypt(ciphertext + tag, aad, iv)


register_ecdh_1pu()
jose_jwe.JWERegistry.register(XChaCha())
REGISTRY = jose_jwe.JWERegistry(
    algorithms=[jwe.ANONCRYPT, jwe.AUTHCRYPT, *CIPHERS], strict_check_header=False
)
REGISTRY.max_protected_header_length = 10_000
ALICE, BOB, EVE = (Identity.generate() for _ in range(3))
NOTE = new_message("note", {"text": "héllo"})


def b64(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def unb64(text):
    return base64.urlsafe_b64decode(text + "==")


def kid(identity):
    return f"{identity.did}#key-1"


def key(identity):
    return identity.keys[kid(identity)]


def jose_key(identity):
    return import_key(key(identity).to_jwk())


def header_of(envelope):
    return json.loads(unb64(json.loads(envelope)["protected"]))


def changed(envelope, **members):
    return json.dumps({**json.loads(envelope), **members}).encode()


def with_header(envelope, **members):
    return changed(envelope, protected=b64(json.dumps({**header_of(envelope), **members}).encode()))


def jose_encrypt(to, enc, sender=None, aad=None, **extra):
    """joserfc puts `epk` in the recipient's header, as Indicio's library does."""
    header = {"alg": jwe.AUTHCRYPT if sender else jwe.ANONCRYPT, "enc": enc}
    header["apv"] = b64(hashlib.sha256(kid(to).encode()).digest())
    if sender:
        header |= {"skid": kid(sender), "apu": b64(kid(sender).encode())}
    header = {name: value for name, value in (header | extra).items() if value is not None}
    draft = jose_jwe.GeneralJSONEncryption(header, encode_message(NOTE), aad=aad)
    draft.add_recipient({"kid": kid(to)}, jose_key(to))
    sender_key = jose_key(sender) if sender else None
    return json.dumps(jose_jwe.encrypt_json(draft, None, registry=REGISTRY, sender_key=sender_key)).encode()


def jose_decrypt(envelope, to, sender=None):
    sender_key = jose_key(sender) if sender else None
    return jose_jwe.decrypt_json(json.loads(envelope), jose_key(to), registry=REGISTRY, sender_key=sender_key)


def veramo_authcrypt():
    """ECDH-1PU draft 3 with A256GCM, from the primitives."""
    ephemeral, content_key, iv = PrivateKey.generate("X25519"), os.urandom(32), os.urandom(12)
    header = {"alg": jwe.AUTHCRYPT, "enc": GCM, "skid": kid(ALICE), "epk": ephemeral.public.to_jwk()}
    protected = b64(json.dumps(header).encode())
    sealed = AESGCM(content_key).encrypt(iv, encode_message(NOTE), protected.encode())
    secret = ephemeral.exchange(key(BOB).public) + key(ALICE).exchange(key(BOB).public)
    info = (15).to_bytes(4) + b"ECDH-1PU+A256KW" + bytes(8) + (256).to_bytes(4)
    wrapped = aes_key_wrap(ConcatKDFHash(SHA256(), 32, info).derive(secret), content_key)
    recipients = [{"header": {"kid": kid(BOB)}, "encrypted_key": b64(wrapped)}]
    parts = {"iv": b64(iv), "ciphertext": b64(sealed[:-16]), "tag": b64(sealed[-16:])}
    return json.dumps({"protected": protected, "recipients": recipients, **parts}).encode()


def anon(data):
    return jwe.encrypt(data, {kid(BOB): key(BOB).public}, CBC)


def auth(data, sender=ALICE, **changes):
    channel = replace(jwe.Channel(kid(sender), key(sender), kid(BOB), key(BOB).public), **changes)
    return jwe.encrypt(data, {channel.peer_kid: channel.peer_key}, channel.enc, channel)


async def opened_by(identity, envelope, **options):
    return await unpack(envelope, Secrets([identity]), Resolver(), **options)


async def refusal(envelope, **options):
    with pytest.raises(EnvelopeError) as caught:
        await opened_by(BOB, envelope, **options)
    return f"{caught.value.code}: {caught.value}"


@pytest.mark.parametrize("enc", CIPHERS)
@pytest.mark.parametrize("curve", AGREEMENT_CURVES)
async def test_anoncrypt_both_ways(curve, enc):
    bob = Identity.generate(curve=curve)
    opened = await opened_by(bob, jose_encrypt(bob, enc))
    assert (opened.message.body, opened.identity, opened.sender, opened.channel) == (
        NOTE.body,
        bob,
        None,
        None,
    )
    ours = await anoncrypt(NOTE, bob.did, Resolver(), enc)
    assert jose_decrypt(ours, bob).plaintext == encode_message(NOTE)


@pytest.mark.parametrize("curve", AGREEMENT_CURVES)
async def test_authcrypt_both_ways(curve):
    alice, bob = Identity.generate(curve=curve), Identity.generate(curve=curve)
    opened = await opened_by(bob, jose_encrypt(bob, CBC, alice))
    assert (opened.message.body, opened.sender) == (NOTE.body, alice.did)
    assert jose_decrypt(seal(NOTE, opened.channel), alice, bob).plaintext == encode_message(NOTE)


@pytest.mark.parametrize("extra", [{"apv": None}, {"aad": b"more"}])
async def test_anoncrypt_variants(extra):
    assert (await opened_by(BOB, jose_encrypt(BOB, GCM, **extra))).message.id == NOTE.id


@pytest.mark.parametrize("missing", ["skid", "apu"])
async def test_either_skid_or_apu_names_the_sender(missing):
    assert (await opened_by(BOB, jose_encrypt(BOB, CBC, ALICE, **{missing: None}))).sender == ALICE.did


async def test_the_flattened_form():
    envelope = json.loads(auth(encode_message(NOTE)))
    (recipient,) = envelope.pop("recipients")
    assert (await opened_by(BOB, json.dumps(envelope | recipient).encode())).sender == ALICE.did


@pytest.mark.parametrize("member", ["protected", "iv", "ciphertext", "tag"])
async def test_a_member_that_is_not_base64_is_named(member):
    assert member in await refusal(changed(anon(encode_message(NOTE)), **{member: "*"}))


async def test_an_ed25519_key_under_key_agreement_works_as_its_x25519_key():
    signing = PrivateKey.generate("Ed25519")
    did = f"did:peer:2.E{signing.public.multikey}"
    wallet = Identity(did, {f"{did}#key-1": signing.for_agreement()})
    assert (await opened_by(BOB, auth(encode_message(NOTE), wallet))).sender == did
    assert (await opened_by(wallet, await anoncrypt(NOTE, did, Resolver()))).message.id == NOTE.id
    assert "could not be decrypted" in await refusal(auth(encode_message(NOTE), EVE, own_kid=kid(wallet)))


async def test_a_reply_has_the_header_that_wallets_check():
    opened = await opened_by(BOB, jose_encrypt(BOB, CBC, ALICE, typ="application/didcomm+encrypted"))
    assert opened.channel.typ == "application/didcomm+encrypted"
    reply = seal(NOTE, opened.channel)
    header = header_of(reply)
    assert (header["typ"], header["skid"], header["epk"]["crv"]) == (ENCRYPTED_TYPE, kid(BOB), "X25519")
    assert unb64(header["apu"]) == kid(BOB).encode()
    assert unb64(header["apv"]) == hashlib.sha256(kid(ALICE).encode()).digest()
    assert b"=" not in reply


@pytest.mark.parametrize("end", [None, 9])
async def test_old_key_fragments_are_understood_and_echoed(end):
    alice_kid, bob_kid = (f"{who.did}#{key(who).public.multikey[1:end]}" for who in (ALICE, BOB))
    opened = await opened_by(BOB, auth(encode_message(NOTE), own_kid=alice_kid, peer_kid=bob_kid))
    reply = seal(NOTE, opened.channel)
    assert (opened.sender, header_of(reply)["skid"]) == (ALICE.did, bob_kid)
    assert json.loads(reply)["recipients"][0]["header"] == {"kid": alice_kid}


async def test_a_channel_uses_the_curve_that_both_sides_have():
    many = Identity.peer2(
        [PrivateKey.generate(c) for c in AGREEMENT_CURVES], PrivateKey.generate("Ed25519"), []
    )
    wallet = Identity.generate(curve="P-384")
    channel = await channel_to(wallet, many.did, Resolver())
    assert channel.peer_kid == f"{many.did}#key-4"
    assert (await opened_by(many, seal(NOTE, channel))).sender == wallet.did
    with pytest.raises(EnvelopeError, match="in common"):
        await channel_to(wallet, BOB.did, Resolver())


async def test_veramos_authcrypt_is_opt_in_and_answered_in_kind():
    envelope = veramo_authcrypt()
    assert "older form" in await refusal(envelope)
    opened = await opened_by(BOB, envelope, allow_tagless=True)
    assert (opened.sender, opened.channel.tagless) == (ALICE.did, True)
    reply = await opened_by(ALICE, seal(NOTE, opened.channel), allow_tagless=True)
    assert (reply.sender, reply.channel.tagless) == (BOB.did, True)


async def test_veramos_authcrypt_needs_one_recipient_and_its_own_header():
    envelope = veramo_authcrypt()
    (entry,) = json.loads(envelope)["recipients"]
    assert "one recipient" in await refusal(changed(envelope, recipients=[entry] * 2), allow_tagless=True)
    assert f"requires {CBC}" in await refusal(with_header(envelope, apv="AAAA"), allow_tagless=True)


@pytest.mark.parametrize(
    ("curve", "alg"),
    [
        ("Ed25519", "EdDSA"),
        ("P-256", "ES256"),
        ("P-384", "ES384"),
        ("P-521", "ES512"),
        ("secp256k1", "ES256K"),
    ],
)
@pytest.mark.parametrize("flattened", [False, True])
async def test_signatures_by_joserfc_verify(curve, alg, flattened):
    from_jose = (OKPKey if curve == "Ed25519" else ECKey).generate_key(curve)
    multikey = PublicKey.from_jwk(from_jose.as_dict()).multikey
    member = {"protected": {"alg": alg}, "header": {"kid": f"did:key:{multikey}#{multikey}"}}
    signed = jose_jws.serialize_json(
        member if flattened else [member], encode_message(NOTE), from_jose, [alg]
    )
    opened = await opened_by(BOB, json.dumps(signed).encode())
    assert (opened.signer, opened.sender, opened.encrypted) == (f"did:key:{multikey}", None, False)


def test_joserfc_verifies_our_signature():
    signing_kid, signing_key = ALICE.signing_key
    public = import_key(signing_key.public.to_jwk())
    verified = jose_jws.deserialize_json(json.loads(sign(NOTE, ALICE)), public, ["EdDSA"])
    assert verified.payload == encode_message(NOTE)
    assert verified.members[0].headers() == {"typ": SIGNED_TYPE, "alg": "EdDSA", "kid": signing_kid}


@pytest.mark.parametrize(
    ("alg", "fragment", "reason"),
    [
        ("none", "key-2", "not supported"),
        ("HS256", "key-2", "not supported"),
        ("ES256", "key-2", "does not fit"),
        ("EdDSA", "key-1", "not listed under authentication"),
        ("EdDSA", "key-2", "not valid"),
    ],
)
async def test_bad_signatures(alg, fragment, reason):
    envelope = json.loads(sign(NOTE, ALICE))
    header = {"alg": alg, "kid": f"{ALICE.did}#{fragment}"}
    envelope["signatures"][0]["protected"] = b64(json.dumps(header).encode())
    assert reason in await refusal(json.dumps(envelope).encode())


async def test_nested_forms_up_to_the_limit():
    plain, signed = encode_message(NOTE), sign(NOTE, ALICE)
    for envelope, proofs in [
        (anon(signed), (None, ALICE.did)),
        (auth(signed), (ALICE.did, ALICE.did)),
        (anon(auth(plain)), (ALICE.did, None)),
        (anon(auth(signed)), (ALICE.did, ALICE.did)),
    ]:
        opened = await opened_by(BOB, envelope)
        assert (opened.sender, opened.signer) == proofs
    for envelope in anon(anon(auth(signed))), anon(anon(plain)), auth(anon(plain)), auth(auth(plain), EVE):
        assert f"at most {limits.MAX_ENVELOPE_LAYERS} layers" in await refusal(envelope)


async def test_a_replay_keeps_its_fingerprint_however_it_is_dressed():
    envelope = auth(encode_message(NOTE))
    tag = json.loads(envelope)["tag"]
    for replay in envelope, envelope + b" ", changed(envelope, tag=tag + "="), anon(envelope):
        assert (await opened_by(BOB, replay)).fingerprint == unb64(tag)


async def test_claims_that_disagree_with_the_proof():
    as_alice = new_message("note", {}, from_=ALICE.did)
    assert "from header disagrees" in await refusal(auth(encode_message(as_alice), EVE))
    assert "from header disagrees" in await refusal(anon(sign(as_alice, EVE)))
    assert "other than its sender" in await refusal(auth(sign(NOTE, ALICE), EVE))
    assert "could not be decrypted" in await refusal(auth(encode_message(NOTE), EVE, own_kid=kid(ALICE)))
    assert "disagree" in await refusal(jose_encrypt(BOB, CBC, EVE, skid=kid(ALICE)))
    assert (await opened_by(BOB, anon(encode_message(as_alice)))).sender is None


@pytest.mark.parametrize("enc", CIPHERS)
@pytest.mark.parametrize("member", ["iv", "ciphertext", "tag"])
async def test_tampering_and_truncation(enc, member):
    envelope = await anoncrypt(NOTE, BOB.did, Resolver(), enc)
    value = unb64(json.loads(envelope)[member])
    for altered in bytes([value[0] ^ 1]) + value[1:], value[:-4], b"":
        assert (await refusal(changed(envelope, **{member: b64(altered)}))).startswith("e.p.trust.crypto")


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"zip": "DEF"}, "Compressed"),
        ({"crit": ["exp"]}, "Critical"),
        ({"alg": "dir"}, "key algorithm"),
        ({"enc": "A128GCM"}, "content cipher"),
        ({"epk": None}, "no ephemeral key"),
        ({"epk": {"crv": "X25519", "x": b64(bytes(32))}}, "low order"),
        ({"epk": {"crv": "P-256", "x": b64(b"\1" * 32), "y": b64(b"\1" * 32)}}, "not on its curve"),
        ({"epk": PrivateKey.generate("P-256").public.to_jwk()}, "one key-agreement curve"),
        ({"typ": "altered"}, "could not be decrypted"),
    ],
)
async def test_bad_headers(members, reason):
    assert reason in await refusal(with_header(anon(encode_message(NOTE)), **members))


async def test_a_low_order_sender_key_is_refused():
    envelope = auth(encode_message(NOTE), own_kid="did:example:weak#key")
    resolver = Resolver(known=[Document("did:example:weak", (Method("key", "X25519", bytes(32)),))])
    with pytest.raises(EnvelopeError, match="low order"):
        await unpack(envelope, Secrets([BOB]), resolver)


async def test_plaintext_is_refused():
    assert "neither encrypted nor signed" in await refusal(encode_message(NOTE))


async def test_no_did_is_resolved_for_an_envelope_that_is_not_ours():
    envelope = auth(encode_message(NOTE), own_kid="did:unresolvable:1#key")
    assert "method is not supported" in await refusal(envelope)
    with pytest.raises(EnvelopeError, match="not addressed to any key"):
        await opened_by(EVE, envelope)


async def test_recipient_limit():
    def to(number):
        others = {f"did:example:{n}#key": key(EVE).public for n in range(number - 1)}
        return jwe.encrypt(encode_message(NOTE), {**others, kid(BOB): key(BOB).public}, CBC)

    assert (await opened_by(BOB, to(limits.MAX_RECIPIENTS))).message.id == NOTE.id
    assert f"more than {limits.MAX_RECIPIENTS} recipients" in await refusal(to(limits.MAX_RECIPIENTS + 1))
