"""Running the caller's handlers: a few at once, each sender's mail in order, and failures again later."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import dataclass, replace
from math import inf

import anyio

from mediator.client.correspondents import in_hand
from mediator.client.mail import Letter, Unreadable
from mediator.net.backoff import Backoff

log = logging.getLogger("mediator.client")

Handler = Callable[[Letter], Awaitable[object]]
UnreadableHandler = Callable[[Unreadable], Awaitable[object]]
DeadLetterHandler = Callable[[Letter, Exception], Awaitable[object]]

LONGEST_RETRY_SECONDS = 600.0
# How far to read ahead for another sender's mail, while that of busy senders piles up.
MAX_UNTRIED = 5000


@dataclass(frozen=True)
class Handlers:
    on_letter: Handler
    on_unreadable: UnreadableHandler | None
    on_dead_letter: DeadLetterHandler | None
    max_attempts: int
    concurrency: int
    interval: float

    def __post_init__(self) -> None:
        if self.concurrency < 1 or self.max_attempts < 1 or self.interval < 0:
            raise ValueError(
                "concurrency and max_attempts must be 1 or more, and interval cannot be negative."
            )

    def pause(self, failures: int) -> float:
        return Backoff(self.interval, max(self.interval, LONGEST_RETRY_SECONDS)).pause(failures)


@dataclass
class _Job:
    item: Letter | Unreadable
    # Jobs of one lane run one after another. Each author has a lane, and unreadable mail has None.
    lane: str | None
    due: float
    tried: bool = False
    # Whether the lane waits for the next attempt. It does only if the attempts will come to an end.
    holds_lane: bool = False


class Jobs:
    """The mail that handlers have yet to finish. With `once`, only what can end as a dead letter is retried."""

    def __init__(
        self,
        handlers: Handlers,
        failures: MutableMapping[str, int],
        on_change: Callable[[], None],
        *,
        once: bool,
    ) -> None:
        self.finished: list[str] = []
        self.first_finished_at = 0.0
        self.letters_handled = 0
        self._handlers = handlers
        self._failures = failures
        self._on_change = on_change
        self._once = once
        self._jobs: dict[str, _Job] = {}
        self._untried = 0
        self._running: set[str | None] = set()
        self._changed = asyncio.Event()

    def add(self, item: Letter | Unreadable) -> None:
        self._jobs[item.id] = _Job(
            item, item.author if isinstance(item, Letter) else None, anyio.current_time()
        )
        self._untried += 1
        self._changed.set()

    def finish(self, id: str) -> None:
        if not self.finished:
            self.first_finished_at = anyio.current_time()
        self.finished.append(id)

    def drop(self, id: str) -> None:
        """For mail that has left the mailbox in another way."""
        if job := self._jobs.pop(id, None):
            self._untried -= not job.tried
            self._changed.set()

    @property
    def is_full(self) -> bool:
        return self._untried >= MAX_UNTRIED

    @property
    def wants_more(self) -> bool:
        has_room = len(self._running) < self._handlers.concurrency
        return not self._untried or (has_room and not self.is_full and not self._is_due(self._next()))

    @property
    def is_idle(self) -> bool:
        return not self._running and not self._is_due(self._next())

    @property
    def is_done(self) -> bool:
        return not self._running and self._next() is None

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            while True:
                self._changed.clear()
                job = self._next() if len(self._running) < self._handlers.concurrency else None
                if job and self._is_due(job):
                    self._untried -= not job.tried
                    job.tried = True
                    self._running.add(job.lane)
                    tasks.start_soon(self._attempt, job)
                    continue
                self._on_change()
                with anyio.move_on_at(job.due if job else inf):
                    await self._changed.wait()

    @staticmethod
    def _is_due(job: _Job | None) -> bool:
        return job is not None and job.due <= anyio.current_time()

    def _next(self) -> _Job | None:
        """Of the jobs whose lane is open to them, the one that is due first."""
        closed, first = set(self._running), None
        for job in self._jobs.values():
            if job.lane in closed:
                continue
            if job.due < (first.due if first else inf):
                first = job
            if not job.tried and len(self._jobs) == self._untried + len(self._running):
                break  # Nothing waits for a retry, and the rest came later.
            if job.holds_lane:
                closed.add(job.lane)
        return first

    async def _attempt(self, job: _Job) -> None:
        id, handlers = job.item.id, self._handlers
        attempt = self._failures.get(id, 0) + 1
        try:
            await self._hand_over(job.item, attempt)
        except (Exception, asyncio.CancelledError) as error:
            # A handler that awaits something cancelled has failed. One that is itself cancelled has not.
            if (
                isinstance(error, asyncio.CancelledError)
                and (task := asyncio.current_task())
                and task.cancelling()
            ):
                raise
            # Raising would let one message, which anyone can send, stop the wallet at every start.
            log.exception("The handler failed for message %r at attempt %d. It stays queued.", id, attempt)
            self._failures[id] = attempt
            can_end = isinstance(job.item, Letter) and handlers.on_dead_letter is not None
            job.holds_lane = can_end and attempt < handlers.max_attempts
            job.due = (
                inf if self._once and not job.holds_lane else anyio.current_time() + handlers.pause(attempt)
            )
        else:
            self._failures.pop(id, None)
            self._jobs.pop(id, None)
            self.finish(id)
        self._running.discard(job.lane)
        self._changed.set()

    async def _hand_over(self, item: Letter | Unreadable, attempt: int) -> None:
        handlers = self._handlers
        if isinstance(item, Unreadable):
            assert handlers.on_unreadable
            await handlers.on_unreadable(item)
            return
        letter = replace(item, attempt=attempt)
        in_hand.set(letter)
        try:
            await handlers.on_letter(letter)
        except Exception as error:
            if handlers.on_dead_letter is None or attempt < handlers.max_attempts:
                raise
            await handlers.on_dead_letter(letter, error)
        else:
            self.letters_handled += 1
