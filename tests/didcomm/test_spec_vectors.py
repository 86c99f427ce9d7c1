"""The test vectors of the DIDComm Messaging specification."""

import json
import os
from pathlib import Path

import pytest

from mediator.didcomm.document import Document
from mediator.didcomm.errors import EnvelopeError
from mediator.didcomm.identity import Identity, Secrets
from mediator.didcomm.keys import PrivateKey
from mediator.didcomm.resolver import Resolver
from mediator.didcomm.v2.envelope import unpack

FILE = os.environ.get("SPEC_VECTORS", "")
ALICE, BOB = "did:example:alice", "did:example:bob"
PROOFS = [(None, None)] * 3 + [(ALICE, None), (ALICE, ALICE), (ALICE, ALICE)]

pytestmark = pytest.mark.skipif(not FILE, reason="SPEC_VECTORS names no file of the specification's vectors")


@pytest.fixture(scope="module")
def vectors():
    return json.loads(Path(FILE).read_text())


async def open_vector(vectors, envelope, kid=""):
    keys = {jwk["kid"]: PrivateKey.from_jwk(jwk) for jwk in vectors["recipient_secrets"] if kid in jwk["kid"]}
    resolver = Resolver(known=[Document.from_json(vectors["sender_did_document"])])
    return await unpack(json.dumps(envelope).encode(), Secrets([Identity(BOB, keys)]), resolver)


def assert_is_the_plaintext(vectors, message):
    plain = vectors["plaintext"]
    assert (message.id, message.from_, message.to, message.body) == (plain["id"], ALICE, [BOB], plain["body"])
    assert (message.created_at, message.expires_at) == (plain["created_time"], plain["expires_time"])


@pytest.mark.parametrize("index", range(3))
async def test_signed(vectors, index):
    envelope = vectors["signed"][index]
    opened = await open_vector(vectors, envelope)
    assert (opened.encrypted, opened.sender, opened.signer) == (False, None, ALICE)
    assert_is_the_plaintext(vectors, opened.message)
    with pytest.raises(EnvelopeError, match="signature is not valid"):
        await open_vector(vectors, {**envelope, "payload": envelope["payload"][4:]})


@pytest.mark.parametrize("index", range(6))
async def test_encrypted_opens_for_every_recipient(vectors, index):
    envelope = vectors["encrypted"][index]
    for recipient in envelope["recipients"]:
        opened = await open_vector(vectors, envelope, recipient["header"]["kid"])
        assert (opened.identity.did, opened.sender, opened.signer) == (BOB, *PROOFS[index])
        assert_is_the_plaintext(vectors, opened.message)
