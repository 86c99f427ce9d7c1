"""Whatever a peer sends, parsing ends in a result or in an EnvelopeError that does not quote it."""

import asyncio
import base64
import json

import base58
import did_peer_4
from hypothesis import given, settings
from hypothesis import strategies as st

from mediator.didcomm.document import Document
from mediator.didcomm.encoding import check_depth, from_base58, from_base64, to_base58, to_base64url
from mediator.didcomm.errors import EnvelopeError
from mediator.didcomm.identity import Identity, Secrets, web_document
from mediator.didcomm.keys import PrivateKey
from mediator.didcomm.methods import expand
from mediator.didcomm.resolver import Resolver
from mediator.didcomm.v2 import jwe
from mediator.didcomm.v2.ciphers import CBC
from mediator.didcomm.v2.envelope import sign, unpack
from mediator.didcomm.v2.message import Attachment, encode_message, new_message
from mediator.didcomm.web import WebFetcher

seeded = settings(derandomize=True, max_examples=250, deadline=None, database=None)

MARK = "peer-text"
ALICE, BOB = Identity.generate(), Identity.generate()
((ALICE_KID, ALICE_KEY),), ((BOB_KID, BOB_KEY),) = ALICE.agreement_keys.items(), BOB.agreement_keys.items()
CHANNEL = jwe.Channel(ALICE_KID, ALICE_KEY, BOB_KID, BOB_KEY.public)
NOTE = new_message(
    "note", {"a": 1}, from_=ALICE.did, expires_time=1, attachments=[Attachment.of_json("1", b"{}")]
)

texts = (
    st.text(max_size=12) | st.text('"\\[]{}', max_size=8) | st.sampled_from([MARK, "P-256", "dm", "\ud800"])
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=10,
)


def authcrypt(data):
    return jwe.encrypt(data, {BOB_KID: BOB_KEY.public}, CBC, CHANNEL)


ENVELOPES = [authcrypt(encode_message(NOTE)), sign(NOTE, ALICE)]


def paths(value):
    yield ()
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from ((key, *rest) for rest in paths(value[key]))


@st.composite
def mutants(draw, original):
    """The JSON `original` with one member replaced or removed."""
    root = [json.loads(original)]
    *parents, last = (0, *draw(st.sampled_from(list(paths(root[0])))))
    parent = root
    for key in parents:
        parent = parent[key]
    if parents and draw(st.booleans()):
        del parent[last]
    else:
        parent[last] = draw(values)
    return json.dumps(root[0]).encode()


def outcome(action):
    try:
        return action()
    except EnvelopeError as error:
        assert MARK not in str(error)
        assert error.code.startswith("e.p.")
        return None


def try_to_open(data):
    resolver = Resolver(web=WebFetcher(may_dial=lambda _: False))
    return outcome(lambda: asyncio.run(unpack(data, Secrets([BOB]), resolver, allow_tagless=True)))


@seeded
@given(st.sampled_from(ENVELOPES).flatmap(mutants) | st.binary())
def test_an_altered_envelope_never_yields_another_message(data):
    opened = try_to_open(data)
    assert opened is None or opened.message == NOTE


@seeded
@given(st.sampled_from(ENVELOPES), st.integers(0, 2000), st.integers(0, 3), st.binary(max_size=3))
def test_spliced_bytes_never_yield_another_message(envelope, position, cut, insert):
    position %= len(envelope)
    opened = try_to_open(envelope[:position] + insert + envelope[position + cut :])
    assert opened is None or opened.message == NOTE


@seeded
@given(mutants(from_base64(json.loads(ENVELOPES[0])["protected"])))
def test_an_altered_protected_header_never_opens(header):
    assert (
        try_to_open(json.dumps({**json.loads(ENVELOPES[0]), "protected": to_base64url(header)}).encode())
        is None
    )


@seeded
@given(mutants(encode_message(NOTE)))
def test_any_content_in_a_sound_envelope(content):
    if opened := try_to_open(authcrypt(content)):
        assert opened.sender == ALICE.did
        assert opened.message.expires_at is None or isinstance(opened.message.expires_at, float)
        for attachment in opened.message.attachments:
            assert isinstance(json.loads(outcome(attachment.json_bytes) or "{}"), dict)


def sample_document():
    document = json.loads(json.dumps(web_document(ALICE, ["https://wallet.test"])).replace(ALICE.did, ""))
    document["keyAgreement"].append(
        {"id": "#jwk", "publicKeyJwk": PrivateKey.generate("P-256").public.to_jwk()}
    )
    return json.dumps(document)


@seeded
@given(
    mutants(sample_document()).map(lambda text: did_peer_4.encode(json.loads(text), validate=False))
    | mutants('{"t":"dm","s":{"uri":"u","a":["didcomm/v2"],"r":["k"]}}').map(
        lambda text: f"{ALICE.did}.S{to_base64url(text)}"
    )
    | st.builds(str.__add__, st.sampled_from(["did:key:z", "did:peer:2.", ALICE.did, ALICE.did[:-9]]), texts)
)
def test_any_did(did):
    document = outcome(lambda: expand(did)) or Document(did)
    assert all(isinstance(uri, str) for uri in document.endpoints)
    for method in document.key_agreement + document.authentication:
        outcome(lambda method=method: method.key)


def depth(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


@seeded
@given(values, st.integers(0, 4))
def test_the_depth_check_is_exact(value, limit):
    passed = outcome(lambda: check_depth(json.dumps(value).encode(), limit) or True)
    assert bool(passed) == (depth(value) <= limit)


@seeded
@given(st.binary(max_size=40), st.integers(1, 20))
def test_codecs_agree_with_the_usual_ones(piece, repeats):
    data = b"\x01" + piece * repeats
    assert to_base64url(data) == base64.urlsafe_b64encode(data).decode().rstrip("=")
    assert from_base64(to_base64url(data)) == from_base58(base58.b58encode(data).decode()) == data


@given(st.integers(0, 3), st.binary(max_size=700))
def test_base58_is_written_as_the_base58_package_writes_it(zeros, data):
    assert to_base58(bytes(zeros) + data) == base58.b58encode(bytes(zeros) + data).decode()
