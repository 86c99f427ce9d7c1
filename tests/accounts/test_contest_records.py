"""What is stored of contested names is bounded, and goes with the accounts that it names."""

import pytest

from bridge.accounts.contests import CONTESTS_MAX
from bridge.accounts.keylists import Update
from bridge.accounts.records import BARRED_SECONDS
from mediator.didcomm.identity import Identity


@pytest.fixture
async def store(site):
    async with site.store(site.server().url) as opened:
        yield opened


async def enrolled(store, label):
    return (await store.registry.enrol(store.registry.hash_name(f"did:example:{label}"), ""))[0]


async def add(store, owner, *dids):
    updates = [Update(store.registry.hash_name(did), did, True) for did in dids]
    return set(await store.keylists.update(owner, updates, b"", None))


async def test_a_flood_neither_grows_the_list_nor_pushes_a_wallets_contest_out(store):
    squatter, wallet, hoarder = [await enrolled(store, label) for label in ("squatter", "wallet", "hoarder")]
    await add(store, squatter, "did:example:wanted")
    assert await add(store, wallet, "did:example:wanted") == {"taken"}
    hoard = [f"did:example:{number}" for number in range(CONTESTS_MAX + 50)]
    await add(store, hoarder, *hoard)
    await add(store, await enrolled(store, "one that asks for all"), *hoard)
    for number, did in enumerate(hoard):
        await add(store, await enrolled(store, f"one of many {number}"), did)
    contests = await store.registry.contests.recent()
    assert len(contests) == CONTESTS_MAX
    assert [one.asker for one in contests if one.holder == squatter.mailbox] == [wallet.mailbox]


async def test_asking_again_at_once_writes_no_contest_again(store):
    holder, asker = await enrolled(store, "holder"), await enrolled(store, "asker")
    revisions = set()
    for _ in range(3):
        assert await add(store, asker, "did:example:holder") == {"taken"}
        revisions.add((await store.records.stream.last(store.records.root + "operator.contests")).seq)
    assert len(revisions) == 1
    await store.remove_account(holder.mailbox)
    assert await store.registry.contests.recent() == []


async def test_mending_does_not_give_a_freed_name_back_and_removal_leaves_nothing_of_it(store):
    stranger, did = await enrolled(store, "stranger"), Identity.generate().did
    await add(store, stranger, did)
    assert await store.keylists.free(stranger.mailbox, name := store.registry.hash_name(did))
    await store.keylists.mend(stranger.mailbox)
    assert await store.registry.holder(name) is None
    await store.remove_account(stranger.mailbox)
    left = (await store.records.stream.state(store.records.root + ">")).subjects
    assert list(left) == [f"{store.records.root}account.{stranger.mailbox}"]


async def test_a_freed_name_that_nobody_took_is_open_to_its_former_holder_in_the_end(store, monkeypatch):
    holder, did, now = await enrolled(store, "holder"), "did:example:freed", store.link.clock.now()
    await add(store, holder, did)
    await store.keylists.free(holder.mailbox, store.registry.hash_name(did))
    for later, result in ((BARRED_SECONDS - 3600, "taken"), (BARRED_SECONDS + 3600, "success")):
        monkeypatch.setattr(store.link.clock, "now", lambda later=later: now + later)
        assert await add(store, holder, did) == {result}
