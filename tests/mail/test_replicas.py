"""Pages from a follower's consumer are the leader's oldest mail."""

import re

import pytest
from mail_tools import enrol, offer

from bridge.mail import replicas
from support.nats_server import cluster


@pytest.mark.parametrize("settled", [False, True])
async def test_a_batch_passes_only_if_it_is_the_leaders_oldest_mail(site, server, monkeypatch, settled):
    """A real follower cannot be made to lag on cue, so this tells the check what one would have delivered."""
    monkeypatch.setattr(replicas, "_APPLIED_SECONDS", -60 if settled else 60)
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
    servers = cluster(site.folder)
    for server in servers:
        cleanup.callback(server.kill)
        server.start()
    return ",".join(server.url for server in servers)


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
        drain, state = store.pickup._drains.get(to.mailbox), await store.mailboxes.stream(to.mailbox).state()
        if (
            drain
            and (drain._consumer.server == state.leader) == on_leader
            and bool(drain._ahead) != on_leader
        ):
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
