"""Domains, prefixes, and servers or accounts that cannot hold the store."""

import re

import msgspec
import pytest

from bench.ports import free_port
from bridge.link.versions import objection, parse_version
from bridge.webhooks.queue import WebhookQueue
from mediator.config.settings import GIB, MIB
from mediator.runtime.provision_plan import apply_plan, make_plan
from support.nats_secrets import Operator
from support.nats_server import cluster, start_cluster, url_of
from support.site import Server, account, all_events, debian_server, fill, held, logged, streams_of
from support.waiting import eventually

SMALL = {"store_max_bytes": 64 * MIB, "registry_max_bytes": 8 * MIB, "events_max_bytes": 8 * MIB}


async def test_a_domain(site):
    url = site.server(jetstream={"domain": "hub"}).url
    await site.carries_mail(url, nats_domain="hub")
    assert "NATS_DOMAIN" in await site.refusal(url, nats_domain="other")


async def test_a_domain_behind_a_leaf_node(site):
    port = free_port()
    hub = site.server(jetstream={"domain": "hub"}, leafnodes={"listen": f"127.0.0.1:{port}"})
    remotes = [{"url": f"nats://127.0.0.1:{port}"}]
    leaf = site.server(jetstream={"domain": "edge"}, leafnodes={"remotes": remotes})
    eventually(lambda: "JetStream using domains" in leaf.log)
    await site.carries_mail(leaf.url, nats_domain="hub")
    async with site.link(hub.url) as at_hub, site.link(leaf.url) as at_leaf:
        assert "mediator_MAIL_0" in await streams_of(at_hub)
        assert await streams_of(at_leaf) == {}


@pytest.mark.parametrize(("one", "other"), [("a", "a_MAIL"), ("a", "a-b")])
async def test_two_prefixes_in_one_account_do_not_touch(site, one, other):
    url = site.server().url
    async with (
        site.store(url, books=True, nats_prefix=one) as first,
        site.store(url, books=True, nats_prefix=other, mailbox_max_messages=5) as second,
    ):
        # Even with the same keys, and the same wallet at both.
        here, there = await fill(first, "did:example:bob", b"1"), await fill(second, "did:example:bob", b"2")
        assert await first.registry.account(there) is None
        assert await first.remove_account(here) == 1
        assert [payload for _, payload in await held(second, there)] == [b"2"]
        await logged(first, "delivery.failed", 1)
        await logged(second, "delivery.delivered", 1)
        assert {event.subject for event in await all_events(first)} == {here}
        assert {event.subject for event in await all_events(second)} == {there}


async def test_jetstream_off(site):
    for config in ({"jetstream": {"enabled": False}}, account("disabled")):
        assert "Enable it on the server and for this account" in await site.refusal(site.server(**config).url)


@pytest.mark.parametrize(
    "config",
    [
        {"jetstream": {"max_file_store": GIB}},
        account({"max_file": GIB}),
        account({"disk_max_stream_bytes": 100 * MIB}),
    ],
    ids=["server", "account", "each-stream"],
)
async def test_too_little_storage_is_named_and_the_advice_works(site, config):
    url = site.server(**config).url
    refusal = await site.refusal(url)
    assert "cannot reserve" in refusal
    assert "lower STORE_MAX_BYTES" in refusal
    async with site.link(url) as link:
        settings = site.settings(url, **SMALL)
        await apply_plan(settings, link, await make_plan(settings, link), None)
    await site.carries_mail(url, **SMALL)


async def test_an_account_with_tight_limits_that_suffice(site):
    limits = {"max_bytes_required": True, "max_consumers": 8, "max_ack_pending": 2, "max_mem": 0}
    url = site.server(**account(limits | {"max_file": 320 * MIB})).url
    await site.carries_mail(url, **SMALL)
    async with site.store(url, **SMALL) as store:
        queue, event = WebhookQueue(store.link), (await all_events(store))[0]
        await queue.add(msgspec.json.encode(event))
        assert event.id.encode() in (await queue.next()).data


async def test_an_account_with_limits_by_number_of_replicas(site, tmp_path):
    operator = Operator(tiered_limits={"R1": {"disk_storage": 320 * MIB, "streams": -1, "consumer": -1}})
    url = site.server(**operator.config).url
    await site.carries_mail(url, nats_creds_file=operator.creds(tmp_path / "creds"), **SMALL)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (account({"max_consumers": 1}), "max_consumers is 1"),
        (account({"max_streams": 5}), "maximum number of streams"),
        ({"jetstream": {"limits": {"max_request_batch": 25}}}, "max_request_batch is 25"),
        ({"jetstream": {"limits": {"duplicate_window": "10s"}}}, "duplicates window"),
        ({"max_payload": 600_000}, "Raise max_payload, or lower ENVELOPE_MAX_BYTES"),
        ({"max_payload": 65_536}, "Raise max_payload."),
        (account(limits={"max_payload": 65_536}), "max_payload of 65536"),
    ],
    ids=["consumers", "streams", "batch", "duplicates", "payload", "tiny-payload", "account-payload"],
)
async def test_a_limit_that_is_too_low_is_named(site, config, cause):
    assert cause in await site.refusal(site.server(**config).url)


async def test_replicas_on_a_single_server(site):
    url = site.server().url
    assert "non-clustered mode; NATS_REPLICAS" in await site.refusal(url, nats_replicas=3)
    await site.carries_mail(url)
    # An old server is refused for its version first.
    assert re.search("non-clustered mode|on a replicated stream", await site.refusal(url, nats_replicas=3))
    await site.carries_mail(url)


@pytest.mark.parametrize(
    ("version", "single", "replicated"),
    [
        ("2.10.26", False, False),
        ("2.10.27", True, False),
        ("2.12.8", True, False),
        ("2.12.9", True, True),
        ("2.14.0", True, False),
        ("v2.14.1", True, True),
        ("3.0.0-RC.1", True, True),
    ],
)
def test_version_floors(version, single, replicated):
    supported = [objection(parse_version(version), replicated=flag) is None for flag in (False, True)]
    assert supported == [single, replicated]


async def test_debian_12s_server_is_refused(site, tmp_path, cleanup):
    server = Server(tmp_path / "old", debian_server("bookworm"))
    del server.config["jetstream"]["sync_interval"]  # It has no such setting.
    cleanup.callback(server.start().kill)
    assert "nats-server 2.9.10 is older than 2.10.27" in await site.refusal(server.url)
    async with site.link(server.url) as link:
        assert await streams_of(link) == {}


@pytest.mark.cluster
async def test_a_cluster_of_debian_13s_servers_is_refused_unless_nothing_is_replicated(
    site, tmp_path, cleanup
):
    url = url_of(start_cluster(tmp_path, cleanup, debian_server("trixie")))
    assert "2.10.27 can report a message as stored" in await site.refusal(url, seconds=60)
    await site.carries_mail(url, nats_replicas=1)


@pytest.mark.cluster
async def test_a_cluster_that_is_too_old_is_called_so_while_it_also_lacks_a_server(site, tmp_path, cleanup):
    """One that has only just formed can seem to lack one."""
    servers = cluster(tmp_path)[:2]
    for server in servers:
        server.binary = debian_server("trixie")
        cleanup.callback(server.start().kill)
    assert "2.10.27 can report a message as stored" in await site.refusal(url_of(servers), seconds=60)


@pytest.mark.cluster
async def test_replicas_are_raised_and_never_lowered(site, tmp_path, cleanup):
    url = url_of(start_cluster(tmp_path, cleanup))
    async with site.store(url, nats_replicas=1) as store:
        mailbox = await fill(store, "did:example:bob", *(digit * 50_000 for digit in (b"1", b"2", b"3")))
        before = await held(store, mailbox)
    for asked in (3, 1):
        async with site.store(url, nats_replicas=asked) as store:
            assert {
                stream["config"]["num_replicas"] for stream in (await streams_of(store.link)).values()
            } == {3}
            assert store.replicas == 3
    # A shard of 128 KiB holds two of the three.
    smaller = {"store_max_bytes": 2**20, "envelope_max_bytes": 2**16}
    async with site.link(url) as link:
        settings = site.settings(url, **smaller)
        assert await apply_plan(settings, link, await make_plan(settings, link), None) == (1, 3)
    async with site.store(url, **smaller) as store:
        assert await held(store, mailbox) == before[1:]
