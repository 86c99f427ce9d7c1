"""A record that a wrong clock wrote, or that has just been replaced, holds nothing back."""

import time
from contextlib import asynccontextmanager

import anyio
import pytest

from bridge.concurrency import background
from bridge.log.last_attempts import FailedPost, PushAttempt, failed_posts, push_attempts
from mediator.outbound.parts import DEVICE, ENDPOINT, Device, Endpoint
from mediator.outbound.service import outbound
from mediator.telemetry.instruments import Instruments
from support.fcm import error
from support.site import Site, fill, logged, until

pytestmark = pytest.mark.anyio
BOB, DAY = "did:example:bob", 86_400


@pytest.fixture
def site(tmp_path, cleanup):
    return Site(tmp_path, cleanup)


@pytest.fixture
async def store(site):
    async with site.store(site.server().url, books=True) as store:
        yield store


@asynccontextmanager
async def dialling(site, store, **env):
    settings = site.settings(
        store.link.options.urls[0], **{name.lower(): value for name, value in env.items()}
    )
    async with outbound(settings, store, Instruments(store.link.clock)) as service, background(service.run):
        yield


async def with_part(store, kind, part):
    mailbox = await fill(store, BOB)
    await store.registry.set_part(mailbox, kind, type(part), lambda _: part)
    return mailbox


async def seen(look):
    return await until(lambda: anyio.to_thread.run_sync(look), 20)


@pytest.mark.parametrize("retrying", [False, True])
async def test_a_push_in_the_future_silences_none(site, store, fcm, retrying):
    mailbox, then = await with_part(store, DEVICE, Device("fcm", "phone")), time.time() + DAY
    attempt = (
        PushAttempt(then, "retried", next_try=then) if retrying else PushAttempt(then, "sent", pushed_at=then)
    )
    await push_attempts(store.link).write(mailbox, attempt)
    async with dialling(site, store, **fcm.settings):
        await fill(store, BOB, b"one")
        await seen(lambda: fcm.to("phone"))


async def test_a_wait_that_began_in_the_future_holds_no_post_back(site, store, web_server):
    posts, then = [], time.time() + DAY
    agent = web_server(lambda request: posts.append(request.body) or 200)
    mailbox = await with_part(store, ENDPOINT, Endpoint(agent.url))
    await failed_posts(store.link).write(mailbox, FailedPost(then, "busy", 429, 1, then + 1, then + 1))
    await fill(store, BOB, b"{}")
    async with dialling(site, store, outbound_allow="127.0.0.1"):
        assert await seen(lambda: posts) == [b"{}"]


async def test_mail_from_the_future_wakes_a_wallet_whose_socket_is_open(site, store, fcm, monkeypatch):
    mailbox = await with_part(store, DEVICE, Device("fcm", "phone"))
    owner = await store.registry.recipient(store.registry.hash_name(BOB))
    async with (
        store.live.feed(owner, backlog=False, repeat=False),
        dialling(site, store, **fcm.settings),
        site.store(store.link.options.urls[0]) as ahead,
    ):
        await seen(lambda: store.bookkeeper.is_ready)
        with monkeypatch.context() as patch:
            patch.setattr(ahead.link.clock, "now", lambda: time.time() + DAY)
            await ahead.intake.accept(owner, b"one")
        await logged(store, "delivery.waiting", 1, mailbox)
        await seen(lambda: fcm.to("phone"))


async def test_a_token_that_is_registered_as_a_dead_one_is_dropped_survives(site, store, fcm, monkeypatch):
    mailbox, new = await with_part(store, DEVICE, Device("fcm", "dead")), Device("fcm", "new")
    fcm.answers["dead"] = [error(404, "UNREGISTERED")]
    drop, dropped = store.registry.drop_part, anyio.Event()

    async def overtaken(*args):
        await store.registry.set_part(mailbox, DEVICE, Device, lambda _: new)
        await drop(*args)
        dropped.set()

    monkeypatch.setattr(store.registry, "drop_part", overtaken)
    async with dialling(site, store, **fcm.settings):
        await fill(store, BOB, b"one")
        await seen(dropped.is_set)
    assert await store.registry.part(mailbox, DEVICE, Device) == new
