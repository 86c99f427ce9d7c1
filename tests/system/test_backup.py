"""Backup and restore, as docs/backup.md describes them."""

import json
import os
import re
import subprocess
import time

import nats
import pytest

from bridge.names import Names
from bridge.setup.stream_plan import wanted_streams
from support.agent import Agent
from support.jetstream import api, events
from support.nats_server import start_cluster
from support.programs import needs
from support.site import ROOT, all_events, books_caught_up, debian_server, fill, held, until
from support.waiting import eventually

PAGE = (ROOT / "docs" / "backup.md").read_text()
BOB, EVE = "did:example:bob", "did:example:eve"
# By the shell that would run the page's loop.
ORDER = subprocess.run(
    ["bash", "-c", "echo " + re.search(r"for stream in (.*); do\n\s*nats backup stream", PAGE)[1]],
    capture_output=True,
    text=True,
    check=True,
).stdout.split()


@pytest.fixture(autouse=True)
def brisk_bookkeeper(monkeypatch):
    monkeypatch.setattr("bridge.books.pace.SAVE_SECONDS", 0)
    monkeypatch.setattr("bridge.books.pace.ROUND_SECONDS", 0.03)


def run_from_page(command, folder):
    (line,) = re.findall(rf"^.*{command} .*", PAGE, re.MULTILINE)
    subprocess.run(["bash", "-c", line], cwd=folder, env={"PATH": os.environ["PATH"]}, check=True)


async def ask(client, subject, request):
    reply = json.loads((await client.request(subject, request, timeout=30)).data or "{}")
    assert "error" not in reply, reply
    return reply


async def snapshot(url, role):
    """What `nats backup stream` keeps: the stream's configuration and state, and its data."""
    async with await nats.connect(url) as client:
        chunks = await client.subscribe(client.new_inbox())
        request = json.dumps({"deliver_subject": chunks.subject}).encode()
        about, data = await ask(client, f"$JS.API.STREAM.SNAPSHOT.mediator_{role}", request), []
        while (chunk := await chunks.next_msg(30)).data:
            data.append(chunk.data)
            if chunk.reply:
                await chunk.respond(b"")
        return {"config": about["config"], "state": about["state"]}, data


async def restore(url, snapshots):
    async with await nats.connect(url) as client:
        for about, data in snapshots:
            subject = f"$JS.API.STREAM.RESTORE.{about['config']['name']}"
            target = (await ask(client, subject, json.dumps(about).encode()))["deliver_subject"]
            for chunk in (*data, b""):
                await ask(client, target, chunk)


def test_the_embedded_store_is_stopped_and_copied(start_mediator, make_mediator):
    old = start_mediator(PUBLIC_URL="https://mediator.example")
    bob = Agent.enrolled(old)
    bob.update("did:example:alias", "add")
    bob.receive_mail("read", "one", "two")
    bob.ack(bob.fetch(1))
    waiting = bob.fetch()
    eventually(lambda: events(old.nats_url, "delivery.acknowledged"))
    log = events(old.nats_url)
    old.stop()
    run_from_page("tar --create", old.folder)

    new = make_mediator(PUBLIC_URL="https://mediator.example")
    (old.folder / "mediator-backup.tar.gz").rename(new.folder / "mediator-backup.tar.gz")
    run_from_page("tar --extract", new.folder)
    assert (new.data_dir / "keys.json").stat().st_mode & 0o077 == 0
    assert (new.folder / "mediator-backup.tar.gz").stat().st_mode & 0o077 == 0
    bob = bob.at(new.start())
    assert (new.did, bob.fetch()) == (old.did, waiting)
    assert events(new.nats_url)[: len(log)] == log
    assert bob.forward("did:example:alias", "three").status == 200
    assert bob.drain() == ["one", "two", "three"]


def nats_command(script, url, folder):
    """In a folder that is also its home, so that it finds no context of the user's."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "NATS_URL": url}
    subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, check=True)


@needs("nats")
@pytest.mark.cluster
def test_the_nats_commands_move_a_store_from_one_server_to_a_cluster(site, start_mediator, cleanup):
    take, put_back = re.findall(r"```sh\n(for .*?)```", PAGE, re.DOTALL)
    url = site.server().url
    node = start_mediator(NATS_URL=url)
    bob = Agent.enrolled(node)
    bob.receive_mail("read", "one", "two")
    bob.ack(bob.fetch(1))
    waiting = bob.fetch()
    nats_command(take, url, site.folder)
    nats_command(re.search("`(nats backup account)`", PAGE)[1] + " --force account", url, site.folder)
    assert len(list(site.folder.glob("account/mediator_*"))) == len(ORDER)

    servers = start_cluster(site.folder, cleanup)
    url = servers[0].url
    eventually(lambda: any("metadata leader" in (one.folder / "server.log").read_text() for one in servers))
    eventually(lambda: "error" not in api(url, "INFO"))
    # As the page says, a restore that broke off is cleared away and the loop is repeated.
    about = json.loads((site.folder / "backup" / "ATTEMPTS" / "backup.json").read_text())
    assert "deliver_subject" in api(url, "STREAM.RESTORE.mediator_ATTEMPTS", about)

    def restored():
        for name in api(url, "STREAM.NAMES")["streams"] or []:
            api(url, f"STREAM.DELETE.{name}")
        try:
            nats_command(put_back, url, site.folder)
        except subprocess.CalledProcessError:
            return False
        return True

    eventually(restored, 60)
    eventually(node.restart(NATS_URL=url).is_ready, 90)
    assert eventually(lambda: bob.request("messagepickup/3.0/status-request").status == 200)
    assert bob.fetch() == waiting
    assert {stream["config"]["num_replicas"] for stream in api(url, "STREAM.LIST")["streams"]} == {3}


async def test_the_oldest_server_refuses_a_snapshot_of_the_newest(site):
    url, oldest = site.server().url, site.server(debian_server("trixie")).url
    async with site.store(url) as store:
        if store.link.server_version < (2, 15):
            pytest.skip("needs nats-server 2.15")
    with pytest.raises(AssertionError, match="restore failed"):
        await restore(oldest, [await snapshot(url, "STATE")])


def test_the_page_names_every_stream(site):
    wanted = wanted_streams(Names("mediator"), site.settings("").limits)
    assert sorted(f"mediator_{role}" for role in ORDER) == sorted(stream.config["name"] for stream in wanted)


async def backed_up_while_busy(site, order):
    """Between any two snapshots a wallet enrols, mail arrives, and mail is acknowledged."""
    url, snapshots = site.server().url, []
    async with site.store(url, books=True) as store:
        quiet = await fill(store, EVE, b"one", b"two")
        untouched = await held(store, quiet)
        busy = await fill(store, BOB, *(b"early %d" % number for number in range(len(order))))
        await books_caught_up(store)
        for role in order:
            snapshots.append(await snapshot(url, role))
            await fill(store, f"did:example:{role}", b"for a new wallet")
            await fill(store, BOB, role.encode())
            (oldest,) = await store.pickup.fetch(busy, 1)
            await store.pickup.acknowledge(busy, [oldest.entry.id])
            if role not in {f"MAIL_{shard}" for shard in range(7)}:
                await books_caught_up(store)
    restored = site.server().url
    await restore(restored, snapshots)
    return restored, quiet, untouched, busy


async def assert_the_books_go_on(store):
    """New mail is logged from acceptance to its outcome, and what expires is removed."""
    mailbox = await fill(store, BOB, b"after the restore")
    recipient = await store.registry.recipient(store.registry.hash_name(BOB))
    await store.intake.accept(recipient, b"brief", expires=time.time() + 0.2)
    waiting = await held(store, mailbox)
    new = next(id for id, payload in waiting if payload == b"after the restore")
    await store.pickup.acknowledge(mailbox, [id for id, payload in waiting if payload != b"brief"])

    async def done():
        told = {event.kind for event in await all_events(store) if event.data.message == new}
        kinds = {"delivery.accepted", "delivery.delivered", "delivery.acknowledged"}
        return kinds <= told and await store.mailboxes.count(mailbox) == 0

    await until(done, 20)


async def test_snapshots_in_the_documented_order_restore_without_false_reports(site):
    url, quiet, untouched, busy = await backed_up_while_busy(site, ORDER)
    async with site.store(url, books=True) as store:
        await books_caught_up(store)
        assert await held(store, quiet) == untouched
        log = await all_events(store)
        assert [event for event in log if event.kind == "delivery.failed"] == []
        # All that had been accepted when the backup began is there, or is known to have been collected.
        early = [
            event.data.message for event in log if (event.kind, event.subject) == ("delivery.accepted", busy)
        ]
        collected = {event.data.message for event in log if event.kind == "delivery.acknowledged"}
        assert len(early) >= len(ORDER)
        assert set(early) <= collected | {id for id, _ in await held(store, busy)}
        for stream in store.mailboxes.shards:
            for subject in (await stream.state("mediator.mail.>")).subjects:
                assert await store.registry.account(subject.rpartition(".")[2])
        await assert_the_books_go_on(store)


@pytest.mark.parametrize("order", [sorted(ORDER), ORDER[::-1]], ids=["by-name", "reversed"])
async def test_snapshots_in_another_order_keep_the_mail_and_the_books_going(site, order):
    url, quiet, untouched, _ = await backed_up_while_busy(site, order)
    async with site.store(url, books=True) as store:
        await books_caught_up(store)
        assert await held(store, quiet) == untouched
        await assert_the_books_go_on(store)


async def test_an_ack_from_before_a_restore_deletes_no_other_mail(site):
    url, restored = site.server().url, site.server().url
    async with site.store(url) as store:
        mailbox = await fill(store, BOB)
        await restore(restored, [await snapshot(url, role) for role in ORDER])
        await fill(store, BOB, b"after the backup")
        ((late, _),) = await held(store, mailbox)
    async with site.store(restored) as store:
        await fill(store, BOB, b"given the same sequence")
        assert await store.pickup.acknowledge(mailbox, [late]) == []
        assert [payload for _, payload in await held(store, mailbox)] == [b"given the same sequence"]
