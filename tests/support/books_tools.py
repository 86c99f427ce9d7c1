import time
from contextlib import asynccontextmanager
from functools import partial

from bridge.concurrency import background, each
from bridge.errors import StoreError
from support.site import all_events, fill, until

BOB, EVE = "did:example:bob", "did:example:eve"


@asynccontextmanager
async def keeping(site, url, cache="books.sqlite3", **given):
    """A store whose bookkeeper has a cache."""
    file = site.folder / "cache" / cache
    async with site.store(url, **given) as store, background(partial(store.bookkeeper.run, file)):
        yield store


async def audited(store):
    """Returns when the bookkeeper has read, audited and saved all that was stored before the call."""
    for _ in range(2):
        since = time.monotonic()

        async def idle(since=since):
            shift = store.bookkeeper.shift
            return shift and shift.idle_since > since

        await until(idle)


async def failures(store, reason):
    await audited(store)
    return [event for event in await all_events(store) if event.data.reason == reason]


async def send(store, did, count, size=100):
    """Returns the mailbox."""
    mailbox = await fill(store, did)
    recipient = await store.registry.recipient(store.registry.hash_name(did))
    mark = str(time.monotonic()).encode()
    await each(lambda n: store.intake.accept(recipient, (b"%d %s" % (n, mark)).ljust(size)), range(count))
    return mailbox


async def ids_in(store, mailbox):
    return {entry.id for entry in await store.mailboxes.listing(mailbox)}


async def collect(store, mailbox, limit=1000):
    batch = await store.pickup.fetch(mailbox, limit)
    await store.pickup.acknowledge(mailbox, [mail.entry.id for mail in batch])


async def reconnected(store):
    async def answers():
        try:
            return store.link.session > 1 and await store.journal.stream.state()
        except StoreError:
            return False

    await until(answers)
