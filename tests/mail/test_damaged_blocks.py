import signal
from contextlib import suppress

import pytest
from faults import disks

from bridge.errors import StoreError
from bridge.link.streams import Stream
from support.mail_tools import drain, enrol, next_live, stuff
from support.site import until

LIMIT = {"mailbox_max_messages": 40}


def damage_block(server, store, mailbox, how, byte, stop=signal.SIGKILL):
    server.stop(stop)
    (block,) = disks.blocks(server.store_dir, store.mailboxes.stream(mailbox).name)
    how(block, disks.message_offsets(block)[15] + byte)
    server.start()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
@pytest.mark.parametrize(
    ("how", "byte", "least_left"),
    [(disks.flip_bit, 1, 14), (disks.flip_bit, 200, 15), (disks.truncate, 200, 15), (disks.delete, 0, 0)],
    ids=["length", "body", "truncated", "deleted"],
)
async def test_what_is_left_is_served_and_acks_delete_it(site, server, stop, how, byte, least_left):
    async with site.store(server.url, **LIMIT) as store:
        bob = await enrol(store)
        await stuff(store, bob, 1000)
    damage_block(server, store, bob.mailbox, how, byte, stop)
    async with site.store(server.url, **LIMIT) as store:
        listed = len(await store.mailboxes.listing(bob.mailbox))
        assert least_left <= len(await drain(store, bob.mailbox)) == listed < 40
        assert await store.mailboxes.count(bob.mailbox) == 0
        assert await stuff(store, bob) == 40, "lost mail takes up no room"
        assert len(await drain(store, bob.mailbox)) == 40


async def test_a_feed_gets_mail_whose_sequence_was_given_out_before(site, server):
    async with site.store(server.url, **LIMIT) as store:
        bob = await enrol(store)
        await stuff(store, bob)
        async with store.live.feed(bob, backlog=False, repeat=False) as feed:
            damage_block(server, store, bob.mailbox, disks.truncate, 0)

            async def is_stored():
                with suppress(StoreError):
                    return (await store.intake.accept(bob, b"new")).receipt

            await until(is_stored)
            mail = await next_live(feed)
            assert (mail.payload, mail.entry.seq < 40) == (b"new", True)


async def test_an_ack_deletes_even_if_a_purge_succeeds_and_deletes_nothing(site, server, monkeypatch):
    async def purge_nothing(*_):
        return 0

    monkeypatch.setattr(Stream, "delete_through", purge_nothing)
    async with site.store(server.url, **LIMIT) as store:
        bob = await enrol(store)
        await stuff(store, bob)
        assert len(await drain(store, bob.mailbox)) == 40
