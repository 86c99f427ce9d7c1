import asyncio

import pytest

from bridge.errors import MailboxFull, StoreFull
from bridge.link.streams import Stream
from support.mail_tools import drain, enrol, offer, stuff, under_name

KIB = 1024


async def with_limits(store, recipient, messages, size):
    await store.registry.set_limits(recipient.mailbox, messages, size)
    return await store.registry.recipient(recipient.name_hash)


async def test_one_name_can_use_the_whole_limit_and_shuts_out_no_other(site, server):
    async with site.store(server.url) as store:
        bob = await enrol(store)
        assert await stuff(store, bob) == 1000
        taken = [await stuff(store, under_name(store, bob, f"did:example:{n}")) for n in range(6)]
        assert taken == [50] * 5 + [0]
        assert len(await drain(store, bob.mailbox)) == 1250


async def test_the_reserve_holds_in_bytes_too(site, server):
    async with site.store(server.url, mailbox_max_bytes=100 * KIB) as store:
        bob = await enrol(store)
        assert await stuff(store, bob, 10 * KIB) == 10
        assert await stuff(store, under_name(store, bob, "small"), KIB) == 5
        assert await stuff(store, under_name(store, bob, "one large"), 20 * KIB) == 1
        assert not await offer(store, under_name(store, bob, "past the reserve"), KIB)


async def test_the_limit_is_exact_when_nodes_fill_a_mailbox_together(site, server):
    limit = {"mailbox_max_messages": 400}
    async with site.store(server.url, **limit) as a, site.store(server.url, **limit) as b:
        bob = await enrol(a)
        assert sum(await asyncio.gather(*(stuff(store, bob) for store in (a, b) * 20))) == 400
        assert await a.mailboxes.count(bob.mailbox) == 400


async def test_a_node_that_joins_refuses_mail_for_a_full_mailbox_and_a_lower_limit_removes_none(site, server):
    async with site.store(server.url, mailbox_max_messages=300) as store:
        bob = await enrol(store)
        await stuff(store, bob)
    async with site.store(server.url, mailbox_max_messages=299) as store:
        carol = await enrol(store, "did:example:carol")
        for _ in range(20):
            assert await offer(store, carol)
        assert not any([await offer(store, bob) for _ in range(20)])
        assert await store.mailboxes.count(bob.mailbox) == 300


async def test_a_mailbox_on_the_defaults_is_seldom_counted(site, server, monkeypatch):
    readings, state = [], Stream.state

    async def counted(stream, subject=""):
        readings.append(subject)
        return await state(stream, subject)

    async with site.store(server.url) as store:
        bob = await enrol(store)
        monkeypatch.setattr(Stream, "state", counted)
        for _ in range(900):
            assert await offer(store, bob)
        assert readings.count(store.mailboxes.subject(bob.mailbox)) < 90


async def test_an_account_has_its_own_limits_in_messages(site, server):
    limit = {"mailbox_max_messages": 10}
    async with site.store(server.url, **limit) as a, site.store(server.url, **limit) as b:
        bob, carol = await enrol(a), await enrol(a, "did:example:carol")
        assert await stuff(b, await with_limits(a, bob, 3, None)) == 3
        assert await stuff(b, await with_limits(a, bob, 40, None)) == 37
        assert await stuff(b, await with_limits(a, bob, None, None)) == 0
        assert await stuff(b, carol) == 10
        assert len(await drain(a, bob.mailbox)) == 40


async def test_an_account_has_its_own_limits_in_bytes(site, server):
    async with site.store(server.url, mailbox_max_bytes=100 * KIB) as store:
        bob = await enrol(store)
        assert await stuff(store, await with_limits(store, bob, None, KIB), 64) == 16
        assert await stuff(store, await with_limits(store, bob, None, 301 * KIB), 150 * KIB) == 2


async def test_a_retry_gets_the_receipt_of_its_original_even_from_a_full_mailbox(site, server):
    async with site.store(server.url, mailbox_max_messages=2) as store:
        bob = await enrol(store)
        first, retry = [await store.intake.accept(bob, b"one") for _ in range(2)]
        second = await store.intake.accept(bob, b"two")
        with pytest.raises(MailboxFull):
            await store.intake.accept(bob, b"three")
        late = await store.intake.accept(bob, b"one")
    assert [one.new for one in (first, retry, second, late)] == [True, False, True, False]
    assert first.receipt == retry.receipt == late.receipt != second.receipt


async def test_a_share_counts_what_is_stored(site, server):
    shard_bytes = 2048 * KIB
    async with site.store(server.url, store_max_bytes=8 * shard_bytes, envelope_max_bytes=512 * KIB) as store:
        bob = await enrol(store)
        stream = store.mailboxes.stream(bob.mailbox)
        for _ in range(4):
            await stream.append(store.mailboxes.subject(bob.mailbox[:2] + "0" * 14), bytes(300 * KIB))
        before = (await stream.state()).bytes
        trace = "00-" + "a" * 32 + "-" + "b" * 16 + "-01"
        with pytest.raises(StoreFull):
            for number in range(1000):
                await store.intake.accept(bob, b"%d" % number, trace=trace)
        assert 0.8 < ((await stream.state()).bytes - before) / (shard_bytes / 64) <= 1
