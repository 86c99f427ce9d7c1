"""NATS servers and a mediator's store, opened in this process the way `serve` opens it."""

import json
import re
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import anyio
import pytest

from bridge import records
from bridge.concurrency import background
from bridge.errors import SetupError
from bridge.link.starting import connected, patiently
from bridge.link.streams import Stream, call
from bridge.log.events import decode_batch
from mediator.config.settings import load_settings
from mediator.runtime.store_setup import embedded_server, keys_for, open_store
from support.nats_server import NatsServer, launch
from support.waiting import eventually

ROOT = Path(__file__).parents[2]


class Server(NatsServer):
    """An entry named `verbatim` is replaced by its text, as if that had been pasted into the file."""

    def start(self):
        text = json.dumps(self.config, indent=2)
        text = re.sub(r'"verbatim": (".*")', lambda found: json.loads(found[1]), text)
        (self.folder / "server.conf").write_text(text)
        self.process = launch(self.binary, self.folder / "server.conf")
        eventually(self._listening, every=0.01)
        return self

    @property
    def log(self):
        return (self.folder / "server.log").read_text()


class Site:
    def __init__(self, folder, cleanup: ExitStack):
        self.folder, self._cleanup, self._count = folder, cleanup, 0
        self.keys_file = folder / "keys.json"

    def server(self, binary=None, **config):
        self._count += 1
        server = Server(self.folder / f"nats-{self._count}", binary, **config)
        self._cleanup.callback(server.kill)
        return server.start()

    def settings(self, url, **given):
        places = {"data_dir": self.folder / "data", "keys_file": self.keys_file, "listen": "127.0.0.1:1"}
        return load_settings(**places | {"nats_url": url} | given)

    @asynccontextmanager
    async def link(self, url, **given):
        settings = self.settings(url, **given)
        async with embedded_server(settings) as own, connected(settings.nats_options(own)) as link:
            yield link

    @asynccontextmanager
    async def store(self, url, *, books=False, **given):
        settings = self.settings(url, **given)
        async with self.link(url, **given) as link:
            store = await open_store(settings, link, await keys_for(settings, link))
            async with store.running(), background(*[store.bookkeeper.run] * books):
                yield store

    async def carries_mail(self, url, **given):
        """Through every kind of stream: an account, mail, its ack, and the event of that."""
        async with self.store(url, books=True, **given) as store:
            mailbox = await fill(store, f"did:example:{store.link.node}", b"one", b"two", b"three")
            batch = await store.pickup.fetch(mailbox, 10)
            assert [mail.payload for mail in batch] == [b"one", b"two", b"three"]
            ids = [mail.entry.id for mail in batch]
            await store.pickup.acknowledge(mailbox, ids)
            assert await store.mailboxes.count(mailbox) == 0
            await logged(store, "delivery.acknowledged", 3, mailbox)

    async def refusal(self, url, seconds=20, **given):
        """Why the start fails. Well within the time for which a server that is still starting is awaited."""
        with pytest.raises(SetupError) as caught, anyio.fail_after(seconds):
            async with self.store(url, **given):
                pass
        return str(caught.value)


def debian_server(release):
    binary = ROOT / ".venv" / "debian-nats" / release / "nats-server"
    if not binary.exists():
        pytest.skip(f"run .ci/debian-nats {release} first")
    return str(binary)


def account(jetstream="enabled", **more):
    """A server's configuration, with one account that needs no credentials."""
    return {"accounts": {"A": {"jetstream": jetstream, "users": [{"user": "a"}]} | more}, "no_auth_user": "a"}


async def fill(store, did, *payloads):
    recipient, _ = await store.registry.enrol(store.registry.hash_name(did), "")
    for payload in payloads:
        await store.intake.accept(recipient, payload)
    return recipient.mailbox


async def held(store, mailbox):
    """Ids and payloads, oldest first."""
    return [(mail.entry.id, mail.payload) for mail in await store.pickup.fetch(mailbox, 1000, None, 2**24)]


async def all_events(store):
    found, seq = [], 0
    while stored := await store.log.stream.next(store.log.all_subjects, seq + 1):
        found, seq = found + decode_batch(stored.data), stored.seq
    return found


async def until(condition, seconds=30):
    with anyio.fail_after(seconds):
        while not (result := await condition()):  # noqa: ASYNC110
            await anyio.sleep(0.05)
    return result


async def logged(store, kind, count, mailbox=None):
    """The events of this kind, once there are this many."""

    async def enough():
        found = [e for e in await all_events(store) if e.kind == kind and mailbox in (None, e.subject)]
        return len(found) >= count and found

    return await until(enough)


async def books_caught_up(store):
    """Returns when the bookkeeper has compared the streams with the log, and saved how far it has come."""

    async def saved():
        shift, end = store.bookkeeper.shift, (await store.journal.stream.state()).last_seq
        return (
            shift
            and shift.ready
            and shift.checkpoint.journal == end
            and await _checkpoint_stored(store, shift)
        )

    await until(saved)


async def _checkpoint_stored(store, shift):
    names = store.link.names
    stored = await Stream(store.link, names.stream("STATE")).last(names.subject("state", "books"))
    return stored.data == records.encode(shift.checkpoint)


async def streams_of(link):
    # A cluster holds the list back for seconds while a stream has no leader.
    listed = await patiently(lambda: call(link, "STREAM.LIST"))
    return {stream["config"]["name"]: stream for stream in listed["streams"] or ()}


async def change_stream(link, name, **changes):
    config = (await call(link, f"STREAM.INFO.{name}"))["config"]
    await call(link, f"STREAM.UPDATE.{name}", config | changes)
