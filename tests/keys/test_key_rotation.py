"""Replacing leaked keys while two nodes serve, each from a key file of its own."""

import json
import shutil

import pytest

from support.agent import MEDIATION, PICKUP, Agent, labels
from support.jetstream import events
from support.waiting import eventually


def generations(node):
    listed = node.run("keys", "list", "--json")
    assert listed.returncode == 0, listed.stderr
    return {row.pop("generation"): row for row in json.loads(listed.stdout)["generations"]}


def did_of(node):
    return node.get("/did")[1]


@pytest.mark.slow
def test_keys_are_rotated_without_downtime_and_then_retired(nats_server, make_mediator):
    shared = {"NATS_URL": nats_server.url, "PUBLIC_URL": "http://127.0.0.1:1"}
    a, b = make_mediator(**shared).start(), make_mediator(**shared)
    b.data_dir.mkdir()
    shutil.copy(a.data_dir / "keys.json", b.data_dir)
    leaked, old_did = (a.data_dir / "keys.json").read_bytes(), b.start().did
    stayer, mover = Agent.enrolled(a), Agent.enrolled(a)
    stayer.update("did:example:alias", "add")
    stayer.receive_mail("under the old key")
    assert "Nothing was changed" in a.run("keys", "rotate", stdin="n\n").stderr
    assert (a.data_dir / "keys.json").read_bytes() == leaked

    # Until the other node has the file, nothing is sealed with the new key.
    assert "1 running process lacks it" in a.run("keys", "rotate", "--yes").stdout
    stayer.receive_mail("meanwhile")
    assert (did_of(a), labels(stayer.at(b).fetch())) == (old_did, ["under the old key", "meanwhile"])
    shutil.copy(a.data_dir / "keys.json", b.data_dir)
    eventually(lambda: old_did != did_of(a) == did_of(b))
    new_did = did_of(a)

    newcomer = Agent.enrolled(b, mediator_did=new_did)
    assert "mediator-rotated" not in newcomer.request(PICKUP + "status-request").headers
    assert stayer.request(PICKUP + "status-request").headers["mediator-rotated"] == "true"
    assert stayer.at(b).forward("did:example:alias", "under the new key").status == 200
    assert stayer.count() == 3
    mover = Agent(a, mover.identity, new_did)
    assert mover.count() == 0

    eventually(lambda: "is now sealed with generation 2" in a.log + b.log, 60)
    first, second = generations(a).values()
    assert (first["state"], first["accounts"], first["records"], first["messages"]) == ("earlier", 1, 0, 2)
    assert (second["state"], second["accounts"], second["messages"]) == ("current", 2, 1)
    assert first["last_used"] and second["last_used"] and second["records"]

    declined = a.run("keys", "retire")
    assert "still write to it: 1." in declined.stdout and "since it seals them: 2." in declined.stdout
    assert (declined.returncode, stayer.count()) == (1, 3)
    assert a.run("keys", "retire", "--yes").returncode == 0
    # The other node's file still has the old keys, and they are retired there too.
    for node in (a, b):
        eventually(lambda node=node: stayer.at(node).request(PICKUP + "status-request").status == 400)
    moved = Agent(b, stayer.identity, new_did)
    assert moved.ask(MEDIATION + "recipient-query").body["dids"] == [{"recipient_did": "did:example:alias"}]
    assert moved.drain() == ["under the new key"]
    eventually(lambda: len(events(nats_server.url, "delivery.failed", reason="purged")) == 2)

    b.stop()
    (b.data_dir / "keys.json").write_bytes(leaked)
    assert "lacks generation 2" in b.run("serve").stderr
