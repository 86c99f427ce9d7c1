"""Damaging one server's copy of a stream, choosing who leads, and the runbook's cure."""

import shutil

from support.waiting import eventually

from . import disks
from .system import ask


def name_of(server):
    return server.config["server_name"]


def damage(server, stream, how, message):
    """The server must be stopped. `message` is a place in the stream's newest block."""
    block = disks.blocks(server.store_dir, stream)[-1]
    # Past the message's sequence number: with that one too high, nats-server may never finish starting.
    offsets = disks.message_offsets(block)
    how(block, offsets[max(message, -len(offsets))] + 100)


def group_of(server, stream):
    return ask(server, f"STREAM.INFO.{stream}", seconds=0.5).get("cluster", {})


def caught_up(server, stream):
    group = group_of(server, stream)
    return group.get("leader") and all(peer["current"] for peer in group["replicas"])


def make_leader(server, stream):
    def leads():
        if group_of(server, stream).get("leader") != name_of(server):
            wish = {"placement": {"preferred": name_of(server)}}
            ask(server, f"STREAM.LEADER.STEPDOWN.{stream}", wish, seconds=0.5)
        return group_of(server, stream).get("leader") == name_of(server)

    eventually(lambda: caught_up(server, stream), 90, 0.1)
    eventually(leads, 90, 0.1)


def cure(server, streams):
    server.stop()
    shutil.rmtree(server.store_dir)
    server.start()
    eventually(lambda: all(caught_up(server, stream) for stream in streams), 90, 0.1)
