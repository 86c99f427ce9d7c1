"""Sealing the registry anew with the current generation, and finding what still depends on each."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
from msgspec.structs import replace

from bridge import timing
from bridge.accounts.records import Account
from bridge.concurrency import each
from bridge.errors import Conflict, Unreadable
from bridge.link.streams import Stored
from bridge.log.record import Entry
from bridge.records import generation_of
from bridge.setup.manifest import change_manifest, latest_manifest
from bridge.setup.tightening import shard_contents
from bridge.store import Store

log = logging.getLogger(__name__)

# Every process has read the manifest by then, and no longer seals with an earlier generation.
SWITCH_SECONDS = 3 * timing.KEYS_REPORT_SECONDS


async def _reseal_one(store: Store, stored: Stored) -> None:
    records = store.records
    try:
        if generation_of(stored.data) < store.keys.current:
            # Whoever changed the record meanwhile has sealed it with the current generation.
            with suppress(Conflict):
                await records.write(
                    stored.subject.removeprefix(records.root), records.open(stored, Any), stored.seq
                )
    except Unreadable as error:
        store.link.faults.report("sealing the registry anew", error)


async def reseal(store: Store) -> None:
    """Mail is left as it is, since a message's id rests on its place in the stream."""
    generation = store.keys.current
    async for page in store.records.pages(">"):
        await each(partial(_reseal_one, store), page, width=4)
    await change_manifest(store.link, lambda m: replace(m, resealed=max(m.resealed, generation)))


async def keep_resealed(store: Store) -> None:
    """Every node runs this. The one that keeps the books does the work."""
    done = 0
    while True:
        generation = store.keys.current
        await anyio.sleep(SWITCH_SECONDS)
        if done < generation == store.keys.current and store.bookkeeper.is_ready:
            with store.link.faults.reported("sealing the registry anew"):
                manifest = await latest_manifest(store.link)
                if manifest and manifest.resealed < generation:
                    await reseal(store)
                    log.info("the registry is now sealed with generation %d of the keys", generation)
                done = generation


@dataclass(slots=True)
class Dependants:
    """What one generation of keys is still needed for."""

    # Mailboxes whose wallets last wrote to it.
    accounts: list[str] = field(default_factory=list)
    records: int = 0
    mail: list[Entry] = field(default_factory=list)


async def dependants(store: Store) -> dict[int, Dependants]:
    """Reads the whole registry, and the header of every message."""
    found, sealed = {number: Dependants() for number in store.keys.storage}, Counter[int]()
    async for page in store.records.pages(">"):
        for stored in page:
            with store.link.faults.reported("reading the registry"):
                sealed[generation_of(stored.data)] += 1
                kind, _, mailbox = stored.subject.removeprefix(store.records.root).partition(".")
                account = store.records.open(stored, Account) if kind == "account" else None
                if account and not account.removed and account.generation in found:
                    found[account.generation].accounts.append(mailbox)
    for number, of_generation in found.items():
        of_generation.records = sealed[number]
    for shard in range(len(store.mailboxes.shards)):
        for entry, _ in await shard_contents(store, shard):
            if entry.generation in found:
                found[entry.generation].mail.append(entry)
    return found
