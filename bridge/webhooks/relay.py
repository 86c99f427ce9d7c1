"""Copying events from the delivery log's batches into the webhook queue."""

import time
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import NoReturn

import anyio
import msgspec

from bridge.concurrency import each
from bridge.errors import StoreFull, Unreadable
from bridge.link.streams import call
from bridge.log.event_log import EventLog
from bridge.webhooks.jobs import Durable, Job
from bridge.webhooks.queue import WebhookQueue

_DOING = "queueing events for webhooks"
_CLAIM_SECONDS = 10
_EVENTS_AT_ONCE = 16
# The log's position is forgotten when webhooks have been off for this long.
_FORGET_SECONDS = 86_400


class Relay:
    """The first relay of a store starts with what is logged after it was made. Later ones carry on."""

    def __init__(self, log: EventLog, queue: WebhookQueue, kinds: Collection[str]) -> None:
        self._log = log.stream
        self._queue = queue
        self._kinds = kinds
        # With no filter, so that nodes need not agree on one while a setting is being changed.
        self._batches = Durable(log.stream, "webhook-relay")
        self._since = time.monotonic()

    async def run(self) -> NoReturn:
        """Raises when NATS fails, and may then be run again."""
        # By the server's clock, which stamps the log.
        now = datetime.fromisoformat((await call(self._log.link, f"STREAM.INFO.{self._log.name}"))["ts"])
        await self._batches.ensure(
            deliver_policy="by_start_time",
            opt_start_time=(now - timedelta(seconds=time.monotonic() - self._since)).isoformat(),
            ack_wait=_CLAIM_SECONDS * 10**9,
            inactive_threshold=_FORGET_SECONDS * 10**9,
        )
        while True:
            job = await self._batches.next()
            async with job.returned_if_cancelled():
                if job.subject.partition(".events.")[2] in self._kinds:
                    events = self._events_in(job)
                    for start in range(0, len(events), _EVENTS_AT_ONCE):
                        await self._queue_all(job, events[start : start + _EVENTS_AT_ONCE])
                await job.finish()
            # A consumer that replaces a lost one starts here. Going back to this node's start would repeat events.
            self._since = time.monotonic()

    def _events_in(self, job: Job) -> list[bytes]:
        try:
            return list(map(bytes, msgspec.json.decode(job.data, type=list[msgspec.Raw])))
        except msgspec.DecodeError:
            self._log.link.faults.report(_DOING, Unreadable("a batch of events is not a JSON array"))
            return []

    async def _queue_all(self, job: Job, events: list[bytes]) -> None:
        async def add(event: bytes) -> None:
            while True:
                try:
                    return await self._queue.add(event)
                except Unreadable as error:
                    return self._log.link.faults.report(_DOING, error)
                except StoreFull:
                    # The rest waits in the log.
                    await job.extend()
                    await anyio.sleep(1)

        await each(add, events)
        await job.extend()
