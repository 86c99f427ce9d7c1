"""An ack is confirmed only if its deletion has reached the disk."""

import pytest

from bridge.errors import Rejected
from bridge.link.starting import patiently
from support.site import fill, held


async def test_an_ack_is_refused_if_the_server_has_only_forgotten_the_message(site, server):
    async with site.store(server.url) as store:
        mailbox = await fill(store, "did:example:bob", b"only")
        [(message_id, _)] = await held(store, mailbox)
        stream = store.mailboxes.stream(mailbox)
        # Deleting a block's only message needs a new block. This keeps it from being made, as a full disk does.
        [block] = server.store_dir.glob(f"**/{stream.name}/msgs/1.blk")
        (obstacle := block.with_name("2.blk")).mkdir()
        for _ in range(2):
            with pytest.raises(Rejected):
                await store.pickup.acknowledge(mailbox, [message_id])
        server.kill()
    if obstacle.exists():
        obstacle.rmdir()
    async with site.store(server.start().url) as store:
        assert await patiently(lambda: held(store, mailbox)) == [(message_id, b"only")]
        assert len(await store.pickup.acknowledge(mailbox, [message_id])) == 1
        assert await store.pickup.acknowledge(mailbox, [message_id]) == []
