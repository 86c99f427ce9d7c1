"""A removal can stop after any write, and other nodes go on working beside it."""

import itertools

import pytest

from bridge.accounts.keylists import Update
from bridge.errors import Unavailable
from mediator.didcomm.identity import Identity
from support.site import fill, held


@pytest.fixture
async def store(site, monkeypatch):
    monkeypatch.setattr("bridge.timing.CACHE_TRUST_SECONDS", 0.01)
    monkeypatch.setattr("bridge.timing.CACHE_SPREAD_SECONDS", 0.011)
    async with site.store(site.server().url) as opened:
        yield opened


async def account_with(store, *listed):
    did = Identity.generate().did
    owner, _ = await store.registry.enrol(store.registry.hash_name(did), "", did)
    updates = [Update(store.registry.hash_name(name), name, True) for name in listed]
    assert set(await store.keylists.update(owner, updates, b"", None)) <= {"success"}
    return owner, did


async def test_it_can_stop_at_every_write_and_be_repeated(store, monkeypatch):
    request, marks = store.link.request, set()

    async def failing(subject, *args):
        nonlocal writes_left
        if ".MSG.DELETE." in subject or subject.startswith(store.records.root):
            if not writes_left:
                raise Unavailable("the node is gone")
            writes_left -= 1
        return await request(subject, *args)

    for writes in itertools.count(1):
        listed = Identity.generate().did
        bob, did = await account_with(store, listed)
        await fill(store, did, b"a", b"b")
        marks.add(f"{store.records.root}account.{bob.mailbox}")
        writes_left = writes
        with monkeypatch.context() as patch:
            patch.setattr(store.link, "request", failing)
            try:
                await store.remove_account(bob.mailbox)
                break
            except Unavailable:
                pass
        assert await store.registry.is_being_removed(bob.mailbox)
        assert not await store.keylists.mend(bob.mailbox)
        assert await store.registry.owner(bob.name_hash) is None
        assert await store.registry.recipient(store.registry.hash_name(listed)) is None
        await store.remove_account(bob.mailbox)
        assert set((await store.records.stream.state(store.records.root + ">")).subjects) == marks
        assert not await held(store, bob.mailbox)
        assert not await store.registry.is_being_removed(bob.mailbox)
    assert writes > 8


async def test_a_name_that_is_taken_during_the_clean_up_keeps_its_alias(store, monkeypatch):
    listed, delete, heirs = Identity.generate().did, store.records.delete, []
    bob, _ = await account_with(store, listed)
    alias = store.registry.alias_hash(listed)

    async def taken_first(pattern):
        if pattern == f"alias.{alias}" and not heirs:
            heirs.append((await account_with(store, listed))[0])
        await delete(pattern)

    monkeypatch.setattr(store.records, "delete", taken_first)
    await store.remove_account(bob.mailbox)
    assert (await store.registry.recipient(alias)).mailbox == heirs[0].mailbox


async def test_a_forward_that_is_stored_only_after_the_last_look_keeps_the_account(store, monkeypatch):
    (bob, _), spread, admitted = await account_with(store), store.records.spread, []

    async def admitting_a_forward():
        await spread()
        admitted.append(await store.registry.recipient(bob.name_hash))

    monkeypatch.setattr(store.records, "spread", admitting_a_forward)
    assert not await store.close_as_shown(bob.mailbox, lambda _: False)
    assert await store.intake.accept(admitted[0], b"late")
    assert await store.registry.owner(bob.name_hash)


async def test_mail_that_a_slow_or_older_node_stores_after_the_closing_is_not_purged(store):
    bob, _ = await account_with(store)
    assert await store.close_as_shown(bob.mailbox, lambda _: False)
    await store.intake.accept(bob, b"never shown")
    assert await store.remove_account(bob.mailbox, lambda _: False) == 0
    assert [payload for _, payload in await held(store, bob.mailbox)] == [b"never shown"]
