"""Posting events to the operator's receiver, with Standard Webhooks signatures."""

import logging
import math
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus

import aiohttp
import anyio
from standardwebhooks.webhooks import Webhook

from bridge.concurrency import OnceAMinute, background
from bridge.errors import Unavailable, Unreadable
from bridge.link.troubles import Trouble
from bridge.records import StoreKeys
from bridge.store import Store
from bridge.webhooks.attempts import Attempt, Outcome, summary_of
from bridge.webhooks.jobs import Job
from bridge.webhooks.queue import CLAIM_SECONDS, WebhookQueue
from bridge.webhooks.relay import Relay
from mediator.config.settings import Settings
from mediator.net.backoff import Backoff
from mediator.net.http import Answer, NoAnswer, open_session, request
from mediator.outbound.carrying_on import persist, work_through

log = logging.getLogger(__name__)

ANSWER_SECONDS = 10
POSTS_AT_ONCE = 32
# The longest pause is short enough that a receiver which is back after hours soon has everything.
BACKOFF = Backoff(0.5, 600, factor=3)
_LONGEST_RETRY_AFTER_SECONDS = 86_400
# Failures come back at once, so retries at full speed would take the node's time from mail. After this many
# in a row, posts are spaced until one succeeds: less so if the receiver may only be refusing some events.
FAILURES_BEFORE_SPACING = 32
_DOWN_SPACING_SECONDS, _REFUSING_SPACING_SECONDS = 0.1, 0.02
# These speak of the receiver as a whole, not of one event.
_OVERLOADED = (429, 502, 503, 504)


def retries_within(total_seconds: float) -> list[float]:
    """For each retry, how much of the total is left for the pause before it."""
    left: list[float] = []
    while total_seconds > 0:
        left.append(total_seconds)
        total_seconds -= BACKOFF.usual(len(left))
    return left


def url_hash(keys: StoreKeys, url: str) -> str:
    """What the store knows a receiver by."""
    return keys.digest(b"webhook-url", url.encode())


_REACHING = "posting to the webhook's receiver"
_STOPPED = Trouble(
    "job_stopped",
    "webhooks",
    "Webhooks are stopped, because the receiver answered 410.",
    "Replay a failed one to resume, or change WEBHOOK_URL.",
)


class _Receiver:
    def __init__(self, session: aiohttp.ClientSession, url: str, secret: str, url_hash: str) -> None:
        self.url_hash = url_hash
        self._session = session
        self._url = url
        self._signer = Webhook(secret)

    async def post(self, event_id: str, body: bytes) -> tuple[Answer | None, str | None]:
        """The answer, if there was one, and what went wrong, if anything did."""
        now = datetime.now(UTC)
        headers = {
            "Content-Type": "application/cloudevents+json",
            "webhook-id": event_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(event_id, now, body.decode()),
        }
        try:
            answer = await request(self._session, self._url, body, headers)
        except NoAnswer as error:
            return None, str(error)
        if answer.ok:
            return answer, None
        if answer.status == HTTPStatus.GONE:
            return answer, "the receiver asked for no more events"
        return (
            answer,
            "redirects are not followed" if answer.status // 100 == 3 else "the receiver refused it",
        )


class _Dispatcher:
    def __init__(self, queue: WebhookQueue, receiver: _Receiver, retries: list[float]) -> None:
        self._queue = queue
        self._link = queue.link
        self._receiver = receiver
        self._retries = retries
        self._failures = 0
        self._spacing = 0.0
        self._held_until = -math.inf
        self._warnings = OnceAMinute()

    async def run(self) -> None:
        async with background(partial(persist, self._link, "checking on webhooks", self._tell_if_stopped)):
            await work_through(
                self._link, "posting webhooks", self._next_job, self._see_through, POSTS_AT_ONCE
            )

    async def _tell_if_stopped(self) -> None:
        if await self._queue.gone_receiver() == self._receiver.url_hash:
            self._link.faults.troubles.note(_STOPPED)
        else:
            self._link.faults.troubles.end(_STOPPED.kind, _STOPPED.about)

    async def _next_job(self) -> Job:
        """Waits for a job, and then for as long as the receiver wants nothing."""
        await anyio.sleep(self._spacing)
        job, told = await self._queue.next(), False
        async with job.returned_if_cancelled():
            while True:
                gone = await self._queue.gone_receiver() == self._receiver.url_hash
                if not gone and anyio.current_time() >= self._held_until:
                    return job
                if gone and not told:
                    told = True
                    log.error("webhooks are stopped, because the receiver answered 410")
                await job.extend()
                await anyio.sleep(1 if gone else min(1, self._held_until - anyio.current_time()))

    async def _see_through(self, job: Job) -> None:
        with anyio.move_on_after(CLAIM_SECONDS):
            async with job.returned_if_cancelled():
                await self._attempt(job)

    async def _attempt(self, job: Job) -> None:
        try:
            event = summary_of(job.data)
        except Unreadable:
            await _finish(job)  # Without an id it cannot be signed, now or later.
            raise
        answer, error = await self._receiver.post(event.id, job.data)
        self._follow_receiver(answer, error)
        status = answer.status if answer else None
        outcome: Outcome = "delivered"
        if status == HTTPStatus.GONE:
            outcome = "failed"
            await self._queue.mark_gone(self._receiver.url_hash)
        elif error:
            outcome = "retrying" if job.attempt <= len(self._retries) else "failed"
        now = datetime.fromtimestamp(self._link.clock.now(), UTC)
        attempt = Attempt(0, now, event.id, event.type, job.attempt, outcome, status, error)
        attempt.describe(event)
        if outcome == "failed":
            # The record goes first: it is all that will be left of the event.
            await self._queue.record(attempt, job.data)
        if outcome == "retrying":
            await job.put_off(self._pause_after(job.attempt, answer))
        else:
            await _finish(job)
        if outcome != "failed":
            await self._queue.record(attempt, job.data)
        await self._queue.record_replay(job, outcome)

    def _pause_after(self, attempt: int, answer: Answer | None) -> float:
        asked = min((answer and answer.retry_after) or 0, _LONGEST_RETRY_AFTER_SECONDS)
        return min(BACKOFF.pause(attempt, asked), max(asked, self._retries[attempt - 1]))

    def _follow_receiver(self, answer: Answer | None, error: str | None) -> None:
        if error is None:
            self._link.faults.succeeded(_REACHING)
            if self._spacing:
                log.info("the webhook receiver takes events again")
            self._failures, self._spacing = 0, 0.0
            return
        self._failures += 1
        self._link.faults.failed(_REACHING, error)
        down, now = answer is None or answer.status in _OVERLOADED, anyio.current_time()
        if self._failures >= FAILURES_BEFORE_SPACING:
            self._spacing = _DOWN_SPACING_SECONDS if down else _REFUSING_SPACING_SECONDS
        if down and answer and answer.retry_after:
            self._held_until = now + min(answer.retry_after, BACKOFF.longest)
        if self._warnings.is_due():
            log.warning("a webhook failed: %s%s", error, f" (HTTP {answer.status})" if answer else "")


async def _finish(job: Job) -> None:
    """Outlasts a short outage of NATS, after which the event would otherwise be posted again."""
    while True:
        with suppress(Unavailable):
            return await job.finish()
        await anyio.sleep(0.25)


async def dispatch_webhooks(settings: Settings, store: Store) -> None:
    """Runs until cancelled. Start it no later than the bookkeeper, which writes the first events."""
    if not (settings.webhook_url and settings.webhook_secret):
        return
    queue = WebhookQueue(store.link)
    relay = Relay(store.log, queue, settings.webhook_events)
    async with (
        open_session(None, ANSWER_SECONDS) as session,
        background(lambda: persist(store.link, "queueing events for webhooks", relay.run)),
        background(queue.retry_after_setbacks),
    ):
        secret = settings.webhook_secret.get_secret_value()
        receiver = _Receiver(
            session, settings.webhook_url, secret, url_hash(store.keys, settings.webhook_url)
        )
        await _Dispatcher(queue, receiver, retries_within(settings.webhook_retry_seconds)).run()
