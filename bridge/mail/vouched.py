"""Which leaders the bookkeeper has found to hold all waiting mail.

A purge deletes a mailbox's mail up to a sequence, on every replica. Under a leader that has lost some, it would take
the others' good copies unseen. So an ack is a purge only if its page was read in a term that is vouched for.
"""

import anyio
import msgspec

from bridge import records
from bridge.link.connection import Link
from bridge.link.streams import State, Stream
from bridge.names import shard_of

_READ_SECONDS = 1.0


class _Checkpoint(msgspec.Struct):
    """The part of the bookkeeper's checkpoint that is needed here."""

    vouched: dict[int, str] = {}


class Vouched:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._terms: dict[int, str] = {}
        # Whether a stream has been seen to have replicas. Until then there is nothing to read.
        self._needed = anyio.Event()

    def covers(self, mailbox: str, state: State) -> bool:
        """`state` is that of the mailbox's stream."""
        if state.leader is None:
            return True
        self._needed.set()
        return self._terms.get(shard_of(mailbox)) == state.term

    async def run(self) -> None:
        await self._needed.wait()
        names = self._link.names
        stream = Stream(self._link, names.stream("STATE"))
        while True:
            terms = {}
            with self._link.faults.reported("reading which leaders are vouched for"):
                if stored := await stream.last(names.subject("state", "books")):
                    terms = records.decode(stored.data, _Checkpoint).vouched
            self._terms = terms
            await anyio.sleep(_READ_SECONDS)
