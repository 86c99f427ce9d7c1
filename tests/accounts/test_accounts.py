"""What an account holds in the registry is bounded, goes with it, and comes back after damage."""

import time
from functools import partial

import pytest

from bridge.accounts.keylists import Update
from bridge.accounts.records import Alias
from bridge.accounts.registry import Taken, Withheld
from bridge.concurrency import each
from mediator.didcomm.identity import Identity
from support.site import fill, held, until

BOB = "did:example:bob"


@pytest.fixture
async def store(site):
    async with site.store(site.server().url, account_max_dids=5) as opened:
        yield opened


async def enrolled(store, did):
    return (await store.registry.enrol(store.registry.hash_name(did), "", did))[0]


async def update(store, owner, *changes):
    updates = [Update(store.registry.hash_name(did), did, add) for did, add in changes]
    return await store.keylists.update(owner, updates, b"", None)


async def keys_in(store):
    subjects = (await store.records.stream.state(store.records.root + ">")).subjects
    return sorted(subject.removeprefix(store.records.root) for subject in subjects)


async def test_reserved_names_are_bounded_and_the_newest_are_kept(store):
    bob, eve = await enrolled(store, BOB), await enrolled(store, "did:example:eve")
    await update(store, bob, (BOB, True), (BOB, False), ("did:example:kept", True))
    churn = [(f"did:example:{number}", add) for number in range(40) for add in (True, False)]
    assert set(await update(store, bob, *churn)) == {"success"}
    routes = [key for key in await keys_in(store) if key.startswith("route.")]
    assert len(routes) == 2 + 5
    assert await store.registry.owner(bob.name_hash)
    asked = [(f"did:example:{name}", True) for name in ("kept", 39, 36, 35)]
    assert await update(store, eve, *asked) == ["taken", "taken", "taken", "success"]


async def test_removal_leaves_nothing_that_leads_to_the_mailbox(store):
    first, second, listed, given_up = (Identity.generate().did for _ in range(4))
    bob = await enrolled(store, first)
    await update(store, bob, (listed, True), (given_up, True), (given_up, False))
    await store.registry.set_part(bob.mailbox, "from-a-later-version", Alias, lambda _: Alias("a device"))
    successor = store.registry.hash_name(second)
    await store.keylists.reserve(bob.mailbox, (), map(bytes.fromhex, (bob.name_hash, successor)))
    await store.registry.rotate(bob, successor, second)
    assert len(await keys_in(store)) == 3 + 2 * 4

    await store.remove_account(bob.mailbox)
    assert await keys_in(store) == [f"account.{bob.mailbox}"]
    mark, _ = await store.records.read(f"account.{bob.mailbox}", dict)
    assert (mark["removed"], mark["owner"], mark["name"]) == (True, "", "")


async def test_a_block_holds_for_all_the_accounts_names(store):
    bob, eve = await enrolled(store, BOB), await enrolled(store, "did:example:eve")
    await update(
        store,
        bob,
        ("did:example:listed", True),
        ("did:example:reserved", True),
        ("did:example:reserved", False),
    )
    await store.registry.set_blocked(bob.mailbox, True)
    for did in ("did:example:listed", "did:example:reserved"):
        with pytest.raises(Withheld):
            await enrolled(store, did)
        with pytest.raises(Taken):
            await store.registry.rotate(eve, store.registry.hash_name(did))
    await store.registry.set_blocked(bob.mailbox, False)
    assert (await enrolled(store, "did:example:listed")).mailbox != bob.mailbox


async def test_a_lost_account_or_route_strands_no_mail(site, store):
    bob = await enrolled(store, BOB)
    await update(store, bob, ("did:example:listed", True))
    await fill(store, BOB, b"waiting")
    url = store.link.options.urls[0]

    await store.records.delete("account.*")
    async with site.store(url) as restarted:
        # A name that is only on the list must not come to own the mailbox.
        assert await restarted.registry.owner(store.registry.hash_name("did:example:listed")) is None
        assert (await restarted.registry.owner(bob.name_hash)).mailbox == bob.mailbox

    await store.records.delete("route.*")
    async with site.store(url) as restarted:
        assert await restarted.keylists.mend(bob.mailbox)
        assert (await restarted.registry.owner(bob.name_hash)).mailbox == bob.mailbox
        assert (
            await restarted.registry.recipient(store.registry.hash_name("did:example:listed"))
        ).mailbox == bob.mailbox
        assert [payload for _, payload in await held(restarted, bob.mailbox)] == [b"waiting"]


async def test_a_node_reads_nothing_back_that_it_wrote_and_still_hears_of_others_changes(
    site, store, monkeypatch
):
    async def followed():
        store.records.at_hand("", Alias)
        return store.records.checked_at > began

    began = time.monotonic()
    await until(followed)
    accounts = await each(partial(enrolled, store), [f"did:example:{number}" for number in range(8)])
    async with site.store(store.link.options.urls[0]) as other:
        await other.registry.set_blocked(accounts[0].mailbox, True)
        bob = await enrolled(store, BOB)
        await other.registry.set_blocked(accounts[1].mailbox, True)
    began = time.monotonic()
    await until(followed)

    monkeypatch.setattr("bridge.timing.CACHE_TRUST_SECONDS", 600)
    read, last = [], store.records.stream.last
    monkeypatch.setattr(store.records.stream, "last", lambda subject: read.append(subject) or last(subject))
    assert (await store.registry.recipient(bob.name_hash)).mailbox == bob.mailbox
    assert read == []
    found = [await store.registry.recipient(owner.name_hash) for owner in accounts]
    assert [one.account.blocked for one in found] == [True] * 2 + [False] * 6
