"""Reading a stream onwards from a position, without gaps, although a replica may lag or the store may be restored."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Self

import anyio

from bridge import timing
from bridge.concurrency import to_next_beat
from bridge.errors import Rejected, StoreError
from bridge.link.consumers import Consumer
from bridge.link.streams import STREAM_NOT_FOUND, State, Stored, Stream

# The header in which a consumer of headers tells the size of the body that it leaves out.
BODY_SIZE = "Nats-Msg-Size"
_RETRY_SECONDS = 0.5
# After a consumer was refused: when one is asked for again, and how often the leader is asked for news until then.
_ASK_AGAIN_SECONDS = 2.0
_POLL_SECONDS = 0.25


class WentBack(StoreError):
    """The stream ends before the place to which it had been read, and will issue those sequences again."""

    def __init__(self, stream: str, end: int) -> None:
        super().__init__(f"{stream} ends before the place to which it had been read")
        self.end = end


class Tail:
    """A reader that keeps its position in a stream.

    Its first read, and the first on each new connection, raise WentBack if the stream ends before the position. The
    position then moves to that end. `on_break` is called before the first read on a new connection: NATS may have come
    back with different messages, even if the stream is as long as it was. `page_bytes` limits one read through a
    consumer.
    """

    def __init__(
        self,
        stream: Stream,
        subject: str,
        position: int = 0,
        *,
        headers_only: bool = False,
        on_break: Callable[[], object] = lambda: None,
        page_bytes: int = 0,
    ) -> None:
        self.stream = stream
        self.position = position
        self._subject = subject
        self._headers_only = headers_only
        self._on_break = on_break
        self._page_bytes = page_bytes
        self._consumer: Consumer | None = None
        self._pulled_at = self._refused_until = 0.0
        # The connection on which the last read was made. 0 before the first.
        self._session = 0

    @property
    def is_unbroken(self) -> bool:
        """Whether the connection is still that of the last read."""
        return self._session == self.stream.link.session

    async def end(self) -> int:
        """The leader's last sequence. Raises WentBack if that is before the position."""
        return (await self.state()).last_seq

    async def state(self) -> State:
        """The leader's state. Raises WentBack as `end` does."""
        session, position, state = self.stream.link.session, self.position, await self.stream.state()
        if state.last_seq < position and state.leader:
            # The position may come from a follower that was ahead of the leader, so let the leader catch up.
            await anyio.sleep(timing.LEADER_LAG_SECONDS)
            state = await self.stream.state()
            if state.last_seq < position:
                await self.stream.copies.require_whole_leader()
        if session != self._session:
            earlier, self._session = self._session, session
            if earlier:
                self._on_break()
        if state.last_seq < position:
            await self.move_to(state.last_seq)
            raise WentBack(self.stream.name, state.last_seq)
        return state

    async def from_now(self) -> Self:
        """Skips to the stream's end."""
        await self.move_to(0)
        await self.move_to(await self.end())
        return self

    async def _resume(self) -> None:
        if not self.is_unbroken:
            await self.end()

    async def read(self, count: int, wait: float = 0) -> list[Stored]:
        """The next messages. An empty answer may come from a replica that lags."""
        await self._resume()
        # The server drops an idle consumer, and pulling from one that is gone would look like an outage.
        if time.monotonic() - self._pulled_at > timing.CONSUMER_IDLE_SECONDS / 2:
            await self.close()
        consumer, self._consumer = self._consumer, None
        if consumer is None or consumer.spent or not consumer.is_connected:
            consumer = await self._new_consumer()
        if consumer is None:
            return await self._read_from_leader(count, wait)
        batch: list[Stored] = [
            one for one in await consumer.pull(count, self._page_bytes, wait) if one.seq > self.position
        ]
        self._consumer, self._pulled_at = consumer, time.monotonic()
        if batch:
            self.position = batch[-1].seq
        return batch

    async def _new_consumer(self) -> Consumer | None:
        """None if the server refuses one and the leader can be read instead. Wallets may hold all that it allows."""
        state = await self.stream.recent_state()
        # A short replica would pass over what it lacks.
        server = await self.stream.copies.fullest(state)
        if server == state.leader and time.monotonic() < self._refused_until:
            return None
        try:
            return await Consumer.create_on(
                server, self.stream, self._subject, self.position + 1, headers_only=self._headers_only
            )
        except Rejected as error:
            if server != state.leader or error.code == STREAM_NOT_FOUND:
                raise
            with self.stream.link.faults.worked_around("following a stream through a consumer"):
                raise
        self._refused_until = time.monotonic() + _ASK_AGAIN_SECONDS
        return None

    async def _read_from_leader(self, count: int, wait: float) -> list[Stored]:
        """What a consumer would give, at one request for each message."""
        batch, seq = list[Stored](), self.position
        while len(batch) < count and (stored := await self.stream.next(self._subject, seq + 1)):
            if self._headers_only:
                stored.headers[BODY_SIZE], stored.data = str(len(stored.data)), b""
            batch.append(stored)
            seq = stored.seq
        if batch:
            self.position = seq
        else:
            await anyio.sleep(min(wait, _POLL_SECONDS))
        return batch

    async def next(self) -> Stored | None:
        """The next message, from the leader. None means that there was none when this was called."""
        await self._resume()
        if stored := await self.stream.next(self._subject, self.position + 1):
            await self.move_to(max(self.position, stored.seq))
        return stored

    async def read_towards(self, end: int, count: int) -> list[Stored]:
        """The next messages, or none once the position has reached `end`."""
        if self.position >= end:
            return []
        if batch := await self.read(count):
            return batch
        if stored := await self.next():
            return [stored]
        # The consumer is kept. Making one in a large registry has the server go through all its subjects.
        self.position = end
        return []

    async def pages(self, count: int, end: int | None = None) -> AsyncIterator[list[Stored]]:
        """Reads to `end`, or to where the stream ends now."""
        end = await self.end() if end is None else end
        while batch := await self.read_towards(end, count):
            yield batch
        await self.close()

    async def follow(
        self,
        take: Callable[[list[Stored]], Awaitable[object]],
        count: int,
        doing: str,
        until: int | None = None,
    ) -> None:
        """Reads on through outages, for ever or to `until`. If `take` raises a store error, it gets the same again."""
        try:
            while until is None or self.position < until:
                taken = self.position
                try:
                    read = (
                        self.read(count, to_next_beat(timing.PULL_WAIT_SECONDS))
                        if until is None
                        else self.read_towards(until, count)
                    )
                    if batch := await read:
                        await take(batch)
                except WentBack as cut:
                    until = until and min(until, cut.end)
                except StoreError as error:
                    self.stream.link.faults.report(doing, error)
                    await self.move_to(taken)
                    await anyio.sleep(_RETRY_SECONDS)
        finally:
            with anyio.move_on_after(1, shield=True):
                await self.close()

    async def move_to(self, position: int) -> None:
        self.position = position
        await self.close()

    async def resume_at(self, position: int) -> Self:
        """For a reader that keeps its own position. The consumer is kept if the tail stands there already."""
        if position != self.position:
            await self.move_to(position)
        return self

    async def close(self) -> None:
        """Gives up the consumer. A later read makes another."""
        if consumer := self._consumer:
            self._consumer = None
            await consumer.close()
