"""Using a store in this process. Two stores on one server are two nodes."""

import itertools
from dataclasses import replace

import anyio

from bridge.errors import MailboxFull, StoreFull

_numbers = itertools.count()


async def enrol(store, name="did:example:bob"):
    return (await store.registry.enrol(store.registry.hash_name(name), ""))[0]


def under_name(store, recipient, name):
    """The same account, as mail for another of its names reaches it."""
    return replace(recipient, name_hash=store.registry.hash_name(name))


async def offer(store, to, size=10):
    """Whether a new message of this size is accepted."""
    try:
        return (await store.intake.accept(to, str(next(_numbers)).encode().ljust(size))).new
    except (MailboxFull, StoreFull):
        return False


async def stuff(store, to, size=10):
    """Sends until a message is refused, and returns how many were not."""
    for count in itertools.count():
        if not await offer(store, to, size):
            return count
    raise AssertionError


async def drain(store, mailbox):
    """Collects and acknowledges everything. No message may come again after its ack."""
    collected = {}
    while batch := await store.pickup.fetch(mailbox, 10):
        ids = [mail.entry.id for mail in batch]
        assert not collected.keys() & ids
        await store.pickup.acknowledge(mailbox, ids)
        collected |= {mail.entry.id: mail.payload for mail in batch}
    return list(collected.values())


async def next_live(feed):
    """The next message, or None if the feed ends."""
    with anyio.fail_after(30):
        return await anext(feed, None)
