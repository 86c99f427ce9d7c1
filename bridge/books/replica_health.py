"""Naming the replicas that are offline, behind or short, for `mediator doctor` and the metrics."""

from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

import anyio

from bridge import timing
from bridge.books.checkpoint import books_duty
from bridge.concurrency import each
from bridge.errors import Denied, Unavailable
from bridge.link.connection import Link
from bridge.link.consumers import Consumer
from bridge.link.streams import State, Stream
from bridge.mail.writes import vital_streams

_WATCH_SECONDS = 60.0

Trouble = Literal["offline", "behind", "short"]


class Unwell(NamedTuple):
    server: str
    trouble: Trouble
    stream: str


async def unwell_replicas(link: Link) -> list[Unwell]:
    checkpoint = await books_duty(link).read()
    found = await each(partial(_examine, checkpoint.lacking if checkpoint else {}), vital_streams(link))
    return sorted(unwell for of_stream in found for unwell in of_stream)


async def _examine(lacking: dict[str, int], stream: Stream) -> list[Unwell]:
    state = await stream.state()
    if state.leader is None:
        return []
    if behind := _behind(state):
        # NATS calls a follower behind for a single write that is under way, so it gets time to catch up.
        await anyio.sleep(timing.FOLLOWER_LAG_SECONDS)
        behind &= _behind(state := await stream.state())
    short: set[str] = set()
    # Another check of `doctor` names a missing permission. A consumer that lands on an offline server never answers.
    with suppress(Denied, *[Unavailable] * bool(state.offline)):
        short = {server for server in state.up_to_date if await _lacks(stream, server, lacking)}
        copies = {state.leader or "": 0, **await stream.copies.surplus(state)}
        # Damage can also bring back what was deleted. Whichever way it differs, the odd copy is the one to replace.
        usual = sorted(copies.values())[len(copies) // 2]
        short |= {server for server, surplus in copies.items() if surplus != usual}
    troubles: dict[Trouble, set[str]] = {"offline": set(state.offline), "behind": behind, "short": short}
    return [Unwell(server, trouble, stream.name) for trouble, names in troubles.items() for server in names]


def _behind(state: State) -> set[str]:
    return set(state.reachable) - set(state.up_to_date)


async def _lacks(stream: Stream, server: str, lacking: dict[str, int]) -> bool:
    """Whether the server still lacks the waiting message that the audit missed there."""
    if not (seq := lacking.get(f"{stream.name} {server}")):
        return False
    consumer = await Consumer.create_on(server, stream, "", seq, headers_only=True)
    held = [pulled.seq for pulled in await consumer.pull(1)]
    await consumer.close()
    return held != [seq] and await stream.at(seq) is not None


class ReplicaWatch:
    def __init__(self, link: Link) -> None:
        self.unwell: list[Unwell] = []
        self._link = link

    async def run(self) -> None:
        while True:
            with self._link.faults.reported("examining the replicas"):
                self.unwell = await unwell_replicas(self._link)
            await anyio.sleep(_WATCH_SECONDS)
