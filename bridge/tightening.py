"""What lower limits would remove. JetStream would drop it silently, so it is purged, and so logged, first."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from bridge.consumers import Cursor
from bridge.errors import SetupError
from bridge.mail import Entry
from bridge.store import Store
from bridge.streams import Stream


@dataclass(frozen=True, slots=True)
class Excess:
    too_old: list[Entry]
    over_count: list[Entry]
    over_bytes: list[Entry]
    # Mail that stays, but will expire sooner than it was going to.
    shortened: int

    @property
    def entries(self) -> list[Entry]:
        return self.too_old + self.over_count + self.over_bytes


async def check_registry_fits(store: Store) -> None:
    used = (await Stream(store.link, store.link.names.stream("REGISTRY")).state()).bytes
    if used * 1.1 > store.limits.registry_bytes:
        raise SetupError(
            f"REGISTRY_MAX_BYTES: accounts take {used} bytes now, and a limit this low would delete some."
        )


async def excess(store: Store) -> Excess:
    mailboxes, names, limits = store.mailboxes, store.link.names, store.limits
    too_old, over_count, over_bytes, shortened = [], [], [], 0
    oldest_kept = time.time() - limits.retention_seconds
    for shard, stream in enumerate(mailboxes.shards):
        cursor = Cursor(stream, names.subject("mail", str(shard), "*"), headers_only=True)
        entries: list[Entry] = []
        while batch := await cursor.read(1000):
            entries += mailboxes.entries(batch)
        await cursor.close()
        # Rounded up, so that JetStream finds nothing left to drop.
        overhead = ((await stream.state()).bytes - sum(entry.size for entry in entries)) / max(
            1, len(entries)
        ) + 80
        counts, room = Counter[str](), float(limits.shard_bytes)
        for entry in reversed(entries):
            counts[entry.mailbox] += 1
            if entry.accepted < oldest_kept:
                too_old.append(entry)
            elif counts[entry.mailbox] > limits.mailbox_messages:
                over_count.append(entry)
            elif (room := room - entry.size - overhead) < 0:
                over_bytes.append(entry)
            else:
                shortened += entry.expires > entry.accepted + limits.retention_seconds + 1
    return Excess(too_old, over_count, over_bytes, shortened)


async def purge_excess(store: Store, agreed: Excess) -> None:
    """Removes what was shown, and nothing that has come to exceed the limits since."""
    current = (await excess(store)).entries
    if not {entry.id for entry in current} <= {entry.id for entry in agreed.entries}:
        raise SetupError(
            "More mail would be removed now than was shown. Nothing was changed; run the command again."
        )
    by_mailbox = defaultdict(list)
    for entry in current:
        by_mailbox[entry.mailbox].append(entry)
    for mailbox, entries in by_mailbox.items():
        await store.pickup.purge(mailbox, entries)
