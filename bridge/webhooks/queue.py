"""Events that wait to be posted, one to a message, and the record of the attempts to post them."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import anyio
import msgspec

from bridge import records
from bridge.concurrency import each
from bridge.errors import Conflict, Rejected, Unreadable
from bridge.link.connection import Link
from bridge.link.streams import Stored, Stream, call
from bridge.webhooks.attempts import Attempt, Outcome, summary_of
from bridge.webhooks.jobs import Durable, Job

# How long a node has to post an event before another is given it.
CLAIM_SECONDS = 20
# The server walks all events under retry whenever one is put off, so their number is bounded.
RETRIED_AT_ONCE = 10_000
_REPLAYS_AT_ONCE = 64
# A mark records that a failure was replayed. More are dropped at once than one replay writes, so they cannot pile up.
_MARKS_DROPPED_AT_ONCE = 8
_CONSUMER = "webhook-dispatch"
_CONSUMER_NOT_FOUND = 10014


@dataclass(frozen=True, slots=True)
class Backlog:
    pending: int
    oldest_seconds: float


class _Record(msgspec.Struct):
    attempt: Attempt
    # Kept with a final failure, which can then be replayed after the log has dropped the event.
    event: bytes = b""


class _ReplayMark(msgspec.Struct):
    outcome: Outcome | None = None


class _Gone(msgspec.Struct):
    # A keyed hash of the URL that answered 410, or nothing once the operator has resumed.
    receiver: str = ""


class WebhookQueue:
    def __init__(self, link: Link) -> None:
        self.link = link
        self._subject = link.names.subject
        self._queue = Stream(link, link.names.stream("WEBHOOKS"))
        self._attempts = Stream(link, link.names.stream("ATTEMPTS"))
        self._state = Stream(link, link.names.stream("STATE"))
        self._failed = self._subject("attempts", "made", "failed")
        self._jobs = Durable(self._queue, _CONSUMER)
        self._has_consumer = False

    async def next(self) -> Job:
        """Waits for an event to post. Only one call may wait at a time."""
        if not self._has_consumer:
            await self._jobs.ensure(ack_wait=CLAIM_SECONDS * 10**9, max_ack_pending=RETRIED_AT_ONCE)
        # After an error it may be gone.
        self._has_consumer = False
        job = await self._jobs.next()
        self._has_consumer = True
        return job

    async def retry_after_setbacks(self) -> None:
        """The server times retries by its wall clock. Once that has come back, a new consumer makes them due."""
        seen = self.link.clock.setbacks
        while True:
            await anyio.sleep(1)
            if (setbacks := self.link.clock.setbacks) != seen:
                with self.link.faults.reported("retrying webhooks after a step of the clock"):
                    await self._drop_consumer()
                    seen = setbacks

    async def _drop_consumer(self) -> None:
        try:
            if (await self._queue.state()).messages:
                await call(self.link, f"CONSUMER.DELETE.{self._queue.name}.{_CONSUMER}")
        except Rejected as error:
            if error.code != _CONSUMER_NOT_FOUND:
                raise

    async def add(self, event: bytes) -> None:
        """Raises StoreFull when the queue is."""
        headers = {"Nats-Msg-Id": summary_of(event).id}
        await self._queue.append(self._subject("webhooks", "event"), event, headers)

    async def record(self, attempt: Attempt, event: bytes) -> None:
        # The stream's limit is per subject, so ordinary attempts push out only their own kind.
        final = attempt.outcome == "failed"
        subject = self._failed if final else self._subject("attempts", "made", "ordinary")
        await self._attempts.append(subject, records.encode(_Record(attempt, event if final else b"")))
        if final:
            with self.link.faults.reported("removing the marks of old replays"):
                await self._drop_old_marks()

    async def _drop_old_marks(self) -> None:
        """A new failure may have pushed out an old one, whose mark would otherwise stay."""
        for _ in range(_MARKS_DROPPED_AT_ONCE):
            mark = await self._attempts.next(self._replay_mark("*"), 1)
            if mark is None or await self._attempts.at(_position_in(mark.subject)):
                return
            await self._attempts.delete(mark.seq)

    async def record_replay(self, job: Job, outcome: Outcome) -> None:
        """If the job is a replay, notes its outcome beside the failure that was replayed."""
        position = job.subject.partition(".webhooks.replay.")[2]
        if position and (outcome != "retrying" or job.attempt == 1):
            await self._attempts.append(self._replay_mark(position), records.encode(_ReplayMark(outcome)))

    async def attempts(self, before: int | None, limit: int, *, failed_only: bool = False) -> list[Attempt]:
        """Newest first. `before` is the position of the last attempt of the page before."""
        subject = self._failed if failed_only else self._subject("attempts", "made", "*")
        end = (await self._attempts.state()).last_seq + 1
        end = end if before is None else min(before, end)
        page: list[Attempt] = []
        while len(page) < limit and (stored := await _last_before(self._attempts, subject, end)):
            end = stored.seq
            try:
                page.append(await self._attempt_in(stored))
            except Unreadable as error:
                self.link.faults.report("reading a webhook attempt", error)
        return page

    async def _attempt_in(self, stored: Stored) -> Attempt:
        record = records.decode(stored.data, _Record)
        attempt = record.attempt
        attempt.position = stored.seq
        if record.event:
            with suppress(Unreadable):
                attempt.describe(summary_of(record.event))
        if attempt.outcome == "failed" and (mark := await self._attempts.last(self._replay_mark(stored.seq))):
            attempt.replayed = True
            # A mark of store format 1 is empty.
            with suppress(Unreadable):
                attempt.replay_outcome = records.decode(mark.data, _ReplayMark).outcome
        return attempt

    def _replay_mark(self, position: int | str) -> str:
        return self._subject("attempts", "replayed", str(position))

    async def replay(self, position: int) -> Literal["queued", "already"] | None:
        """Queues a final failure's event again, once, and resumes posting. None if there is no such failure.

        Raises StoreFull when the queue is.
        """
        stored = await self._attempts.at(position) if 0 < position < 2**63 else None
        if stored is None or stored.subject != self._failed:
            return None
        return "queued" if await self._replay(stored, self.resume) else "already"

    async def replay_all(self, through: int) -> int:
        """Replays the final failures up to this position, and returns how many had not been before."""

        resumed = False

        async def resume_once() -> None:
            # Again, it could undo the 410 that the first of these events has got.
            nonlocal resumed
            if not resumed:
                resumed = True
                await self.resume()

        async def replay(stored: Stored) -> bool:
            try:
                return await self._replay(stored, resume_once)
            except Unreadable as error:
                self.link.faults.report("replaying a webhook", error)
                return False

        found: list[Stored] = []
        queued = seq = 0
        while (stored := await self._attempts.next(self._failed, seq + 1)) and (seq := stored.seq) <= through:
            found.append(stored)
            if len(found) == _REPLAYS_AT_ONCE:
                queued, found = queued + sum(await each(replay, found, _REPLAYS_AT_ONCE)), []
        return queued + sum(await each(replay, found, _REPLAYS_AT_ONCE))

    async def _replay(self, failure: Stored, resume: Callable[[], Awaitable[None]]) -> bool:
        """Of several calls at once, only one gets true: the queue takes the event once."""
        mark = self._replay_mark(failure.seq)
        if await self._attempts.last(mark):
            return False
        event, headers = records.decode(failure.data, _Record).event, {"Nats-Msg-Id": f"replay-{failure.seq}"}
        await resume()
        subject = self._subject("webhooks", "replay", str(failure.seq))
        _, queued = await self._queue.append_once(subject, event, headers)
        with suppress(Conflict):  # The replay has an outcome already.
            await self._attempts.replace(mark, records.encode(_ReplayMark()), 0)
        return queued

    async def failures(self) -> int:
        """How many final failures are on record."""
        return (await self._attempts.state(self._failed)).subjects.get(self._failed, 0)

    async def unreplayed(self) -> int:
        """How many of those have not been replayed."""
        marks = (await self._attempts.state(self._replay_mark("*"))).subjects
        if (oldest := await self._attempts.next(self._failed, 1)) is None:
            return 0
        return await self.failures() - sum(_position_in(mark) >= oldest.seq for mark in marks)

    async def gone_receiver(self) -> str:
        """The receiver that has asked for no more events, if any."""
        stored = await self._state.last(self._subject("state", "webhooks"))
        try:
            return records.decode(stored.data, _Gone).receiver if stored else ""
        except Unreadable as error:
            self.link.faults.report("reading whether webhooks are stopped", error)
            return ""

    async def mark_gone(self, receiver: str) -> None:
        await self._state.append(self._subject("state", "webhooks"), records.encode(_Gone(receiver)))

    async def resume(self) -> None:
        if await self.gone_receiver():
            await self.mark_gone("")

    async def backlog(self) -> Backlog:
        """The events that are neither delivered nor given up, and how long the first has been queued."""
        info = await call(self.link, f"STREAM.INFO.{self._queue.name}")
        if not (pending := info["state"]["messages"]):
            return Backlog(0, 0.0)
        waited = datetime.fromisoformat(info["ts"]) - datetime.fromisoformat(info["state"]["first_ts"])
        return Backlog(pending, max(0.0, waited.total_seconds()))


def _position_in(mark: str) -> int:
    return int(mark.rpartition(".")[2])


async def _last_before(stream: Stream, subject: str, end: int) -> Stored | None:
    """JetStream searches forwards only. Doubling steps back and then halving takes 2 log(gap) requests."""
    found, step = None, 1
    while end > (floor := found.seq + 1 if found else 1):
        start = (floor + end) // 2 if found else max(floor, end - step)
        candidate = await stream.next(subject, start)
        if candidate and candidate.seq < end:
            found = candidate
        else:
            end, step = start, step * 2
    return found
