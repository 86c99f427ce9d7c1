"""The server that a node is connected to may be of another release than those that hold the streams."""

import shutil
from contextlib import suppress

import anyio
import nats.errors
import pytest

from bench.ports import free_port
from bridge.link.consumers import Consumer
from bridge.mail.vouched import Vouched
from support.jetstream import api
from support.mail_tools import drain, enrol, offer
from support.nats_server import NatsServer, cluster
from support.site import account, debian_server, until
from support.waiting import eventually


@pytest.fixture
def release_2_12():
    """It may hold replicated streams, but cannot reset a consumer, and may lose a purge in a crash."""
    return shutil.which("nats-server-2.12") or pytest.skip("needs nats-server-2.12 from .ci/tools on PATH")


async def leaf_of(site, cleanup, hubs, binary):
    """A server without JetStream. It reaches that of the hubs, which it starts, with no domain."""
    shared = account() | {"default_js_domain": {"A": ""}}
    for hub in hubs:
        hub.binary = binary
        hub.config |= shared | {"leafnodes": {"listen": f"127.0.0.1:{free_port()}"}}
        cleanup.callback(hub.start().kill)
    remotes = [{"url": f"nats://a@{hubs[0].config['leafnodes']['listen']}", "account": "A"}]
    own = shared | account("disabled") | {"jetstream": {"enabled": False}}
    leaf = site.server(**own, leafnodes={"remotes": remotes})

    def holds_a_stream():
        with suppress(nats.errors.Error):
            config = {"name": "first", "num_replicas": len(hubs)}
            return "error" not in api(leaf.url, "STREAM.CREATE.first", config)

    # A cluster that has only just formed can seem to lack a server.
    await anyio.to_thread.run_sync(eventually, holds_a_stream, 90)
    return leaf


def note_requests(link, monkeypatch):
    asked, request = set(), link.request

    async def noting(subject, *more, **named):
        asked.update(kind for kind in ("PURGE", "RESET") if f".{kind}.mediator_MAIL_" in subject)
        return await request(subject, *more, **named)

    monkeypatch.setattr(link, "request", noting)
    return asked


async def asked_in_pickups(site, url, monkeypatch, **given):
    """No purge is sent until the bookkeeper has vouched for the leader, so it collects for a while after that."""
    vouched, covers = [], Vouched.covers

    def noting(*arguments):
        vouched.append(covers(*arguments))
        return vouched[-1]

    monkeypatch.setattr(Vouched, "covers", noting)
    async with site.store(url, books=True, **given) as store:
        bob, asked = await enrol(store), note_requests(store.link, monkeypatch)

        async def collected_enough():
            for _ in range(3):
                await offer(store, bob)
            assert len(await drain(store, bob.mailbox)) == 3
            return sum(vouched) >= 12

        await until(collected_enough, 60)
        return asked


async def test_no_purge_is_sent_through_a_leaf_to_a_server_that_may_lose_it(
    site, tmp_path, cleanup, monkeypatch
):
    leaf = await leaf_of(site, cleanup, [NatsServer(tmp_path / "hub")], debian_server("trixie"))
    assert await asked_in_pickups(site, leaf.url, monkeypatch) == set()


async def test_a_server_in_a_domain_is_sent_purges_if_it_keeps_them(site, monkeypatch):
    url = site.server(jetstream={"domain": "hub"}).url
    async with site.link(url) as link:
        expected = {"PURGE"} if link.server_version >= (2, 14, 1) else set()
    assert await asked_in_pickups(site, url, monkeypatch, nats_domain="hub") == expected


@pytest.mark.cluster
async def test_an_older_cluster_behind_a_leaf_is_asked_only_what_it_can_do(
    site, tmp_path, cleanup, monkeypatch, release_2_12
):
    leaf = await leaf_of(site, cleanup, cluster(tmp_path), release_2_12)
    assert await asked_in_pickups(site, leaf.url, monkeypatch) == set()


@pytest.mark.cluster
async def test_a_cluster_in_mid_upgrade_is_sent_no_purge_and_answers_every_reset(
    site, tmp_path, cleanup, monkeypatch, release_2_12
):
    servers, unanswered, start_over = cluster(tmp_path), [], Consumer.start_over
    servers[2].binary = release_2_12
    for server in servers:
        cleanup.callback(server.start().kill)

    async def noting(consumer, subject):
        unanswered.append(consumer)
        await start_over(consumer, subject)
        unanswered.pop()

    monkeypatch.setattr(Consumer, "start_over", noting)
    assert await asked_in_pickups(site, servers[0].url, monkeypatch) == {"RESET"}
    assert unanswered == []


@pytest.mark.cluster
async def test_a_cluster_that_is_too_old_is_refused_behind_a_newer_leaf(site, tmp_path, cleanup):
    leaf = await leaf_of(site, cleanup, cluster(tmp_path), debian_server("trixie"))
    assert "before 2.11 can report a message as stored" in await site.refusal(leaf.url, seconds=60)
    await site.carries_mail(leaf.url, nats_replicas=1)
