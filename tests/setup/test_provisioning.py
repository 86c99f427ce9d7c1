"""Limits change only in ways that lose no mail unseen."""

import signal
import subprocess
import sys
import time

import anyio
import psutil
import pytest

from bridge.concurrency import background
from bridge.errors import MailboxFull, Rejected, SetupError, StoreError
from bridge.link.streams import call
from bridge.names import shard_of
from bridge.setup.provisioning import provision
from bridge.setup.stream_admin import CLOSED
from mediator.config.settings import DAY, GIB, KIB, MIB
from mediator.keys.key_file import load_keys
from mediator.runtime.provision_plan import apply_plan, make_plan
from support.agent import Agent, labels
from support.jetstream import events
from support.node import clean_environment
from support.site import all_events, books_caught_up, change_stream, fill, held, logged, streams_of
from support.waiting import eventually

BOB = "did:example:bob"
# A shard of 128 KiB, which holds twelve messages of 10,000 bytes.
SMALL = {"store_max_bytes": MIB, "envelope_max_bytes": 16 * KIB}


@pytest.fixture
def url(site):
    return site.server().url


def numbered(count, size=10):
    return [str(number).encode().ljust(size, b".") for number in range(count)]


async def configs(link):
    return {name: stream["config"] for name, stream in (await streams_of(link)).items()}


async def tighten(site, url, **lower):
    async with site.link(url) as link:
        settings = site.settings(url, **lower)
        plan = await make_plan(settings, link)
        removed, _ = await apply_plan(settings, link, plan, plan.excess)
        assert removed == len(plan.excess.entries)
        return plan.excess


async def assert_purged(site, url, mailbox, gone, kept, **lower):
    async with site.store(url, books=True, **lower) as store:
        assert await held(store, mailbox) == kept
        await books_caught_up(store)
        failed = await logged(store, "delivery.failed", len(gone))
        assert sorted((e.data.message, e.data.reason) for e in failed) == [(id, "purged") for id, _ in gone]


async def test_a_node_with_lower_limits_starts_warns_and_keeps_to_the_stores(site, url, caplog):
    async with site.store(url) as store:
        before = await configs(store.link)
        for lower in (
            {"retention_days": 13.9},
            {"store_max_bytes": GIB},
            {"registry_max_bytes": 100 * MIB},
            {"events_retention_days": 29},
            {"events_max_bytes": 100 * MIB},
        ):
            caplog.clear()
            async with site.store(url, **lower) as other:
                assert other.limits == store.limits
            (warning,) = caplog.messages
            assert warning.startswith(f"{next(iter(lower)).upper()}: lower")
            assert "mediator provision" in warning
        async with site.store(url, envelope_max_bytes=64 * KIB):
            assert await configs(store.link) == before


async def test_serve_raises_limits(site, url):
    low = {"retention_days": 1, "mailbox_max_messages": 2, "store_max_bytes": GIB, "events_max_bytes": MIB}
    async with site.store(url, envelope_max_bytes=16 * KIB, registry_max_bytes=MIB, **low) as store:
        mailbox = await fill(store, BOB, *numbered(2))
    async with site.store(url) as store, site.store(site.server().url) as fresh:
        assert await configs(store.link) == await configs(fresh.link)
        await fill(store, BOB, b"x" * 500_000)
        assert [payload for _, payload in await held(store, mailbox)] == [*numbered(2), b"x" * 500_000]


@pytest.mark.parametrize(
    ("stream", "changes", "cause"),
    [
        ("MAIL_3", {"discard": "old", "discard_new_per_subject": False}, "discard is old"),
        ("MAIL_3", {"discard_new_per_subject": False}, "discard_new_per_subject is False"),
        ("MAIL_3", {"storage": "memory", "max_bytes": MIB}, "storage is memory"),
        ("MAIL_3", {"retention": "interest"}, "retention is interest"),
        ("MAIL_3", {"deny_delete": True}, "deny_delete is set"),
        ("REGISTRY", {"max_age": DAY * 10**9}, "max_age is"),
        ("JOURNAL", {"consumer_limits": {"inactive_threshold": 10**9}}, "consumer_limits is set"),
    ],
)
async def test_a_stream_that_would_lose_mail_is_refused(site, url, stream, changes, cause):
    name = f"mediator_{stream}"
    async with site.store(url) as store:
        config = (await configs(store.link))[name]
        await call(store.link, f"STREAM.DELETE.{name}")
        await call(store.link, f"STREAM.CREATE.{name}", config | changes)
        refusal = await site.refusal(url)
        assert name in refusal
        assert cause in refusal
        with pytest.raises(SetupError, match=cause):
            await make_plan(site.settings(url), store.link)


async def test_a_lost_stream_is_replaced_only_by_consent(site, url):
    settings = site.settings(url)
    async with site.store(url) as store:
        await fill(store, BOB)
        await call(store.link, "STREAM.DELETE.mediator_MAIL_5")
        with pytest.raises(Rejected, match=r"has lost mediator_MAIL_5\. Restore it"):
            await provision(store.link, load_keys(site.keys_file).store, settings.limits)
        plan = await make_plan(settings, store.link)
        assert (plan.lost, plan.needs_consent) == (["mediator_MAIL_5"], True)
        await apply_plan(settings, store.link, plan, plan.excess)
    await site.carries_mail(url)


async def test_a_lower_count_refuses_more_and_removes_nothing(site, url):
    async with site.store(url) as store:
        mailbox = await fill(store, BOB, *numbered(10))
        before = await held(store, mailbox)
    async with site.store(url, mailbox_max_messages=4) as store:
        assert not (await make_plan(site.settings(url, mailbox_max_messages=4), store.link)).needs_consent
        with pytest.raises(MailboxFull):
            await fill(store, BOB, b"more")
        assert await held(store, mailbox) == before


async def test_a_shorter_retention(site, url, monkeypatch):
    async with site.store(url) as store:
        with monkeypatch.context() as patch:
            two_days_ago = time.time() - 2 * DAY
            patch.setattr(store.link.clock, "now", lambda: two_days_ago)
            mailbox = await fill(store, BOB, *numbered(3))
        await fill(store, BOB, b"recent")
        before = await held(store, mailbox)
    shown = await tighten(site, url, retention_days=1)
    assert (len(shown.too_old), shown.shortened) == (3, 1)
    await assert_purged(site, url, mailbox, before[:3], before[3:], retention_days=1)


@pytest.mark.parametrize(("spare", "removed"), [(0, 4), (-1, 5)])
async def test_fewer_bytes_remove_exactly_what_jetstream_would(site, url, spare, removed):
    async with site.store(url) as store:
        mailbox = await fill(store, BOB, *numbered(20, 10_000))
        before = await held(store, mailbox)
        each = (await store.mailboxes.shards[shard_of(mailbox)].state()).bytes // 20
    lower = {"store_max_bytes": 8 * (16 * each + spare), "envelope_max_bytes": 16 * KIB}
    assert len((await tighten(site, url, **lower)).over_bytes) == removed
    await assert_purged(site, url, mailbox, before[:removed], before[removed:], **lower)


async def test_a_registry_limit_that_would_delete_accounts_is_refused(site, url):
    async with site.store(url) as store:
        for number in range(3):
            await store.link.request(f"mediator.registry.filler.{number}", bytes(400_000))
        with pytest.raises(SetupError, match="REGISTRY_MAX_BYTES: accounts take"):
            await make_plan(site.settings(url, registry_max_bytes=MIB), store.link)


async def test_no_more_is_removed_than_was_shown(site, url):
    settings = site.settings(url, **SMALL)
    async with site.store(url) as store:
        mailbox = await fill(store, BOB, *numbered(14, 10_000))
        plan, before = await make_plan(settings, store.link), await configs(store.link)
        await fill(store, BOB, b"m" * 10_000)
        with pytest.raises(SetupError, match="More mail would be removed now"):
            await apply_plan(settings, store.link, plan, plan.excess)
        assert (await store.mailboxes.count(mailbox), await configs(store.link)) == (15, before)


async def test_mail_that_arrives_meanwhile_pushes_none_out_unseen(site, url):
    accepted = 0

    async def keep_sending():
        nonlocal accepted
        for number in range(20_000):
            try:
                await store.intake.accept(recipient, (b"meanwhile %d" % number).ljust(10_000, b"."))
                accepted += 1
            except StoreError:
                await anyio.sleep(0.001)

    settings = site.settings(url, **SMALL)
    async with site.store(url) as store:
        mailbox = await fill(store, BOB, *numbered(20, 10_000))
        recipient = await store.registry.recipient(store.registry.hash_name(BOB))
        async with background(keep_sending):
            removed, _ = await apply_plan(settings, store.link, await make_plan(settings, store.link), None)
    async with site.store(url, books=True, **SMALL) as store:
        await books_caught_up(store)
        assert (removed, await store.mailboxes.count(mailbox)) == (20 + accepted - 12, 12)
        failed = [event for event in await all_events(store) if event.kind == "delivery.failed"]
        assert [event.data.reason for event in failed] == ["purged"] * removed


async def test_streams_that_a_killed_provision_left_closed_open_at_the_next_start(site, url):
    async with site.store(url) as store:
        for stream in store.mailboxes.shards:
            await change_stream(store.link, stream.name, max_msg_size=CLOSED)
        with pytest.raises(Rejected):
            await fill(store, BOB, b"one")
    await site.carries_mail(url)


@pytest.mark.long
def test_the_command_asks_beside_a_running_mediator_and_works_alone(start_mediator):
    node = start_mediator()
    bob = Agent.enrolled(node)
    bob.receive_mail(*"abcde", size=40_000)
    smaller = {"STORE_MAX_BYTES": "1MiB", "ENVELOPE_MAX_BYTES": "64KiB"}
    for answer in ("n\n", ""):
        declined = node.run("provision", stdin=answer, **smaller)
        assert "Would remove 2 messages (78.1 KiB) from 1 mailboxes" in declined.stdout
        assert (declined.returncode, "Nothing was changed" in declined.stderr, bob.count()) == (1, True, 5)

    agreed = node.run("provision", stdin="y\n", **smaller)
    assert (agreed.returncode, "Removed 2 messages" in agreed.stdout) == (0, True), agreed.stderr
    assert labels(bob.fetch()) == list("cde")

    node.stop()
    assert node.run("provision", "--yes", RETENTION_DAYS=1, **smaller).returncode == 0
    node.restart(RETENTION_DAYS=1, **smaller)
    eventually(lambda: len(events(node.nats_url, "delivery.failed", reason="purged")) == 2)
    assert (bob.drain(), "lower than" in node.log) == (list("cde"), False)


async def test_ctrl_c_at_the_question_changes_nothing(site, url):
    async with site.store(url) as store:
        before = await configs(store.link)
    given = {"NATS_URL": url, "KEYS_FILE": str(site.keys_file), "RETENTION_DAYS": "1"}
    with subprocess.Popen(
        [sys.executable, "-m", "mediator", "provision"],
        cwd=site.folder,
        env=clean_environment() | given,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # A shell that started the tests in the background has had them ignore it.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        shown = b""
        while b"Apply?" not in shown:
            shown += (more := command.stdout.read1())
            assert more, shown
        # Python misses a signal that comes in the instant before it begins to read.
        eventually(lambda: psutil.Process(command.pid).status() == psutil.STATUS_SLEEPING)
        command.send_signal(signal.SIGINT)
        assert command.wait(30) != 0
    async with site.link(url) as link:
        assert await configs(link) == before
