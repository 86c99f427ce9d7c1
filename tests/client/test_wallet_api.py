"""mediator.client against a real mediator: sending, addresses and retries."""

import asyncio
import shutil

import anyio
import pytest
from wallet_tools import DEADLINE, NEVER, Inbox, mail, receiving, run, take, until, until_waiting

from bench.ports import free_port
from mediator.client import (
    Device,
    NoRoute,
    Refused,
    TooLarge,
    Unreachable,
    Wallet,
    WalletError,
    correspondents,
)
from mediator.client.transport import Http
from mediator.didcomm.identity import Identity


async def test_a_letter_proves_its_sender_and_can_be_answered(wallet):
    alice, bob = await wallet(), await wallet()
    sent = await alice.send(bob.addresses[0], {"n": 1}, type="https://example.org/ask/1.0/question")
    await mail(alice, bob, [2], anonymous=True)
    letter, anonymous = (await bob.fetch()).letters
    assert (letter.message.id, letter.message.type) == (sent.id, sent.type)
    assert (letter.sender, letter.recipient, anonymous.sender) == (*alice.addresses, *bob.addresses, None)
    await bob.send(letter.sender, {"n": 3}, thid=sent.id)
    assert (await alice.fetch()).letters[0].message.thid == sent.id
    assert (await bob.ack([letter.id])).message_count == 1


async def test_addresses(wallet):
    alice, bob = await wallet(enrol=False), await wallet()
    first, second = await bob.enrol(), await bob.new_address()
    assert sorted(await bob.registered()) == sorted(bob.addresses) == sorted([first, second])
    await alice.send(second, {"n": 1})
    assert [(await bob.status(did)).message_count for did in (first, second)] == [0, 1]
    await bob.unregister(second)
    with pytest.raises(Refused) as refusal:
        await alice.send(second, {"n": 2})
    assert (refusal.value.status, refusal.value.code) == (404, "e.p.req.not_enroll")
    assert [letter.recipient for letter in (await bob.fetch()).letters] == [second]
    with pytest.raises(Refused, match="client_error"):
        await (await wallet()).register(first)


async def test_rotation_keeps_the_mail_and_a_live_receiver(wallet, tmp_path):
    bob, inbox = await wallet(tmp_path / "bob.json"), Inbox()
    stale = await wallet(shutil.copy(tmp_path / "bob.json", tmp_path / "stale.json"))
    await mail(bob, bob, [1])
    assert await bob.rotate() == bob.did != stale.did
    with pytest.raises(Refused, match="not_enroll"):
        await stale.status()
    async with receiving(bob, inbox, interval=NEVER):
        await until_waiting(bob, 0)
        await bob.rotate()
        await mail(bob, bob, [2])
        await until_waiting(bob, 0)
    assert inbox == [1, 2]
    assert Wallet(bob.url, shutil.copy(tmp_path / "bob.json", tmp_path / "copy.json")).did == bob.did


async def test_an_oversize_message_is_refused_before_it_is_sent(wallet):
    bob = await wallet()
    await bob.send(bob.addresses[0], {"text": "x" * 580_000})
    with pytest.raises(TooLarge, match="Send a reference") as refusal:
        await bob.send(bob.addresses[0], {"text": "x" * 600_000})
    assert refusal.value.size > refusal.value.limit == 2**20


@pytest.mark.parametrize("to", ["bob", "did:example:bob", Identity.generate().did], ids=lambda did: did[:11])
async def test_no_route(wallet, to):
    with pytest.raises(NoRoute):
        await (await wallet(enrol=False)).send(to, {})


async def test_another_mediator_on_a_private_address_needs_permission(wallet, start_mediator):
    bob = await wallet(at=start_mediator(ENVELOPE_MAX_BYTES=600_000))
    for address in bob.addresses[0], Identity.generate([bob.url.replace("127.0.0.1", "localhost")]).did:
        with pytest.raises(NoRoute, match="private_routes"):
            await (await wallet(enrol=False)).send(address, {})
    alice = await wallet(enrol=False, private_routes=True)
    await mail(alice, bob, [1])
    assert await bob.drain(Inbox()) == 1
    with pytest.raises(TooLarge, match="accepts 600000"):
        await mail(alice, bob, ["x" * 400_000])


async def test_wallets_ride_out_a_crash_of_the_mediator(wallet, start_mediator, tmp_path):
    node = start_mediator()
    alice, inboxes = await wallet(at=node, enrol=False, patience=60), [Inbox(), Inbox()]
    live, polling = await wallet(at=node), await wallet(at=node, patience=0)
    rotating = await wallet(tmp_path / "rotating.json", at=node, patience=0)
    await mail(alice, rotating, [0])
    async with (
        receiving(live, inboxes[0], interval=NEVER),
        receiving(polling, inboxes[1], live=False, interval=0.05),
    ):
        for recipient in live, polling:
            await mail(alice, recipient, [1])
        await until(lambda: inboxes == [[1], [1]])
        await anyio.to_thread.run_sync(node.kill)
        with pytest.raises(Unreachable):
            await rotating.rotate()
        sending = asyncio.gather(*(mail(alice, recipient, [2]) for recipient in (live, polling)))
        await anyio.to_thread.run_sync(node.launch().wait_until_serving)
        await sending
        await until(lambda: inboxes == [[1, 2], [1, 2]])
    resumed = await wallet(
        shutil.copy(tmp_path / "rotating.json", tmp_path / "resumed.json"), at=node, enrol=False
    )
    assert (await resumed.status()).message_count == 1
    assert resumed.did != rotating.did


async def test_a_mediator_that_is_not_there():
    async with Wallet(f"http://127.0.0.1:{free_port()}", patience=0) as bob:
        with pytest.raises(Unreachable, match="did not answer"):
            await bob.enrol()


async def test_a_refused_request_is_repeated_no_sooner_than_retry_after(wallet, start_mediator, monkeypatch):
    node = start_mediator(MAILBOX_MAX_MESSAGES=1, RATE_LIMIT=0.5)
    bob, answers, post = await wallet(at=node), [], Http.post
    await mail(bob, bob, [1])

    async def observed(*args):
        began, answer = anyio.current_time(), await post(*args)
        answers.append((began, anyio.current_time(), answer))
        return answer

    monkeypatch.setattr(Http, "post", observed)
    # The mediator asks for a longer wait than the wallet's patience, so there is no second attempt.
    with pytest.raises(Refused, match="mailbox_full") as full:
        await mail(bob, bob, [2])
    assert (full.value.status, full.value.passing) == (429, True)
    assert full.value.retry_after > bob.patience
    assert sum(answer.retry_after == full.value.retry_after for *_, answer in answers) == 1

    for _ in range(100):
        answers.clear()
        assert await bob.registered() == bob.addresses
        if len(answers) > 1:
            break
    (_, refused_at, refusal), (repeated_at, _, success) = answers
    assert (refusal.status, success.status) == (429, 200)
    assert repeated_at - refused_at >= refusal.retry_after >= 1


async def test_expired_mail_is_counted(wallet):
    bob = await wallet()
    await mail(bob, bob, [1], expires_in=2)
    await until_waiting(bob, 0)
    assert ((await bob.status()).expired_count, (await bob.fetch()).ids) == (1, [])


async def test_a_reply_comes_from_the_address_that_was_written_to_in_the_same_thread(wallet):
    alice, bob = await wallet(), await wallet()
    pairwise = await bob.new_address()
    question = await alice.send(pairwise, {"n": 1}, pthid="parent")
    await bob.reply(await take(bob), {"n": 2})
    answer = await take(alice)
    assert (answer.sender, answer.message.thid, answer.message.pthid) == (pairwise, question.id, "parent")
    await alice.reply(answer, {"n": 3})
    assert (await take(bob)).message.thid == question.id
    await mail(alice, bob, [4], anonymous=True)
    with pytest.raises(NoRoute, match="anonymous"):
        await bob.reply(await take(bob), {})


async def test_send_uses_the_address_that_the_peer_knows_even_after_a_restart(wallet, mediator, tmp_path):
    alice, carol, stranger = await wallet(), await wallet(), await wallet()
    async with Wallet(mediator.url, tmp_path / "bob.json") as bob:
        main, for_alice, for_carol = (
            await bob.enrol(),
            await bob.new_address(),
            await bob.new_address(*carol.addresses),
        )
        await alice.send(for_alice, {})
        await take(bob)
    bob = await wallet(tmp_path / "bob.json")
    for peer, address in (alice, for_alice), (carol, for_carol), (stranger, main):
        await mail(bob, peer, [1])
        assert (await take(peer)).sender == address


async def test_a_peer_that_tries_two_addresses_cannot_link_them(wallet):
    mallory, bob = await wallet(), await wallet()
    await bob.new_address()
    for address in bob.addresses:
        await mallory.send(address, {"to": address})
    await bob.drain(lambda letter: bob.send(letter.sender, letter.message.body))
    answers = (await mallory.fetch()).letters
    assert [(one.sender, one.message.body["to"]) for one in answers] == [(own, own) for own in bob.addresses]
    with pytest.raises(WalletError, match="knows several"):
        await mail(bob, mallory, [1])


async def test_a_peer_that_may_have_been_forgotten_is_not_taken_for_a_stranger(
    wallet, mediator, tmp_path, monkeypatch
):
    monkeypatch.setattr(correspondents, "PEERS_PER_ADDRESS", 1)
    peers = [await wallet(), await wallet()]
    async with Wallet(mediator.url, tmp_path / "bob.json") as bob:
        await bob.enrol()
        shared = await bob.new_address()
        for peer in peers:
            await peer.send(shared, {"n": 1})
        await bob.drain(Inbox())
    with pytest.raises(WalletError, match="more peers"):
        await mail(await wallet(tmp_path / "bob.json"), peers[1], [1])


async def test_a_pairwise_address_never_becomes_the_main_one(wallet):
    alice, bob = await wallet(), await wallet()
    main, pairwise = bob.addresses[0], await bob.new_address()
    await bob.unregister(main)
    await mail(bob, alice, [1])
    assert (await take(alice)).sender == await bob.enrol() not in (main, pairwise)


async def test_further_headers(wallet):
    bob = await wallet()
    further = {"lang": "fr", "please_ack": [""], "x-order": {"n": 7}}
    for anonymous in False, True:
        await mail(bob, bob, [1], headers=further | {"thid": "t"}, anonymous=anonymous)
        letter = await take(bob)
        assert (letter.headers, letter.message.thid) == (further, "t")
    with pytest.raises(ValueError, match="'from'"):
        await mail(bob, bob, [1], headers={"from": "did:example:other"})


async def test_a_resend_has_the_same_repeat_key_and_another_sender_cannot_take_it(wallet):
    alice, mallory, bob = await wallet(), await wallet(), await wallet()
    for sender in alice, alice, mallory:
        await mail(sender, bob, [1], id="order-7")
    first, resent, other = (await bob.fetch()).letters
    assert first.id != resent.id
    assert first.repeat_key == resent.repeat_key != other.repeat_key


async def test_support_finds_a_message_by_its_receipt(wallet, mediator):
    bob = await wallet()
    sent = await bob.send(bob.addresses[0], {})
    letter = await take(bob)
    assert letter.id[:12] not in sent.receipt
    found = ""
    with anyio.fail_after(DEADLINE):
        while "acknowledged" not in found:
            found = await run(mediator, "events", "--message", sent.receipt, "--json")
    assert letter.id in found


async def test_a_push_device(wallet):
    bob = await wallet()
    assert await bob.device() is None
    await bob.register_device("fcm-token", platform="ios")
    assert await bob.device() == Device("fcm-token", "fcm", "ios")
    await bob.register_device("ab12" * 16, service="apns")
    assert await bob.device() == Device("ab12" * 16, "apns", None)
    await bob.unregister_device()
    assert await bob.device() is None
    with pytest.raises(Refused, match="not_enroll"):
        await (await wallet(enrol=False)).register_device("fcm-token")
