"""Running nodes are fed what a later version might write, and what is plain rubbish."""

import json
import time

import msgpack
import pytest

from bridge import records
from bridge.books.checkpoint import Checkpoint
from bridge.link.streams import Stream
from bridge.log.record import HEADER, RETRY_HEADER
from support.agent import Agent, labels
from support.books_tools import BOB, audited, collect, failures, send
from support.site import Site, all_events, logged, until
from support.waiting import eventually

CHECKPOINT = "mediator.state.books"
NEWS = {"added_later": [1, {"a": "b"}]}


def foreign_event(number, kind, **data):
    return {
        "specversion": "1.0",
        "id": f"later.{number}",
        "source": "urn:later",
        "type": kind,
        "time": "2030-01-01T00:00:00Z",
        "data": data,
    } | NEWS


async def feed_log(store):
    batch = [
        foreign_event(1, "mediator.delivery.moved.v1", message="?", to="elsewhere"),
        foreign_event(2, "mediator.delivery.failed.v1", reason="eaten", stream="other", count=2),
        foreign_event(3, "mediator.delivery.failed.v2", reason={"code": 7}),
        foreign_event(4, "mediator.delivery.failed.v1", reason="expired", message="later")
        | {"id": "later.outcome"},
        foreign_event(5, "mediator.mediation.granted.v1"),
    ]
    for data in (json.dumps(batch).encode(), b"\xff no JSON", b"[]"):
        await store.log.stream.append("mediator.events.delivery.failed", data)


async def feed_journal(store, mailbox):
    """Acknowledges the mailbox's oldest message, in a note with further fields and among unknown notes."""
    entry, now = (await store.mailboxes.listing(mailbox))[0], time.time()
    about = [[entry.id, entry.accepted, entry.size]]
    notes = [
        ["teleported", now, mailbox, [], 1, "a"],
        {"what": "another shape"},
        ["acknowledged", now, mailbox, [["no id", 0, 0]]],
        ["event", now, None, [], 1, "b", "not a subject >"],
        ["acknowledged", now, mailbox, about, 1, "c", None, {"by": "pigeon"} | NEWS, "further", "fields"],
        ["event", now, mailbox, [], 1, "d", "delivery.postponed", {"count": 2} | NEWS],
    ]
    for record in (b"\x07later", b"", records.VERSION + msgpack.packb(notes)):
        await store.journal.stream.append(store.journal.subject, record)
    await store.mailboxes.stream(mailbox).delete(entry.seq)


async def feed_mail(store, mailbox):
    now, name = time.time(), "0" * 32
    header = f"2 {int(now * 1e6)} {int(now * 1e3) + 600_000} 20 {name} k={store.keys.current} priority=high"
    payload = b'{"label": "later"}'
    for key, version in (("addition", header), ("unknown", "9 of another shape")):
        body = store.keys.seal({"payload": payload} | NEWS, f"{mailbox} {version}")
        headers = {HEADER: version, RETRY_HEADER: key, "Mediator-Later": "1"}
        await store.mailboxes.stream(mailbox).append(store.mailboxes.subject(mailbox), body, headers)


async def feed_account(store, mailbox):
    fields, revision = await store.records.read(f"account.{mailbox}", dict)
    await store.records.write(f"account.{mailbox}", fields | NEWS, revision)
    await store.records.stream.append(f"{store.records.root}account.{'f' * 16}", b"\x09later")


async def checkpoint_of(store):
    return msgpack.unpackb((await Stream(store.link, "mediator_STATE").last(CHECKPOINT)).data[1:])


async def write_checkpoint(store, record):
    await Stream(store.link, "mediator_STATE").append(CHECKPOINT, record)


@pytest.mark.logs_errors(
    "failed: (a record|a note|an event) (has|is of) an unknown",
    "failed: (a message has no usable header|a batch of events is not?( a)? JSON array)",
)
async def test_two_running_nodes_pass_over_what_they_do_not_know(start_nodes, nats_server, tmp_path, cleanup):
    url = nats_server.url
    nodes = start_nodes(2, url)
    bob = Agent.enrolled(nodes[0])
    bob.receive_mail("taken by a later version", "kept")

    async with Site(tmp_path, cleanup).store(url, public_url="http://127.0.0.1:1") as later:
        mailbox = (await logged(later, "delivery.accepted", 2))[0].subject
        await feed_account(later, mailbox)
        await feed_journal(later, mailbox)
        await feed_mail(later, mailbox)
        await feed_log(later)
        await later.link.tell("mediator.presence.report", b"\x09later")
        await write_checkpoint(later, records.encode(await checkpoint_of(later) | NEWS | {"holder": "gone"}))

        bob.forward(bob.did, "brief", expires_time=int(time.time()) + 2)
        await until(lambda: _has_expired(later, mailbox), 60)
        batch = bob.at(nodes[1]).fetch()
        assert labels(batch) == ["kept", "later"]
        bob.ack(batch)

        async def acknowledged():
            found = [
                event.data.by for event in await all_events(later) if event.kind == "delivery.acknowledged"
            ]
            return len(found) == 3 and found

        assert await until(acknowledged) == ["pigeon", "ack", "ack"]
        for node in nodes:
            eventually(lambda node=node: node.run("events").returncode == 0)
        log = await all_events(later)
        assert [event.data.count for event in log if event.kind == "delivery.postponed"] == [2]
        assert [event.data.reason for event in log if event.subject and event.data.reason] == ["expired"]
        assert not [event for event in log if event.data.reason == "lost"]
        assert (await later.records.read(f"account.{mailbox}", dict))[0].items() >= NEWS.items()
        checkpoint = await checkpoint_of(later)
        assert checkpoint["holder"] != "gone"
        assert checkpoint["added_later"] == NEWS["added_later"]

    output = "".join(node.log for node in nodes)
    for doing in ("reading the journal", "reading the log", "reading an account"):
        assert f"error bridge.link.faults: {doing} failed" in output


async def _has_expired(store, mailbox):
    return (await store.registry.account(mailbox, fresh=True)).expired == 1


@pytest.mark.parametrize("record", [b"\x07later", records.VERSION + b"\xc1"])
async def test_an_unreadable_checkpoint_is_reported_and_made_again(site, caplog, record):
    async with site.store(site.server().url, books=True) as store:
        await collect(store, await send(store, BOB, 5), 2)
        await audited(store)
        await write_checkpoint(store, record)

        async def made_again():
            return (await Stream(store.link, "mediator_STATE").last(CHECKPOINT)).data != record

        await until(made_again)
        assert await failures(store, "lost") == []
        checkpoint = records.decode(records.encode(await checkpoint_of(store)), Checkpoint)
        assert (checkpoint.totals["delivery.accepted"], sum(checkpoint.settled)) == (5, 2)
        assert store.link.faults.counts["unreadable"]
        assert "reading the checkpoint of the books failed" in caplog.text
