"""What the books say when NATS's files are damaged, or something else deletes mail."""

import shutil
import signal

import anyio
import pytest

from bridge.accounts.keylists import Update
from bridge.books import pace
from bridge.books.checkpoint import Checkpoint, read_losses
from bridge.books.fold import Fold, Sources
from bridge.books.index.database import Index
from bridge.books.registry_audit import Sweep
from bridge.link.streams import Stream, call
from bridge.names import shard_of
from support.agent import Agent, letter
from support.books_tools import BOB, EVE, audited, collect, failures, ids_in, reconnected, send
from support.jetstream import events
from support.site import all_events, fill, until
from support.waiting import eventually


def first_block(store_dir, role):
    return min(store_dir.glob(f"**/mediator_{role}/msgs/*.blk"))


def mail_block(server, mailbox):
    return first_block(server.store_dir, f"MAIL_{shard_of(mailbox)}")


def flip(block):
    data = bytearray(block.read_bytes())
    data[len(data) // 4 + 700] ^= 1
    block.write_bytes(data)


def truncate(block):
    data = block.read_bytes()
    block.write_bytes(data[: len(data) // 2])


def delete(block):
    block.unlink()


async def logged(caplog, text):
    async def found():
        return text in caplog.text

    await until(found)


async def assert_lost(store, mailbox, before):
    """Exactly what is gone of `before` is logged, message by message, and counted."""
    gone = before - await ids_in(store, mailbox)
    lost = await failures(store, "lost")
    assert gone
    assert sorted((event.subject, event.data.message) for event in lost) == [
        (mailbox, id) for id in sorted(gone)
    ]
    assert await failures(store, "expired") == []
    assert (await store.registry.account(mailbox, fresh=True)).lost == len(gone)
    losses = await read_losses(store.link)
    assert (losses.messages, bool(losses.latest)) == (len(gone), True)
    assert (await store.bookkeeper.figures(0)).depth == len(await ids_in(store, mailbox))


@pytest.mark.parametrize(
    ("stop", "damage", "size"),
    [
        (signal.SIGKILL, flip, 1000),
        (signal.SIGKILL, delete, 1000),
        (signal.SIGTERM, flip, 1000),
        pytest.param(signal.SIGKILL, truncate, 1000, marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, truncate, 1000, marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, delete, 1000, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, flip, 200_000, marks=pytest.mark.slow, id="in an older block"),
    ],
)
async def test_damage_is_logged_as_lost_once_and_the_books_go_on(site, caplog, stop, damage, size):
    server = site.server()
    async with site.store(server.url, books=True) as store:
        mailbox = await send(store, BOB, 110, size)
        await collect(store, mailbox, 10)
        before = await ids_in(store, mailbox)
        await audited(store)
    server.stop(stop)
    damage(mail_block(server, mailbox))
    server.start()
    async with site.store(server.url, books=True) as store:
        await assert_lost(store, mailbox, before)
        assert "accepted message(s)" in caplog.text
        await send(store, BOB, 5)
        await audited(store)
        accepted = {
            event.data.message for event in await all_events(store) if event.kind == "delivery.accepted"
        }
        assert await ids_in(store, mailbox) <= accepted
    async with site.store(server.url, books=True) as store:
        await assert_lost(store, mailbox, before)


@pytest.mark.parametrize(("stop", "damage"), [(signal.SIGKILL, truncate), (signal.SIGTERM, flip)])
async def test_nats_comes_back_damaged_under_a_running_bookkeeper(site, stop, damage):
    server = site.server()
    async with site.store(server.url, books=True) as store:
        mailbox = await send(store, BOB, 100, 1000)
        before = await ids_in(store, mailbox)
        await audited(store)
        server.stop(stop)
        damage(mail_block(server, mailbox))
        server.start()
        await reconnected(store)
        await assert_lost(store, mailbox, before)


async def test_acks_that_refill_a_cut_journal_during_the_rebuild_are_read(site, monkeypatch):
    server, rebuilding, may_finish, original = site.server(), anyio.Event(), anyio.Event(), Fold.catch_up

    async def held_up(fold, checkpoint):
        rebuilding.set()
        await may_finish.wait()
        await original(fold, checkpoint)

    monkeypatch.setattr(pace, "HEAD_START_SECONDS", 60)
    async with site.store(server.url, books=True) as store:
        mailbox = await send(store, BOB, 15)
        for _ in range(3):
            await collect(store, mailbox, 1)
        await audited(store)
        reached = (await store.journal.stream.state()).last_seq
        monkeypatch.setattr(Fold, "catch_up", held_up)
        server.kill()
        delete(first_block(server.store_dir, "JOURNAL"))
        server.start()
        await rebuilding.wait()
        for _ in range(12):
            await collect(store, mailbox, 1)
        assert (await store.journal.stream.state()).last_seq > reached
        may_finish.set()
        assert await failures(store, "lost") == []
        assert (await store.bookkeeper.figures(0)).totals["delivery.acknowledged"] == 15


async def test_new_mail_under_the_lost_mails_sequences_hides_nothing(site):
    server = site.server()
    async with site.store(server.url, books=True) as store:
        mailbox = await send(store, BOB, 20)
        before = await ids_in(store, mailbox)
        await audited(store)
    server.kill()
    delete(mail_block(server, mailbox))
    server.start()
    async with site.store(server.url) as store:
        await send(store, BOB, 25)
    async with site.store(server.url, books=True) as store:
        await assert_lost(store, mailbox, before)
        assert (await store.bookkeeper.figures(0)).totals["delivery.accepted"] == 45


async def test_mail_that_another_nats_client_deletes_is_lost(site):
    async with site.store(site.server().url, books=True) as store:
        mailbox = await send(store, BOB, 10)
        before = await ids_in(store, mailbox)
        await audited(store)
        await store.mailboxes.stream(mailbox).delete(4)
        await until(lambda: failures(store, "lost"))
        await assert_lost(store, mailbox, before)


async def test_mail_that_was_called_lost_and_turns_up_is_delivered(site):
    server, copy = site.server(), site.folder / "copy"
    async with site.store(server.url, books=True) as store:
        mailbox = await send(store, BOB, 10)
        before, files = await ids_in(store, mailbox), mail_block(server, mailbox).parent
        await audited(store)
        shutil.copytree(files, copy)
        await store.mailboxes.stream(mailbox).delete(4)
        await until(lambda: failures(store, "lost"))
    server.stop()
    shutil.rmtree(files)
    copy.rename(files)
    server.start()
    async with site.store(server.url, books=True) as store:
        await audited(store)
        assert {mail.entry.id for mail in await store.pickup.fetch(mailbox, 10)} == before


async def test_mail_that_a_damaged_copy_hid_from_a_new_log_is_logged_when_it_turns_up(site):
    server = site.server()
    async with site.store(server.url) as store:
        dids = {shard_of(await fill(store, did)): did for did in (f"did:example:{n}" for n in range(20))}
        mailbox = await send(store, dids.pop(max(dids)), 40, 1000)
        # The log begins with whichever shard answers first, and these have newer mail.
        for did in dids.values():
            await send(store, did, 1)
        before = await ids_in(store, mailbox)
    block = mail_block(server, mailbox)
    whole = block.read_bytes()
    server.stop()
    flip(block)
    for _ in range(2):
        server.start()
        async with site.store(server.url, books=True) as store:
            await audited(store)
            logged = {e.data.message for e in await all_events(store) if e.kind == "delivery.accepted"}
        server.stop()
        block.write_bytes(whole)
    assert before <= logged


async def test_mail_that_the_log_never_knew_is_counted_by_stream(site):
    url = site.server().url
    async with site.store(url, books=True) as store:
        await audited(store)
    async with site.store(url) as store:
        stream = store.mailboxes.stream(await send(store, BOB, 10))
        await call(store.link, f"STREAM.PURGE.{stream.name}", {"seq": 8})
    for _ in range(2):
        async with site.store(url, books=True) as store:
            [event] = await failures(store, "lost")
            assert (event.subject, event.data.count, event.data.stream) == (None, 7, stream.name)


@pytest.mark.parametrize("role", ["EVENTS", "STATE"])
async def test_damaged_books_do_not_call_collected_mail_lost(site, role):
    url = site.server().url
    async with site.store(url, books=True) as store:
        mailbox = await send(store, BOB, 10)
        await collect(store, mailbox, 6)
        await audited(store)
    async with site.store(url) as store:
        await store.log.stream.delete_through(store.log.subject("delivery.acknowledged"), 1000)
        if role == "STATE":
            await Stream(store.link, "mediator_STATE").delete_through("mediator.state.books", 10_000)
            await store.journal.stream.delete_through(store.journal.subject, 1000)
    async with site.store(url, books=True) as store:
        assert await failures(store, "lost") == []
        assert await failures(store, "expired") == []


async def test_audits_in_the_midst_of_traffic_find_nothing(site):
    async def busy(store, did):
        for _ in range(15):
            await collect(store, await send(store, did, 4), 3)

    async with site.store(site.server().url, books=True) as store:
        async with anyio.create_task_group() as tasks:
            for number in range(8):
                tasks.start_soon(busy, store, f"did:example:{number}")
        assert await failures(store, "lost") == []
        figures = await store.bookkeeper.figures(0)
        assert (figures.depth, figures.totals["delivery.acknowledged"]) == (120, 360)
        assert sum(store.bookkeeper.shift.checkpoint.settled) == 360


async def test_lost_registry_records_are_reported_and_stranded_mail_is_lost_not_expired(site, caplog):
    server = site.server()
    async with site.store(server.url, books=True) as store:
        await fill(store, EVE)
        mailbox = await send(store, BOB, 1)
        recipient = await store.registry.recipient(store.registry.hash_name(BOB))
        await audited(store)
    server.kill()
    truncate(first_block(server.store_dir, "REGISTRY"))
    server.start()
    async with site.store(server.url, books=True) as store:
        await audited(store)
        assert (await read_losses(store.link)).registry_records >= 2
        assert "mediator_REGISTRY has lost" in caplog.text
        await logged(caplog, f"mailbox {mailbox} holds mail but has no account")
        await store.intake.accept(recipient, b"brief", expires=store.link.clock.now() + 0.1)
        [event] = await until(lambda: failures(store, "lost"))
        assert event.subject == mailbox


async def test_a_lost_route_is_mended_after_a_start(site):
    url = site.server().url
    async with site.store(url) as store:
        mailbox = await send(store, BOB, 1)
        await store.records.delete("route.*")
    async with site.store(url, books=True) as store:
        recipient = await until(lambda: store.registry.recipient(store.registry.hash_name(BOB)))
        assert recipient.mailbox == mailbox


async def test_the_sweep_reaches_every_account_and_looks_up_only_those_that_lack_a_route(site, monkeypatch):
    for page in ("ROUTES_PAGE", "RECORDS_PAGE", "MESSAGES_PAGE"):
        monkeypatch.setattr(pace, page, 3)
    async with site.store(site.server().url) as store:
        mailboxes, hashed, index = [], store.registry.hash_name, Index()
        for number in range(20):
            mailboxes.append(await send(store, f"did:example:{number}", 2))
            owner, name = await store.registry.owner(hashed(f"did:example:{number}")), f"did:listed:{number}"
            await store.keylists.update(owner, [Update(hashed(name), name, True)], b"", None)
        await store.remove_account(mailboxes[0])
        await store.records.delete(f"route.{hashed('did:example:7')}")
        await store.records.delete(f"route.{hashed('did:listed:19')}")
        fold = Fold(
            Sources(store.link, store.mailboxes, store.journal, store.log, store.records, store.registry),
            index,
        )
        await fold.catch_up(
            Checkpoint(mail=[(await shard.state()).last_seq for shard in store.mailboxes.shards])
        )
        await store.records.delete(f"account.{mailboxes[11]}")
        sweep = Sweep(store.records, fold, (await store.records.stream.state()).last_seq)
        while not sweep.finished:
            await sweep.step()
        assert sweep.suspects == [mailboxes[7], mailboxes[19], mailboxes[11]]
        assert (index.records, index.has_record(mailboxes[11])) == (19, False)


@pytest.mark.logs_errors(r"mediator_MAIL_\d has lost \d+ accepted")
def test_the_wallet_and_the_operator_hear_of_a_loss(start_mediator):
    node = start_mediator()
    bob = Agent.enrolled(node)
    bob.post(bob.wrap(bob.did, *map(letter, range(100))))
    accepted = eventually(lambda: len(found := events(node.nats_url, "delivery.accepted")) == 100 and found)
    server = node.embedded_process
    server.kill()
    node.kill()
    server.wait(30)
    truncate(first_block(node.data_dir, f"MAIL_{shard_of(accepted[0]['subject'])}"))
    node.start()
    status = eventually(lambda: "lost_count" in (status := bob.status()) and status)
    assert 0 < status["lost_count"] == 100 - status["message_count"]
    assert f" error bridge.books.audit: mediator_MAIL_{accepted[0]['id'][0]} has lost" in node.log
    assert len(bob.drain()) == status["message_count"]
