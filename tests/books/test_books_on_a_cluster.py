"""Lagging replicas and new leaders must not look like lost mail."""

import asyncio
from contextlib import suppress

import anyio
import pytest

from bridge.errors import StoreError
from support.books_tools import collect, failures, ids_in, keeping, send
from support.nats_server import start_cluster, url_of
from support.site import all_events, until

DIDS = [f"did:example:{number}" for number in range(6)]


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.timeout(400)
async def test_audits_find_nothing_while_servers_are_killed(site, cleanup, monkeypatch):
    # nats-py leaves a task's error unretrieved when a server dies under a write, which would fail the test.
    monkeypatch.setattr(asyncio.get_running_loop(), "call_exception_handler", lambda _: None)
    servers = start_cluster(site.folder, cleanup)
    url, rounds = url_of(servers), []

    async def busy(store, did):
        while not finished.is_set():
            with suppress(StoreError):
                await collect(store, await send(store, did, 3), 3)
                rounds.append(did)
            await anyio.sleep(0.05)

    async def some_rounds():
        wanted = len(rounds) + 30

        async def done():
            return len(rounds) >= wanted

        await until(done, 120)

    async with keeping(site, url) as store:
        finished, mailboxes = anyio.Event(), [await send(store, did, 2) for did in DIDS]
        async with anyio.create_task_group() as tasks:
            for did in DIDS:
                tasks.start_soon(busy, store, did)
            for server in servers:
                await some_rounds()
                server.kill()
                await some_rounds()
                server.start()
            await some_rounds()
            finished.set()

        async def settled():
            with suppress(StoreError):
                assert await failures(store, "lost") == []
                log = await all_events(store)
                accepted = {event.data.message for event in log if event.kind == "delivery.accepted"}
                acknowledged = {event.data.message for event in log if event.kind == "delivery.acknowledged"}
                assert len({event.id for event in log}) == len(log)
                return accepted - acknowledged == {id for box in mailboxes for id in await ids_in(store, box)}

        await until(settled, 120)
