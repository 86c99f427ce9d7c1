"""Which events give way when the log is full."""

from collections import Counter

from bridge import records
from bridge.log.events import Data
from bridge.log.journal import Note
from support.books_tools import BOB, EVE, audited, collect, failures, send
from support.site import all_events, until

SMALL = {"events_max_bytes": "1MiB"}


async def flood(store, what, count):
    """Notes as a node writes them, without the hours that real refusals would take."""
    for start in range(0, count, 1000):
        notes = [Note(what, store.link.clock.now(), None, id=f"{what}{start + n}") for n in range(1000)]
        await store.journal.stream.append(store.journal.subject, records.encode(notes))


async def test_floods_push_out_only_their_like_and_the_reach_is_told(site):
    url = site.server().url
    async with site.store(url, books=True, **SMALL) as store:
        bob = await send(store, BOB, 1)
        recipient = await store.registry.recipient(store.registry.hash_name(BOB))
        await store.intake.accept(recipient, b"brief", expires=store.link.clock.now() + 0.1)
        await store.journal.log_stored(
            "operator.action", bob, Data(action="purge", count=9, token_name="ann")
        )
        store.journal.refused("mailbox_full", bob)
        [expired] = await until(lambda: failures(store, "expired"))
        await until(lambda: failures(store, "mailbox_full"))

        await collect(store, await send(store, EVE, 100))
        await flood(store, "granted", 10_000)
        assert await failures(store, "mailbox_full")
        await flood(store, "unknown_recipient", 10_000)
        await flood(store, "denied", 2000)
        await audited(store)
    async with site.store(url, books=True, **SMALL) as store:
        assert await failures(store, "expired") == [expired]
        assert await failures(store, "lost") == []
        log = await all_events(store)
        kinds = Counter(event.kind for event in log)
        assert (kinds["operator.action"], kinds["delivery.accepted"]) == (1, 0)
        assert kinds["mediation.granted"] > 1000, "refusals leave the routine events their room"
        assert 0.85 < (await store.log.stream.state()).bytes / 2**20 <= 0.95

        figures = await store.bookkeeper.figures(0)
        first_routine = next(event for event in log if event.kind == "mediation.granted")
        assert figures.failures_since <= expired.time.timestamp() < figures.log_since
        assert figures.log_since <= first_routine.time.timestamp()
        totals = [
            figures.totals[label] for label in ("mediation.granted", "unknown_recipient", "operator.action")
        ]
        assert totals == [10_000, 10_000, 1]


async def test_ids_differ_between_stores(site):
    ids = []
    for _ in range(2):
        async with site.store(site.server().url, books=True) as store:
            store.journal.refused("rate_limited", count=3)
            [event] = await until(lambda store=store: failures(store, "rate_limited"))
            assert event.data.count == 3
            ids.append(event.id)
        site.keys_file.unlink()
    assert ids[0] != ids[1]
