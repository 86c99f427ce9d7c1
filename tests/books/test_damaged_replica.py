"""One server's copy of a stream is damaged, and that server leads."""

from contextlib import suppress
from functools import partial

import pytest
from anyio.to_thread import run_sync
from faults import disks, replicas

from bridge.books.checkpoint import books_duty, read_losses
from bridge.concurrency import background, each
from bridge.errors import StoreError, Unavailable
from bridge.link.copies import ShortReplica
from bridge.link.starting import patiently
from bridge.names import Names
from bridge.setup.permissions import for_node
from mediator.doctor.examination import examine
from mediator.telemetry.metrics import OF_STORE
from mediator.telemetry.survey import Survey
from support.books_tools import BOB, audited, failures, keeping, send
from support.mail_tools import next_live
from support.nats_server import cluster, url_of
from support.site import fill, until

pytestmark = pytest.mark.cluster


@pytest.fixture
def servers(site, cleanup):
    """The user `old` lacks only the permission to ask a leader to step down."""
    allowed = [subject for subject in for_node(Names("mediator")).publish if "STEPDOWN" not in subject]
    users = [{"user": "a"}, {"user": "old", "password": "old", "permissions": {"publish": allowed}}]
    made = cluster(site.folder)
    for server in made:
        server.config |= {"accounts": {"A": {"jetstream": "enabled", "users": users}}, "no_auth_user": "a"}
        cleanup.callback(server.kill)
        server.start()
    return made


async def lead_damaged(server, damages):
    """`damages` has, by stream, what happens to its block and at which message."""

    def work():
        for stream in damages:
            # A leader has applied every write, so none is replayed over the damage.
            replicas.make_leader(server, stream)
        server.stop()
        for stream, (how, message) in damages.items():
            replicas.damage(server, stream, how, message)
        server.start()
        for stream in damages:
            replicas.make_leader(server, stream)

    await run_sync(work)


async def three_shards(store):
    """By stream: a mailbox with 60 messages, and their ids."""
    found = {}
    for number in range(100):
        stream = store.mailboxes.stream(await fill(store, did := f"did:example:{number}")).name
        if stream not in found and len(found) < 3:
            mailbox = await send(store, did, 60, 500)
            found[stream] = mailbox, [entry.id for entry in await store.mailboxes.listing(mailbox)]
        if len(found) == 3:
            return found
    raise AssertionError


async def recipient_of(store, mailbox):
    return await store.registry.recipient((await store.registry.account(mailbox)).owner)


def every_damage(streams):
    return dict(zip(streams, [(disks.truncate, 30), (disks.delete, 0), (disks.flip_bit, 5)], strict=True))


async def drained(store, mailbox):
    ids = []
    with suppress(Unavailable, ShortReplica):
        while batch := [mail.entry.id for mail in await store.pickup.fetch(mailbox, 10)]:
            ids += batch
            await store.pickup.acknowledge(mailbox, batch)
    return ids


async def receives(store, mailbox, ids):
    missing = set(ids)

    async def has_all():
        missing.difference_update(await drained(store, mailbox))
        return not missing

    await until(has_all)


async def test_an_ack_spares_what_only_the_other_replicas_hold(site, servers):
    async with site.store(url_of(servers)) as store:
        mail = await three_shards(store)
    await lead_damaged(servers[0], every_damage(mail))
    async with site.store(url_of(servers)) as store:
        for stream, (mailbox, ids) in mail.items():
            for number in range(5):
                await store.intake.accept(await recipient_of(store, mailbox), b"%d" % number)
            assert not all(await each(partial(store.mailboxes.find, mailbox), ids))
            named = await drained(store, mailbox)
            await run_sync(replicas.make_leader, servers[1], stream)
            left = await patiently(lambda mailbox=mailbox: store.mailboxes.listing(mailbox))
            assert [entry.id for entry in left] == [key for key in ids if key not in named]


async def test_a_short_leader_steps_down_and_wallets_get_all_their_mail(site, servers):
    async with keeping(site, url_of(servers[1:])) as store:
        mail = await three_shards(store)
        await audited(store)
        await lead_damaged(servers[0], every_damage(mail))
        for mailbox, ids in mail.values():
            await receives(store, mailbox, ids)
        assert await failures(store, "lost") == []


async def test_mail_that_the_books_never_knew_is_spared_too_and_reaches_a_live_wallet(site, servers):
    async with site.store(url_of(servers)) as store:
        mail = await three_shards(store)
    await lead_damaged(servers[0], every_damage(mail))
    async with site.store(url_of(servers)) as store:
        mailbox, ids = next(iter(mail.values()))
        await store.intake.accept(bob := await recipient_of(store, mailbox), b"after the gap")
        async with store.live.feed(bob, backlog=True, repeat=False) as feed:
            assert [(await next_live(feed)).entry.id for _ in ids] == ids
        async with background(store.bookkeeper.run):

            async def all_are_in_the_books():
                return (figures := await store.bookkeeper.figures(0)) and figures.depth == 181

            await until(all_are_in_the_books)
            assert await failures(store, "lost") == []


async def test_doctor_and_the_metrics_name_a_replica_in_trouble_and_the_runbook_cures_it(site, servers):
    url, damaged = url_of(servers[1:]), servers[0]

    async def finding():
        (found,) = [finding for finding in await examine(site.settings(url)) if finding.check == "copies"]
        return found

    async def says(detail):
        return (found := await finding()).detail == detail and found

    async with site.store(url) as store:
        mail = await three_shards(store)
    await lead_damaged(damaged, every_damage(mail))
    async with keeping(site, url) as store:
        found = await until(lambda: says(f"n0 is short in {', '.join(sorted(mail))}."))
        assert found.status == "failure"
    async with keeping(site, url) as store:
        survey, (metric,) = Survey(store), [metric for metric in OF_STORE if metric.name == "replicas.unwell"]

        async def measured():
            await survey.refresh()
            short = {"mediator.server": "n0", "mediator.reason": "short"}
            return survey.latest and metric.points(survey.latest) == [(short, 3)]

        await until(measured)
    await run_sync(damaged.stop)
    found = await finding()
    assert (found.status, found.detail.partition(" in ")[0]) == ("warning", "n0 is offline")
    await run_sync(replicas.cure, damaged, mail)
    await until(lambda: says("No replica is offline, behind or short."))
    async with site.store(url) as store:
        for stream, (mailbox, ids) in mail.items():
            await run_sync(replicas.make_leader, damaged, stream)
            assert await drained(store, mailbox) == ids


async def test_without_the_permission_nothing_is_lost_and_the_log_says_what_to_do(site, servers, caplog):
    async with keeping(site, url_of(servers)) as store:
        mail = await three_shards(store)
        bob = await recipient_of(store, next(iter(mail.values()))[0])
        await store.intake.accept(bob, b"expires under the short leader", expires=store.link.clock.now() + 4)
        await audited(store)
    await lead_damaged(servers[0], every_damage(mail))
    async with keeping(site, url_of(servers), nats_user="old", nats_password="old") as store:

        async def told():
            return all(f"nats stream cluster step-down {stream}" in caplog.text for stream in mail)

        await until(told)
        assert await failures(store, "lost") == []
        with pytest.raises(StoreError, match="step-down"):
            await store.pickup.purge(bob.mailbox)
        named = {key for mailbox, _ in mail.values() for key in await drained(store, mailbox)}
        for stream, (mailbox, ids) in mail.items():
            await run_sync(replicas.make_leader, servers[1], stream)
            await receives(store, mailbox, set(ids) - named)
        assert len(await until(lambda: failures(store, "expired"))) == 1
        assert await store.mailboxes.count(bob.mailbox) == 0
        assert await failures(store, "lost") == []


async def test_short_leaders_of_the_other_streams_overwrite_and_report_nothing(site, servers):
    async with keeping(site, url_of(servers)) as store:
        mailbox = await send(store, BOB, 5)
        await store.registry.set_blocked(blocked := await fill(store, "did:example:eve"), True)
        await audited(store)
    async with site.store(url_of(servers)) as store:
        # Only the journal knows of these acks.
        assert len(await drained(store, mailbox)) == 5
        damages = {f"mediator_{role}": (disks.delete, 0) for role in ("JOURNAL", "EVENTS", "STATE")}
        await lead_damaged(servers[0], damages | {"mediator_REGISTRY": (disks.truncate, -1)})
        with suppress(StoreError):
            await store.registry.enrol(store.registry.hash_name("did:example:eve"), "")
        async with background(store.bookkeeper.run):
            assert await failures(store, "lost") == []
            assert (await read_losses(store.link)).latest is None
            assert (await store.registry.account(blocked, fresh=True)).blocked
            totals = (await books_duty(store.link).read()).totals
            assert (totals["delivery.accepted"], totals["delivery.acknowledged"]) == (5, 5)


async def test_a_page_is_one_purge_once_the_books_agree_with_the_leader(site, servers):
    async with keeping(site, url_of(servers)) as store:
        asked = []

        async def note(msg):
            asked.append(msg.subject.split(".")[3])

        async def purges_only(count):
            mailbox = await send(store, BOB, count)
            asked.clear()
            assert len(await drained(store, mailbox)) == count
            await store.link.client.flush()
            return asked.count("PURGE") == count // 10

        stream = store.mailboxes.stream(await fill(store, BOB)).name
        await store.link.client.subscribe(f"$JS.API.STREAM.PURGE.{stream}", cb=note)
        for server in servers[:2]:
            await run_sync(replicas.make_leader, server, stream)
            await until(lambda: purges_only(20))
            await until(lambda: purges_only(100))
