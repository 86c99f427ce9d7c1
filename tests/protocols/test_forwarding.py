import base64
import json
import socket
import time

import pytest

from mediator.didcomm.identity import Identity
from mediator.didcomm.limits import MAX_ATTACHMENTS, MAX_DID_LENGTH
from mediator.didcomm.v2.envelope import sign
from mediator.didcomm.v2.message import Attachment, AttachmentData, new_message
from support.agent import TYPE, Agent, labels, letter

FORWARD = "routing/2.0/forward"


@pytest.fixture
def bob(mediator):
    return Agent.enrolled(mediator)


@pytest.mark.parametrize(
    "raw",
    [
        b'{ "z" : 1.50,\n\t"a":"\\u00e9\xc3\xa9\\/", "big": 123456789012345678901234567890, "z": 2 }',
        b"{}",
        b'{"protected": 7}',
    ],
)
def test_any_json_object_comes_out_byte_for_byte(bob, raw):
    answer = bob.post(bob.wrap(bob.did, raw))
    assert (answer.status, answer.raw) == (200, b"")
    assert [item.raw for item in bob.fetch()] == [raw]


def test_a_base64_attachment_is_delivered_as_json(bob):
    attachment = Attachment(data=AttachmentData(base64=base64.b64encode(letter("a")).decode()))
    assert bob.request(FORWARD, {"next": bob.did}, attachments=[attachment]).status == 200
    assert labels(bob.fetch()) == ["a"]


def test_next_may_name_a_key(bob):
    assert bob.forward(bob.did + "#key-1", "a").status == 200
    assert bob.count() == 1


def test_a_link_is_refused_and_never_fetched(bob):
    with socket.create_server(("127.0.0.1", 0)) as trap:
        trap.setblocking(False)
        link = AttachmentData(links=[f"http://127.0.0.1:{trap.getsockname()[1]}/"], hash="x")
        assert bob.request(FORWARD, {"next": bob.did}, attachments=[Attachment(data=link)]).status == 400
        with pytest.raises(BlockingIOError):
            trap.accept()


@pytest.mark.parametrize("bad", [b"[1]", b'"text"', b"7"])
def test_one_bad_attachment_refuses_the_whole_forward(bob, bad):
    assert bob.post(bob.wrap(bob.did, letter("good"), bad)).problem == (400, "e.p.msg")
    assert bob.count() == 0


@pytest.mark.parametrize("body", [{}, {"next": 7}, {"next": "bob"}, {"next": "did:x:a b.>"}, {"next": None}])
def test_a_bad_next_is_a_clear_error(bob, body):
    answer = bob.request(FORWARD, body, attachments=[Attachment.of_json(None, b"{}")])
    assert answer.status == 400
    assert answer.message.body["comment"]


def test_a_forward_without_attachments_is_refused(bob):
    assert bob.request(FORWARD, {"next": bob.did}).status == 400


def test_attachments_at_the_limit_and_one_past_it(bob):
    many = [letter(number) for number in range(MAX_ATTACHMENTS + 1)]
    assert bob.post(bob.wrap(bob.did, *many)).status == 400
    assert bob.post(bob.wrap(bob.did, *many[:-1])).status == 200
    assert bob.drain(limit=1000) == list(range(MAX_ATTACHMENTS))


def test_did_length_at_the_limit_and_one_past_it(bob):
    longest = f"did:example:{time.time_ns()}".ljust(MAX_DID_LENGTH, "a")
    assert bob.update(longest, "add") == "success"
    assert bob.forward(longest, "a").status == 200
    assert bob.update(longest + "a", "add") == "client_error"
    assert bob.forward(longest + "a", "a").problem == (400, "e.p.did")


def test_a_retry_is_stored_once_however_it_is_wrapped(bob):
    bob.receive_mail("once", "once")
    assert bob.post(bob.wrap(bob.did, letter("once"), anonymous=False)).status == 200
    assert bob.count() == 1


def test_the_same_bytes_for_another_did_are_no_retry(bob, mediator):
    alias, carol = Identity.generate().did, Agent.enrolled(mediator)
    bob.update(alias, "add")
    for did in (bob.did, alias, carol.did):
        assert bob.forward(did, "same").status == 200
    assert (bob.count(), carol.count()) == (2, 1)


def test_a_refusal_is_signed_for_a_stranger_and_encrypted_for_a_known_sender(bob, mediator):
    nobody = Identity.generate().did
    anonymous, known = bob.forward(nobody, "a", id="m-1"), bob.forward(nobody, "a", anonymous=False)
    assert anonymous.problem == known.problem == (404, "e.p.req.not_enroll")
    assert (anonymous.opened.encrypted, anonymous.opened.signer) == (False, mediator.did)
    assert anonymous.headers["content-type"] == "application/didcomm-signed+json"
    assert anonymous.message.pthid == "m-1"
    assert known.opened.sender == mediator.did


def test_unencrypted_forwards_are_refused(bob):
    attachments = [Attachment.of_json(None, b"{}")]
    message = new_message(TYPE + FORWARD, {"next": bob.did}, from_=bob.did, attachments=attachments)
    plain = {
        "id": "1",
        "type": TYPE + FORWARD,
        "body": {"next": bob.did},
        "attachments": [{"data": {"json": {}}}],
    }
    assert [bob.post(body).status for body in (sign(message, bob.identity), json.dumps(plain))] == [400, 400]
    assert bob.count() == 0


def test_a_forward_that_has_expired_is_refused(bob):
    assert bob.forward(bob.did, "late", expires_time=int(time.time()) - 1).problem == (400, "e.p.req.time")
    assert bob.count() == 0
