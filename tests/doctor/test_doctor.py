"""Each finding of `mediator doctor`."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import time
from contextlib import asynccontextmanager, closing
from functools import partial

import psutil
import pytest
from aiohttp import web

from bench.ports import free_port
from bridge.errors import StoreError
from bridge.link.streams import call
from bridge.names import SHARDS, Names
from bridge.setup.permission_audit import covers, overlaps
from bridge.setup.permissions import for_node
from bridge.setup.probes import NODE_SUBSCRIPTIONS
from bridge.setup.rotation.generations import activate, retire
from mediator.config.settings import GIB, MIB
from mediator.doctor import identity
from mediator.doctor.examination import examine
from mediator.keys.identities import Identities
from mediator.keys.key_file import add_generation, create_keys, load_keys
from support.agent import Agent
from support.fcm import Fcm
from support.nats_secrets import Authority, Operator
from support.nats_server import start_cluster
from support.node import clean_environment
from support.site import (
    Server,
    account,
    books_caught_up,
    change_stream,
    debian_server,
    fill,
    logged,
    streams_of,
)
from support.waiting import eventually


@pytest.fixture
async def url(site):
    """Of a server with a store that holds some mail."""
    url = site.server().url
    async with site.store(url) as store:
        await fill(store, "did:example:bob", b"one")
    return url


def said(findings, check):
    for finding in findings:
        assert (finding.fix is None) == (finding.status == "ok"), finding
    return " | ".join(f"{one.status}: {one.detail} {one.fix or ''}" for one in findings if one.check == check)


async def finding(site, url, check, monitor=None, **given):
    return said(await examine(site.settings(url, **given), monitor), check)


def assert_says(text, status, *phrases):
    assert text.startswith(f"{status}: "), text
    for phrase in phrases:
        assert phrase in text


@pytest.mark.long
def test_the_command(start_mediator):
    node = start_mediator()
    bob = Agent.enrolled(node)
    bob.receive_mail("one")
    beside = node.run("doctor", "--json")
    report = json.loads(beside.stdout)
    statuses = [(one["check"], one["status"]) for one in report["findings"] if one["check"] != "disk"]
    sound = ("connection", "version", "permissions", "max_payload", "streams", "storage")
    sound += ("replicas", "writes", "clock", "losses", "troubles", "fsync", "keys")
    assert statuses == [*((check, "ok") for check in sound), ("public_url", "ok"), ("public_url", "warning")]
    assert (beside.returncode, report["ok"], bob.count()) == (0, True, 1)

    node.stop()
    (node.data_dir / "keys.json").chmod(0o644)
    alone = node.run("doctor")
    assert (alone.returncode, alone.stderr) == (1, "")
    assert "All 16 match the settings" in alone.stdout
    assert "Fix: chmod 600 data/keys.json" in alone.stdout

    shutil.rmtree(node.data_dir / "nats")
    assert re.search("failure +connection +.*these keys have served one", node.run("doctor").stdout)


async def test_it_changes_nothing(site, url):
    async def state(link):
        return {name: (one["config"], one["state"]) for name, one in (await streams_of(link)).items()}

    empty = site.server().url
    async with site.link(url) as link, site.link(empty) as to_empty:
        before = await state(link)
        raised = await finding(site, url, "streams", retention_days=20, envelope_max_bytes=MIB + 1024)
        assert_says(raised, "warning", "ENVELOPE_MAX_BYTES, RETENTION_DAYS", "mediator provision")
        assert await state(link) == before
        site.keys_file.unlink()
        assert_says(await finding(site, empty, "streams"), "warning", "16 streams are not made yet")
        assert await state(to_empty) == {}
    assert_says(await finding(site, "", "connection"), "warning", "There is no store")
    assert not site.keys_file.exists()
    assert not (site.folder / "data").exists()


async def test_connection(site):
    assert_says(
        await finding(site, "127.0.0.1:1", "connection"), "failure", "127.0.0.1:1", "Start the server"
    )
    url = site.server(authorization={"token": "secret"}).url
    assert_says(await finding(site, url, "connection", nats_token="no"), "failure", "Check NATS_TOKEN")
    assert_says(await finding(site, url, "connection", nats_token="secret"), "ok", url)
    off = site.server(jetstream={"enabled": False}).url
    assert_says(await finding(site, off, "streams"), "failure", "Enable it on the server")


async def test_too_few_subscriptions(site):
    few, enough = (site.server(**account(limits={"max_subs": n})).url for n in (10, NODE_SUBSCRIPTIONS))
    assert_says(await finding(site, few, "connection"), "failure", "maximum subscriptions", "max_subs")
    assert_says(await finding(site, enough, "connection"), "ok")


def test_a_node_needs_no_more_subscriptions_than_are_checked(site, start_mediator):
    node = start_mediator(NATS_URL=site.server(**account(limits={"max_subs": NODE_SUBSCRIPTIONS})).url)
    bob = Agent.enrolled(node)
    with bob.socket() as socket:
        bob.go_live(socket)
        bob.receive_mail("one")
        bob.next_message(socket)
    eventually(lambda: node.run("status").returncode == 0)
    assert "NATS closed the connection" not in node.log


@pytest.mark.slow
@pytest.mark.cluster
async def test_one_replica_on_a_cluster_is_too_few_unless_it_was_asked_for(site, cleanup):
    url = start_cluster(site.folder, cleanup)[0].url
    async with site.store(url, nats_replicas=1):
        assert_says(await finding(site, url, "replicas"), "warning", "has 1 where it should have 3")
        assert_says(await finding(site, url, "replicas", nats_replicas=1), "ok")


async def test_version(site, tmp_path, cleanup):
    old = Server(tmp_path / "old", debian_server("bookworm"))
    del old.config["jetstream"]["sync_interval"]
    cleanup.callback(old.start().kill)
    assert_says(await finding(site, old.url, "version"), "failure", "2.9.10 is older", "Upgrade it")
    url = site.server(debian_server("trixie")).url
    assert_says(await finding(site, url, "version"), "ok", "2.10.27")
    assert_says(await finding(site, url, "version", nats_replicas=3), "failure", "Upgrade the cluster")


async def test_permissions(site, tmp_path):
    operator, least = Operator(), for_node(Names("mediator"))
    url = site.server(**operator.config, max_control_line=16384).url
    whole = {"pub": {"allow": least.publish}, "sub": {"allow": least.subscribe}, "resp": {"max": 1, "ttl": 0}}
    for claims, status, phrase in (
        (whole, "ok", "all that a node needs"),
        (whole | {"resp": None}, "failure", "lacks: allow_responses."),
        (whole | {"sub": {"allow": least.subscribe[1:]}}, "failure", "lacks: subscribe mediator.>."),
        ({"pub": {"deny": ["mediator.journal"]}}, "failure", "lacks: publish mediator.>."),
        ({"pub": {"deny": ["$JS.API.STREAM.PURGE.*"]}}, "failure", "PURGE.mediator_MAIL_3, and "),
        ({"pub": {"deny": ["$SYS.>"]}}, "unknown", "provision --permissions"),
    ):
        creds = operator.creds(tmp_path / "creds", claims)
        assert_says(await finding(site, url, "permissions", nats_creds_file=creds), status, phrase)


@pytest.mark.parametrize(
    ("pattern", "subject", "covered", "overlapping"),
    [
        ("a.>", "a.b.>", True, True),
        ("a.*", "a.>", False, True),
        ("a.b", "a.*", False, True),
        ("a.>", "a", False, False),
        ("a.*", "a.b.c", False, False),
        ("a.*.c", "a.b.d", False, False),
    ],
)
def test_subject_patterns(pattern, subject, covered, overlapping):
    assert (covers(pattern, subject), overlaps(pattern, subject)) == (covered, overlapping)


async def test_max_payload(site, url):
    assert_says(await finding(site, url, "max_payload"), "warning", "raise max_payload to 1310720")
    assert_says(await finding(site, url, "max_payload", envelope_max_bytes=MIB // 2), "ok", "1 MiB")
    too_large = await finding(site, url, "max_payload", envelope_max_bytes=2 * MIB)
    assert_says(too_large, "failure", "lower ENVELOPE_MAX_BYTES")


async def test_streams(site, url):
    assert_says(await finding(site, url, "streams"), "ok")
    lower = await finding(site, url, "streams", retention_days=1, store_max_bytes=3 * GIB)
    assert_says(lower, "warning", "stays in force: RETENTION_DAYS.", "Not applied yet: STORE_MAX_BYTES.")
    async with site.link(url) as link:
        await call(link, "STREAM.DELETE.mediator_EVENTS")
        assert_says(await finding(site, url, "streams"), "failure", "lost mediator_EVENTS", "Restore")
        await change_stream(link, "mediator_MAIL_0", discard_new_per_subject=False)
        assert_says(await finding(site, url, "streams"), "failure", "would lose mail", "Correct it")


@pytest.mark.parametrize(
    ("limits", "phrase"),
    [
        ({"max_file": GIB}, "the account has 1 GiB left"),
        ({"disk_max_stream_bytes": 100 * MIB}, "allows 100 MiB a stream"),
        ({"max_streams": 10}, "allows 10 streams, and would have 16"),
        ({"max_consumers": 2}, "max_consumers is 2"),
    ],
)
async def test_storage_that_is_too_small(site, limits, phrase):
    assert_says(await finding(site, site.server(**account(limits)).url, "storage"), "failure", phrase)


async def test_storage_that_is_reserved_already_counts(site):
    url = site.server(**account({"max_file": 3 * GIB, "max_streams": 16})).url
    async with site.store(url):
        assert_says(await finding(site, url, "storage"), "ok")
        assert_says(
            await finding(site, url, "storage", store_max_bytes=3 * GIB), "failure", "need 1 GiB more"
        )


async def test_a_limit_on_the_duplicate_window_is_found_if_it_would_stop_a_start(site):
    short, enough = (
        site.server(jetstream={"limits": {"duplicate_window": limit}}).url for limit in ("1m", "2m")
    )
    assert_says(await finding(site, short, "storage"), "failure", "120 s", "limit of 1m", "jetstream.limits")
    assert "duplicates window" in await site.refusal(short)
    assert_says(await finding(site, enough, "storage"), "ok")
    async with site.link(enough) as link:
        assert await streams_of(link) == {}
    await site.carries_mail(enough)


async def test_clock(site, url, monkeypatch):
    assert_says(await finding(site, url, "clock"), "ok")
    monkeypatch.setattr(time, "time", lambda true=time.time: true() - 1000)
    assert_says(await finding(site, url, "clock"), "warning", "behind the NATS server")


async def test_losses(site, url, monkeypatch):
    async with site.store(url, books=True) as store:
        await logged(store, "delivery.accepted", 1)
        await books_caught_up(store)
    assert_says(await finding(site, url, "losses"), "ok", "nothing missing")
    async with site.link(url) as link:
        for shard in range(SHARDS):
            await call(link, f"STREAM.PURGE.mediator_MAIL_{shard}")
    async with site.store(url, books=True) as store:
        await logged(store, "delivery.failed", 1)
        await books_caught_up(store)
    assert_says(await finding(site, url, "losses"), "failure", "1 messages", "disks")
    monkeypatch.setattr("mediator.doctor.health.RECENT_LOSS_SECONDS", -60)
    assert_says(await finding(site, url, "losses"), "ok", "1 messages")


async def test_writes(site):
    server = site.server()
    limit = partial(psutil.Process(server.process.pid).rlimit, psutil.RLIMIT_FSIZE)
    async with site.store(server.url) as store:
        assert_says(await finding(site, server.url, "writes"), "ok")
        # For one write, no file of the server's may grow past this, as if its disk were full.
        limit((50_000, psutil.RLIM_INFINITY))
        with pytest.raises(StoreError):
            await fill(store, "did:example:bob", bytes(100_000))
        limit((psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
        found = await finding(site, server.url, "writes")
        if store.link.server_version < (2, 11):  # It takes writes again by itself.
            assert_says(found, "ok")
            await fill(store, "did:example:bob", b"stored")
        else:
            assert_says(found, "failure", "takes no writes", "restart that server")


async def test_disk(site):
    beyond = shutil.disk_usage(site.folder).total + GIB
    assert_says(await finding(site, "", "disk", store_max_bytes=beyond), "warning", "move DATA_DIR")
    small = {"store_max_bytes": 16 * MIB, "registry_max_bytes": MIB, "events_max_bytes": MIB}
    assert_says(await finding(site, "", "disk", **small), "ok", "free")


async def test_fsync(site):
    for interval, status, phrase in (("always", "ok", "every write"), ("2m", "warning", "every 120 s")):
        monitor = f"127.0.0.1:{free_port()}"
        url = site.server(http=monitor, jetstream={"sync_interval": interval}).url
        assert_says(await finding(site, url, "fsync", f"http://{monitor}"), status, phrase)
    assert_says(
        await finding(site, "nats://localhost:1", "fsync"), "unknown", "--monitor http://localhost:8222"
    )
    assert_says(await finding(site, url, "fsync", "http://127.0.0.1:1"), "unknown", "does not show")


async def test_keys(site, url):
    assert_says(await finding(site, url, "keys"), "ok", "matches the store")
    for mode, status in ((0o640, "warning"), (0o604, "failure")):
        site.keys_file.chmod(mode)
        assert_says(await finding(site, url, "keys"), status, f"mode {mode:o}", "chmod 600")
    site.keys_file.write_text("{")
    assert_says(await finding(site, url, "keys"), "failure", "damaged", "backup")
    site.keys_file.unlink()
    assert_says(await finding(site, url, "keys"), "failure", "opens with no other")
    assert_says(await finding(site, site.server().url, "keys"), "warning", "mediator keys")
    create_keys(site.keys_file)
    assert_says(await finding(site, url, "keys"), "failure", "does not match the store")


async def test_generations_of_keys(site, url):
    first = site.keys_file.read_bytes()
    add_generation(site.keys_file, lambda prior, added: "a proof that no wallet reads")
    assert "warning: Generation 2 is not in use yet" in await finding(site, url, "keys")
    async with site.link(url) as link:
        await activate(link, load_keys(site.keys_file).store)
        assert "warning" not in await finding(site, url, "keys")
        await retire(link, 1)
    assert "warning: The file still holds generation 1" in await finding(site, url, "keys")
    site.keys_file.write_bytes(first)
    assert_says(await finding(site, url, "keys"), "failure", "lacks generation 2")


async def test_push_credentials(site, cleanup):
    fcm = cleanup.enter_context(closing(Fcm(site.folder)))

    async def push():
        return await finding(site, "", "push", push_fcm_credentials_file=fcm.credentials_file)

    assert await finding(site, "", "push") == ""
    assert_says(await push(), "ok")
    fcm.write_credentials(private_key_id="revoked")
    assert_says(await push(), "failure", "PUSH_FCM_CREDENTIALS_FILE")
    fcm.write_credentials(project_info={})
    assert_says(await push(), "failure", "google-services.json")
    assert fcm.pushes == []


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount")
def test_a_key_file_mounted_read_only_as_a_secret_passes(site):
    create_keys(site.keys_file)
    site.keys_file.chmod(0o644)
    script = 'mount --bind -o ro "$KEYS_FILE" "$KEYS_FILE" && "$0" -m mediator doctor'
    environment = clean_environment() | {
        "KEYS_FILE": str(site.keys_file),
        "LISTEN": f"127.0.0.1:{free_port()}",
    }
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable]
    printed = subprocess.check_output(command, cwd=site.folder, env=environment, text=True)
    assert "is mounted read-only (mode 644)" in printed


@asynccontextmanager
async def answering(body, port, tls=None):
    async def answer(_):
        return web.Response(text=body)

    app = web.Application()
    app.router.add_get("/", answer)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
    try:
        yield
    finally:
        await runner.cleanup()


async def test_public_url(site, tmp_path):
    port = free_port()
    here = f"http://127.0.0.1:{port}"
    create_keys(site.keys_file), create_keys(tmp_path / "other.json")
    ours, theirs = load_keys(site.keys_file), load_keys(tmp_path / "other.json")

    async def at(url):
        return said(await identity.public_url(site.settings("", public_url=url), ours), "public_url")

    def about(keys, url):
        return json.dumps({"did": Identities(keys, url).main.did})

    assert_says(await at(here), "warning", "does not answer", "A loopback address")
    for body, status, phrase in (
        (about(ours, here), "ok", "this mediator's keys"),
        (about(ours, "https://earlier.example"), "warning", "the same PUBLIC_URL"),
        (about(theirs, here), "failure", "other keys"),
        ("<html>", "failure", "not as a mediator"),
        ("[]", "failure", "not as a mediator"),
    ):
        async with answering(body, port):
            assert_says(await at(here), status, phrase)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(*Authority(tmp_path, "private").issue("edge"))
    async with answering("", port, tls):
        assert_says(await at(f"https://127.0.0.1:{port}"), "failure", "no TLS that this machine trusts")


def test_the_form_of_a_public_url():
    assert identity.form_of("https://mediator.example") == []
    assert_says(said(identity.form_of("http://mediator.example"), "public_url"), "warning", "Plain HTTP")
    assert_says(said(identity.form_of("https://localhost"), "public_url"), "warning", "loopback")
