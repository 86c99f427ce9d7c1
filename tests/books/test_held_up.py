"""One thing that waits or fails holds up nothing else."""

import anyio

from bridge.books import pace
from bridge.books import questions as q
from bridge.books.fold import Fold
from support.books_tools import BOB, audited, failures, send
from support.site import until


async def test_a_question_is_answered_while_another_waits_for_the_books(site, monkeypatch):
    url, stalled, asked, caught_up = site.server().url, anyio.Event(), anyio.Event(), anyio.Event()

    async def stall(*_):
        stalled.set()
        await anyio.sleep_forever()

    async def note(_):
        asked.set()

    async def catch_up():
        await other.bookkeeper.questions.catch_up()
        caught_up.set()

    async with site.store(url, books=True) as store, site.store(url) as other:
        await audited(store)
        monkeypatch.setattr(pace, "CATCH_UP_SECONDS", 60)
        monkeypatch.setattr(Fold, "read_mail", stall)
        await stalled.wait()
        async with (
            other.link.subscribed(other.link.names.subject("books"), note),
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(catch_up)
            await asked.wait()
            assert (await other.bookkeeper.questions.ask(q.OverviewQuestion(), q.Overview)).depth == 0
            assert not caught_up.is_set()
            tasks.cancel_scope.cancel()


async def test_expired_mail_whose_deletion_failed_halfway_is_deleted_when_it_comes_back(site, caplog):
    server = site.server()
    async with site.store(server.url, books=True) as store:
        mailbox = await send(store, BOB, 0)
        stream = store.mailboxes.stream(mailbox)
        # Deleting a block's only message needs a new block. This keeps it from being made, as a full disk does.
        [block] = server.store_dir.glob(f"**/{stream.name}/msgs/1.blk")
        (obstacle := block.with_name("2.blk")).mkdir()
        recipient = await store.registry.recipient(store.registry.hash_name(BOB))
        await store.intake.accept(recipient, b"brief", expires=store.link.clock.now() + 0.5)
        [expired] = await until(lambda: failures(store, "expired"))
        assert "deleting mail that has an outcome failed" in caplog.text
    server.kill()
    if obstacle.exists():
        obstacle.rmdir()
    async with site.store(server.start().url) as store:
        assert await store.mailboxes.find(mailbox, expired.data.message)
        assert await store.pickup.fetch(mailbox, 1) == []
    async with site.store(server.url, books=True) as store:
        assert await failures(store, "expired") == [expired]
        assert await store.mailboxes.find(mailbox, expired.data.message) is None
        assert (await store.registry.account(mailbox, fresh=True)).expired == 1
