import time
from contextlib import suppress

from faults import disks

from bridge.errors import StoreError
from support.mail_tools import enrol, next_live, offer, stuff
from support.site import until


async def test_a_feed_begun_under_a_clock_that_was_ahead_gets_a_reissued_sequence(site, server, monkeypatch):
    async with site.store(server.url, mailbox_max_messages=4) as store:
        bob = await enrol(store)
        await stuff(store, bob)
        with monkeypatch.context() as ahead:
            ahead.setattr(store.link.clock, "now", lambda: time.time() + 86_400)
            async with store.live.feed(bob, backlog=False, repeat=False) as feed:
                ahead.undo()
                server.kill()
                (block,) = disks.blocks(server.store_dir, store.mailboxes.stream(bob.mailbox).name)
                disks.truncate(block, disks.message_offsets(block)[1])
                server.start()

                async def is_stored():
                    with suppress(StoreError):
                        return await offer(store, bob, size=77)

                await until(is_stored)
                assert [len((await next_live(feed)).payload) for _ in range(2)] == [10, 77]
