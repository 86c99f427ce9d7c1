"""Everything that clients share, and how much of it one address may take.

The code takes its caps from here, and the table in docs/limits.md is generated from `shared_things`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from bridge.limits import HANDSHAKES_BYTES
from bridge.log import journal
from bridge.room import CROWDED, part_of
from mediator.config.settings import MIB, Settings
from mediator.config.types import size
from mediator.didcomm import limits


class Cap(NamedTuple):
    whole: int
    # One address's, unless it is exempt or rate limits are off.
    part: int

    @classmethod
    def of(cls, whole: int, fraction: float) -> "Cap":
        return cls(max(1, whole), max(1, int(whole * fraction)))


# After each second of work for an address, its further work waits this long.
PAUSE_SECONDS = 1
LARGE_ENVELOPES_AT_ONCE = 4
# For bodies, and as much again for frames.
BYTES_IN = Cap.of(256 * MIB, 1 / 2)
BYTES_OUT = Cap.of(256 * MIB, 1 / 4)
# While mail waits for room, a connection that takes no byte for this long is cut off.
UNREAD_SECONDS = 3
REPLY_BYTES = Cap.of(64 * MIB, 1 / 16)
# More than one address's part, because anyone can have replies posted to another agent's host.
REPLY_BYTES_PER_HOST = 2 * REPLY_BYTES.part
POSTS_AT_ONCE = 3072
PUSHES_AT_ONCE = 128


def requests(settings: Settings) -> Cap:
    return Cap.of(settings.max_requests, 1 / 2)


def frames(settings: Settings) -> Cap:
    return Cap.of(settings.max_requests // 4, 1 / 2)


def http_connections(settings: Settings) -> int:
    return 4 * settings.max_requests


def connections(whole: int) -> Cap:
    return Cap.of(whole, 3 / 4)


def sockets(whole: int) -> Cap:
    return Cap.of(whole, 1 / 2)


@dataclass(frozen=True, slots=True)
class Row:
    what: str
    size: str
    part: str
    refusal: str
    # Without `mediator.` in front, and the value of its label if one stands for this row.
    metric: str
    label: str = ""


def _store(what: str, setting: str, capacity: int) -> Row:
    used = int(capacity * CROWDED)
    part = f"{part_of(capacity, used) / (capacity - used):.1%} of what is free"
    return Row(what, f"`{setting}`" if setting else size(capacity), part, "429", "refusals", "store_full")


def shared_things(settings: Settings) -> dict[str, Row]:
    handled, queued, websockets = requests(settings), frames(settings), sockets(settings.max_sockets)
    wires = connections(settings.max_sockets + http_connections(settings))
    # fmt: off
    return {
        "time": Row(
            "Time", "One core", f"{1 / (1 + PAUSE_SECONDS):.0%}", "Waits", "request.duration"),
        "requests": Row(
            "Envelopes", f"`MAX_REQUESTS`: {handled.whole:,}",
            f"{handled.part:,}; {LARGE_ENVELOPES_AT_ONCE} large ones", "503", "refusals", "busy"),
        "frames": Row(
            "Small frames", f"{queued.whole:,}", f"{queued.part:,}", "Waits", "request.duration"),
        "bytes_in": Row(
            "Large bodies; large frames", f"{size(BYTES_IN.whole)} each", size(BYTES_IN.part),
            "503; close 1013", "refusals", "busy"),
        "bytes_out": Row(
            "Bytes going out", size(BYTES_OUT.whole), size(BYTES_OUT.part),
            "Smaller batches; waits; 503", "refusals", "busy"),
        "connections": Row(
            "Connections", f"{wires.whole:,}", f"{wires.part:,}", "503", "refusals", "busy"),
        "sockets": Row(
            "WebSockets", f"`MAX_SOCKETS`: {websockets.whole:,}", f"{websockets.part:,}",
            "Close 1013", "sockets.closed", "over_limit"),
        "handshakes": _store("v1 handshakes", "", HANDSHAKES_BYTES),
        "registry": _store("Registry", "REGISTRY_MAX_BYTES", settings.registry_max_bytes),
        "mail": _store("Mail", "STORE_MAX_BYTES", settings.store_max_bytes),
        "log": Row(
            "Log", "`EVENTS_MAX_BYTES`",
            f"Its rates; {journal.REPEATS_PER_SECOND:,} redeliveries a second, shared",
            "Oldest dropped", "events"),
        "replies": Row(
            "Posted replies", size(REPLY_BYTES.whole), size(REPLY_BYTES.part), "Dropped",
            "endpoint.posts", "dropped"),
        "posts": Row(
            "Posts of mail", f"{POSTS_AT_ONCE:,}",
            "One per account",
            "Waits", "endpoint.posts"),
        "pushes": Row(
            "Pushes", f"{PUSHES_AT_ONCE}", "One per account",
            "Waits", "pushes"),
        "lookups": Row(
            "did:web fetches", f"{limits.WEB_MAX_CONCURRENT_FETCHES}", f"{limits.WEB_MAX_FETCHES_PER_ASKER}",
            "503", "refusals", "unavailable"),
        "documents": Row(
            "Cached documents", size(limits.DOCUMENT_CACHE_BYTES + limits.WEB_CACHE_BYTES), "Any",
            "Resolved again", "request.duration"),
    }
    # fmt: on
