"""Comparing the servers' copies of a stream, and replacing a leader that is *short*: it has lost records.

A replica that loses part of a file does not heal, is still called current, and can be elected. Followers answer no
reads. But a consumer counts what its own server holds, and a cluster places consumers at random. So consumers are made
until one has stood on each server.
"""

import asyncio
import math
import secrets
import time
from typing import TYPE_CHECKING

import anyio

from bridge import timing
from bridge.errors import Denied, Fault, Rejected, Unavailable

if TYPE_CHECKING:
    from bridge.link.streams import State, Stream

# How many consumers are made, at most, to get one on a given server. All miss it once in 3,000 times with three
# servers, and once in 90 with five.
PLACEMENTS = 20
# After this long a leader is examined again, if that was refused or it could not be made to step down.
_ASK_AGAIN_SECONDS = 30.0


class ShortReplica(Fault):
    """A server lacks records that another holds."""

    reason = "short_replica"


class Copies:
    def __init__(self, stream: "Stream") -> None:
        self._stream = stream
        self._comparing = asyncio.Lock()
        # The term that was last examined, the server to read during it, and until when that holds.
        self._verdict = ("", "", 0.0)

    async def fullest(self, state: "State") -> str | None:
        """The server to read from: the leader, or a fuller one if a short leader cannot be made to step down.

        Raises Unavailable if the leader has just stepped down.
        """
        if not state.term:
            return state.leader
        async with self._comparing:
            term, _, until = self._verdict
            if term != state.term or time.monotonic() > until:
                await self._examine(state)
            return self._verdict[1]

    async def _examine(self, state: "State") -> None:
        until = math.inf
        try:
            # Most often a follower holds no more than the leader, which shows without waiting for it to catch up.
            counts = await self._counts(state.up_to_date)
            if all(count > state.messages for count in counts.values()):
                if not (surplus := await self.surplus(state)):
                    raise Unavailable("no follower has caught up")
                # Every follower must hold more. A single one may only have lost its record of deletions.
                if min(surplus.values()) > 0:
                    await self.depose(state, max(surplus, key=surplus.__getitem__))
                    return
        except Denied:
            pass  # Without consumers the copies cannot be compared, so the leader is trusted.
        except Rejected:
            with self._stream.link.faults.worked_around("comparing a new leader's copy through consumers"):
                raise
            until = time.monotonic() + _ASK_AGAIN_SECONDS
        self._verdict = (state.term, state.leader or "", until)

    async def require_whole_leader(self) -> None:
        """Raises if the leader is short. Call it before concluding that a record does not exist.

        It costs requests only after a change of leader.
        """
        state = await self._stream.recent_state()
        if await self.fullest(state) != state.leader:
            raise self._still_leads(state)

    async def depose(self, state: "State", fuller: str) -> None:
        """Asks the leader to give way to a server that holds more. Raises Unavailable unless that is forbidden."""
        faults = self._stream.link.faults
        doing = f"comparing the replicas of {self._stream.name}"
        if (await self._stream.state()).term == state.term:
            try:
                await self._stream.call("STREAM.LEADER.STEPDOWN", {"placement": {"preferred": fuller}})
            except Denied:
                self._verdict = (state.term, fuller, time.monotonic() + _ASK_AGAIN_SECONDS)
                faults.report(doing, self._still_leads(state))
                return
            cure = f"{state.leader} is short, and has stepped down. Replace its copy as the runbook says"
            faults.report(doing, ShortReplica(cure))
        raise Unavailable("the stream is changing its leader")

    def _still_leads(self, state: "State") -> ShortReplica:
        return ShortReplica(
            f"{state.leader} is short and leads, and this NATS user may not ask it to step down. Run `nats stream "
            f"cluster step-down {self._stream.name}`, give the user what `mediator provision --permissions` "
            "prints, and replace that server's copy as the runbook says"
        )

    async def surplus(self, state: "State") -> dict[str, int]:
        """For each up-to-date follower, how many more records than the leader it holds. Negative if it holds fewer.

        Writes and deletions during the comparison can make a difference look smaller, but never larger.
        """
        await anyio.sleep(timing.FOLLOWER_LAG_SECONDS)
        counts, later = await self._counts(state.reachable), await self._stream.state()
        if later.term != state.term:
            raise Unavailable("the stream has changed its leader")
        written = later.last_seq - state.last_seq
        least, most = later.messages - written, state.messages + written
        return {
            server: count - min(max(count, least), most)
            for server, count in counts.items()
            if server in later.up_to_date
        }

    async def _counts(self, servers: tuple[str, ...]) -> dict[str, int]:
        counts: dict[str, int] = {}
        for _ in range(PLACEMENTS):
            if counts.keys() >= set(servers):
                break
            name = secrets.token_hex(8)
            info = await self._stream.put_consumer({"name": name, "ack_policy": "none"})
            await self._stream.drop_consumer(name)
            counts[info["cluster"]["leader"]] = info["num_pending"]
        if not counts.keys() >= set(servers):
            raise Unavailable("a replica could not be asked")
        return {server: counts[server] for server in servers}
