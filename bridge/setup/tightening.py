"""What lower limits would remove. JetStream would drop it silently, so it is purged, and so logged, first."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio

from bridge.errors import SetupError
from bridge.link.starting import patiently
from bridge.link.streams import Stored, Stream
from bridge.link.tail import BODY_SIZE
from bridge.log.record import Entry
from bridge.setup.stream_admin import CLOSED, current_config, write_stream
from bridge.store import Store

# What JetStream counts for a message beside its subject, header lines and body.
_FRAME_BYTES = 34 + len("NATS/1.0\r\n\r\n")


@dataclass(frozen=True, slots=True)
class Excess:
    too_old: list[Entry]
    over_bytes: list[Entry]
    # Mail that stays, but will expire sooner than it was going to.
    shortened: int

    @property
    def entries(self) -> list[Entry]:
        return self.too_old + self.over_bytes


async def check_registry_fits(store: Store) -> None:
    used = (await Stream(store.link, store.link.names.stream("REGISTRY")).state()).bytes
    if used * 1.1 > store.limits.registry_bytes:
        raise SetupError(
            f"REGISTRY_MAX_BYTES: accounts take {used} bytes now, and a limit this low would delete some."
        )


def _stored_bytes(listed: Stored) -> int:
    lines = sum(len(name) + len(value) + 4 for name, value in listed.headers.items() if name != BODY_SIZE)
    return _FRAME_BYTES + len(listed.subject) + lines + int(listed.headers[BODY_SIZE])


async def shard_contents(store: Store, shard: int) -> list[tuple[Entry, int]]:
    """Every message of the shard, oldest first, with the room that it takes."""
    if await current_config(store.link, store.link.names.mail_stream(shard)) is None:
        return []
    return [
        (entry, _stored_bytes(stored))
        async for page in store.mailboxes.tail(shard).pages(1000)
        for stored in page
        for entry in store.mailboxes.entries([stored])
    ]


async def excess(store: Store) -> Excess:
    limits = store.limits
    too_old, over_bytes, shortened = [], [], 0
    oldest_kept = store.link.clock.now() - limits.retention_seconds
    for shard in range(len(store.mailboxes.shards)):
        room = limits.shard_bytes
        for entry, size in reversed(await shard_contents(store, shard)):
            if entry.accepted < oldest_kept:
                too_old.append(entry)
            elif (room := room - size) < 0:
                over_bytes.append(entry)
            else:
                shortened += entry.expires > entry.accepted + limits.retention_seconds + 1
    return Excess(too_old, over_bytes, shortened)


@asynccontextmanager
async def intake_closed(store: Store) -> AsyncIterator[None]:
    """Has the streams refuse new mail, which would push old mail out unseen when the limits are applied.

    If this process dies meanwhile, the next `provision` opens them again.
    """
    link, sizes = store.link, {}
    try:
        for stream in store.mailboxes.shards:
            if config := await current_config(link, stream.name):
                await write_stream(link, "UPDATE", config | {"max_msg_size": CLOSED})
                sizes[stream.name] = config["max_msg_size"]
        yield
    finally:
        with anyio.CancelScope(shield=True):
            for name, size in sizes.items():
                if (config := await current_config(link, name)) and config["max_msg_size"] != size:
                    size = size if size < 0 else max(size, config["max_msg_size"])
                    await write_stream(link, "UPDATE", config | {"max_msg_size": size})


async def purge_excess(store: Store, agreed: Excess | None) -> int:
    """Removes what exceeds the limits now, unless that is more than was agreed to. Returns how many."""
    current = await patiently(lambda: excess(store))
    # Mail that has merely grown too old since then needs no new consent: `shortened` announced it.
    crowded = {entry.id for entry in current.over_bytes}
    if agreed and not crowded <= {entry.id for entry in agreed.entries}:
        raise SetupError(
            "More mail would be removed now than was shown. Nothing was changed; run the command again."
        )
    by_mailbox = defaultdict(list)
    for entry in current.entries:
        by_mailbox[entry.mailbox].append(entry)
    for mailbox, entries in by_mailbox.items():
        await store.pickup.purge(mailbox, entries)
    return len(current.entries)
