"""Pages from a follower's consumer are the leader's oldest mail."""

import re
from functools import partial

import pytest

from bridge.concurrency import each
from bridge.link.consumers import Consumer
from bridge.link.streams import call
from bridge.mail import replicas
from bridge.names import shard_of
from support.mail_tools import enrol, offer
from support.nats_server import start_cluster, url_of
from support.site import account, until


@pytest.mark.parametrize("settled", [False, True])
async def test_a_batch_passes_only_if_it_is_the_leaders_oldest_mail(site, server, monkeypatch, settled):
    """A real follower cannot be made to lag on cue, so this tells the check what one would have delivered."""
    monkeypatch.setattr("bridge.timing.FOLLOWER_LAG_SECONDS", -60 if settled else 60)
    async with site.store(server.url) as store:
        bob, mailboxes = await enrol(store), store.mailboxes
        for _ in range(6):
            await offer(store, bob)
        mail = await mailboxes.listing(bob.mailbox)
        await store.pickup.acknowledge(bob.mailbox, [mail[1].id])
        state = await mailboxes.stream(bob.mailbox).state(mailboxes.subject(bob.mailbox))
        state.up_to_date = ("current",)

        async def passes(delivered, pending, on):
            batch, complete = [mail[n] for n in delivered], replicas.complete_before(mailboxes, state, on)
            view = replicas.View(len(batch) + pending, batch[-1].seq, complete)
            return await replicas.leader_agrees(mailboxes, state, view, batch)

        assert await passes([0, 2, 3], 2, "current")
        assert await passes([0, 2, 3, 4, 5], 0, "behind")
        assert await passes([0, 2], 1, "behind"), "it only lacks new mail"
        assert not await passes([0, 1, 2], 3, "current"), "it missed a deletion"
        assert not await passes([0, 1, 2], 2, "behind"), "it missed a deletion and a message"
        assert not await passes([0, 3], 2, "current"), "it has lost a message"
        if not settled:
            assert not await passes([0, 1, 2], 2, "current"), "it holds both, and has applied neither"


@pytest.fixture
def cluster_url(site, cleanup):
    return url_of(start_cluster(site.folder, cleanup))


async def page(store, mailbox, limit=3):
    """Fetches and acknowledges. Returns the ids."""
    ids = [mail.entry.id for mail in await store.pickup.fetch(mailbox, limit)]
    await store.pickup.acknowledge(mailbox, ids)
    return ids


async def mailbox_after_one_page(store, name, *, on_leader):
    """The cluster places a consumer at random, so this tries until it has the wanted kind."""
    for attempt in range(60):
        to = await enrol(store, f"did:example:{name}-{attempt}")
        for _ in range(9):
            await offer(store, to)
        # A replicated write after them, with which the followers apply the last.
        await store.pickup.acknowledge(to.mailbox, [(await store.mailboxes.listing(to.mailbox))[0].id])
        await page(store, to.mailbox)
        drain, state = store.reader.drain_of(to.mailbox), await store.mailboxes.stream(to.mailbox).state()
        if drain and (drain.consumer.server == state.leader) == on_leader and drain.reads_ahead != on_leader:
            return to
    raise AssertionError("no consumer was placed as wanted")


@pytest.mark.cluster
async def test_pages_that_were_read_ahead_follow_what_another_node_did_meanwhile(site, cluster_url):
    async with site.store(cluster_url) as one, site.store(cluster_url) as other:
        for acknowledged, added in ([], 0), ([1], 0), ([1], 1), ([4], 1), ([], 2), (range(5), 5):
            to = await mailbox_after_one_page(
                one, f"{len(acknowledged)}-{sum(acknowledged)}-{added}", on_leader=False
            )
            waiting = await other.mailboxes.listing(to.mailbox)
            await other.pickup.acknowledge(to.mailbox, [waiting[n].id for n in acknowledged])
            for _ in range(added):
                await offer(other, to)
            expected, collected = [entry.id for entry in await other.mailboxes.listing(to.mailbox)], []
            assert len(expected) == 5 - len(acknowledged) + added
            while ids := await page(one, to.mailbox):
                collected += ids
            assert collected == expected


@pytest.mark.cluster
@pytest.mark.parametrize(("on_leader", "expected"), [(True, ["INFO", "NEXT"]), (False, ["INFO", "GET"])])
async def test_a_further_page_takes_two_requests(site, cluster_url, monkeypatch, on_leader, expected):
    async with site.store(cluster_url) as store:
        to, asked, request = (
            await mailbox_after_one_page(store, "bob", on_leader=on_leader),
            [],
            store.link.request,
        )

        async def noting(subject, payload=b"", *more, **named):
            if "MAIL_" in subject and (to.mailbox.encode() in payload or "NEXT" in subject):
                asked.append(re.search("INFO|NEXT|GET|CREATE", subject)[0])
            return await request(subject, payload, *more, **named)

        monkeypatch.setattr(store.link, "request", noting)
        assert len(await store.pickup.fetch(to.mailbox, 3)) == 3
        assert asked == expected


async def in_one_shard(store, count):
    accounts = [await enrol(store, f"did:example:{number}") for number in range(8 * count)]
    return max(([to for to in accounts if shard_of(to.mailbox) == shard] for shard in range(8)), key=len)[
        :count
    ]


@pytest.mark.cluster
async def test_one_consumer_serves_mailbox_after_mailbox_and_gives_each_only_its_own(site, cluster_url):
    async with site.store(cluster_url) as store:
        accounts, names = await in_one_shard(store, 6), []
        for to in accounts * 4:
            await offer(store, to)
        # Backwards, so that each mailbox's oldest mail lies before what the consumer has just read.
        for to in reversed(accounts):
            batch = await store.pickup.fetch(to.mailbox, 10)
            assert [mail.entry.mailbox for mail in batch] == [to.mailbox] * 4
            if drain := store.reader.drain_of(to.mailbox):
                names.append(drain.consumer.name)
            await store.pickup.acknowledge(to.mailbox, [mail.entry.id for mail in batch])
            assert await store.mailboxes.count(to.mailbox) == 0
        # The first may have stood on a follower that had not applied the last write.
        assert len(names) >= 5 and len(set(names)) < len(names)


@pytest.mark.cluster
@pytest.mark.parametrize("trouble", ["deleted", "not turned", "moved on"])
async def test_a_spare_consumer_that_misbehaves_costs_no_mail(site, cluster_url, monkeypatch, trouble):
    monkeypatch.setattr("bridge.timing.SPARE_SECONDS", 600)
    async with site.store(cluster_url) as store:
        before = await mailbox_after_one_page(store, "eve", on_leader=True)
        consumer, start_over = store.reader.drain_of(before.mailbox).consumer, Consumer.start_over
        while await page(store, before.mailbox):
            pass
        bob = next(
            to
            for to in await each(partial(enrol, store), [f"did:example:{n}" for n in range(150)])
            if shard_of(to.mailbox) == shard_of(before.mailbox)
        )
        for to in (before, bob) * 4:
            await offer(store, to)
        waiting, reused = await store.mailboxes.listing(bob.mailbox), []

        stream = store.mailboxes.stream(bob.mailbox).name

        async def badly(self, subject):
            reused.append(self)
            if trouble == "deleted":
                await call(store.link, f"CONSUMER.DELETE.{stream}.{self.name}")
            await start_over(
                self, store.mailboxes.subject(before.mailbox) if trouble == "not turned" else subject
            )
            if trouble == "moved on":
                await call(store.link, f"CONSUMER.RESET.{stream}.{self.name}", {"seq": waiting[1].seq})

        monkeypatch.setattr(Consumer, "start_over", badly)
        assert await page(store, bob.mailbox) == [entry.id for entry in waiting[:3]]
        assert reused == [consumer]
        assert [await store.mailboxes.count(to.mailbox) for to in (before, bob)] == [4, 1]


async def test_no_consumer_is_kept_spare_where_the_server_limits_them(site):
    server = site.server(**account({"max_consumers": 8}))
    async with site.store(server.url) as store:
        store.mailboxes.replicated = True
        accounts = await in_one_shard(store, 9)
        stream = store.mailboxes.stream(accounts[0].mailbox)
        for to in accounts:
            await offer(store, to)
        # The last is refused a consumer, and is served without one.
        batches = [await store.pickup.fetch(to.mailbox, 10) for to in accounts]
        for to, (mail,) in zip(accounts, batches, strict=True):
            await store.pickup.acknowledge(to.mailbox, [mail.entry.id])

        async def none_left():
            return (await call(store.link, f"CONSUMER.NAMES.{stream.name}"))["total"] == 0

        await until(none_left, 15)
