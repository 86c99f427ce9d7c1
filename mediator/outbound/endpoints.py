"""Posting mail to agents' own endpoints. One node does it for all.

The mailbox is the only queue: a message stays there until the endpoint has answered 2xx. So a node that takes
over needs nothing from the one before, and begins by looking into every mailbox that has an endpoint.
"""

import logging
import random
import time
from contextlib import nullcontext
from functools import partial

import anyio
import msgspec

from bridge.accounts.records import Recipient
from bridge.accounts.registry import part_key
from bridge.concurrency import OnceAMinute, background
from bridge.link.broadcast import Broadcast, Words
from bridge.link.duty import Duty
from bridge.link.streams import Stored
from bridge.log.events import Data
from bridge.log.last_attempts import FailedPost, failed_posts
from bridge.log.record import Entry, Mail
from bridge.mail.arrivals import Arrivals, last_sequences
from bridge.store import Store
from mediator.didcomm.v1.keys import Verkey
from mediator.didcomm.v1.message import wrap_in_forwards
from mediator.net.backoff import Backoff
from mediator.net.http import Answer, Cause, NoAnswer
from mediator.outbound.agenda import Agenda
from mediator.outbound.agents import Agents, content_type_of, outcome_of, spare_connections
from mediator.outbound.carrying_on import Progress
from mediator.outbound.large_posts import LARGE_BYTES, LargePosts
from mediator.outbound.pacing import Pacing, Standing
from mediator.outbound.parts import ENDPOINT, Endpoint
from mediator.outbound.posting_state import Delivery, DownEndpoints
from mediator.telemetry.instruments import Instruments

log = logging.getLogger(__name__)

BACKOFF = Backoff(0.5, 600)
ASIDE_BACKOFF = Backoff(30, 3600)
MOST_POSTS_AT_ONCE = 3072
# Wallets share the store's allowance for reading bodies, and must not queue behind thousands of these.
_READS_AT_ONCE = 4
_BLOCKED_SECONDS = 5.0
# An endpoint that listens again is given this long to finish starting, unless its agent is heard from. ACA-Py
# answers 200 for a moment before it can tell its controller of a message.
STARTING_SECONDS = 5.0
# These say that the endpoint is busy or down. Any other error status may be about the envelope.
_NOT_ABOUT_THE_ENVELOPE = (408, 429, 502, 503, 504)


def _for_route(mail: bytes, endpoint: Endpoint) -> bytes:
    if not endpoint.route:
        return mail
    agent, *routing_keys = map(Verkey, endpoint.route)
    return wrap_in_forwards(mail, agent, routing_keys)


class Courier:
    def __init__(
        self, store: Store, agents: Agents, pacing: Pacing, instruments: Instruments, duty: Duty[Progress]
    ) -> None:
        self._store = store
        self._link = store.link
        self._agents = agents
        self._pacing = pacing
        self._instruments = instruments
        self._duty = duty
        self._failed_posts = failed_posts(store.link)
        self._agenda = Agenda()
        # Every mailbox that has an endpoint, and whether the last post to it was taken.
        self._working: dict[str, bool] = {}
        self._has_any = anyio.Event()
        # Those whose endpoint is new, and has not been looked at yet.
        self._newcomers: set[str] = set()
        self._down = DownEndpoints()
        self._deliveries: dict[str, Delivery] = {}
        self._reading = anyio.Semaphore(_READS_AT_ONCE)
        self._large = LargePosts()
        self._at_once = min(MOST_POSTS_AT_ONCE, spare_connections())
        self._failing_now = 0
        self._warnings = OnceAMinute()

    async def run(self, heard: Broadcast[Words]) -> None:
        endpoints = self._store.records.tail(part_key("*", ENDPOINT), headers_only=True)
        async with (
            heard.listening(self._heard_from),
            background(partial(endpoints.follow, self._have_endpoints, 1000, "finding agents' endpoints")),
        ):
            # A mediator that has no such account pays nothing for following the mail.
            await self._has_any.wait()
            arrivals = Arrivals(
                self._store.mailboxes, await last_sequences(self._store.mailboxes), self._arrived
            )
            # Their accounts may have been removed while no node had the duty.
            for mailbox in await self._failed_posts.mailboxes():
                self._agenda.add(mailbox)
            async with background(arrivals.follow):
                await self._agenda.run(self._link, "posting mail", self._visit, self._at_once)

    async def _have_endpoints(self, parts: list[Stored]) -> None:
        for mailbox in (part.subject.rpartition(".")[2] for part in parts):
            self._working.setdefault(mailbox, False)
            self._newcomers.add(mailbox)
            self._has_any.set()
            self._agenda.add(mailbox)

    async def _arrived(self, entries: list[Entry]) -> None:
        for mailbox in {entry.mailbox for entry in entries} & self._working.keys():
            delivery = self._deliveries.get(mailbox)
            if delivery and delivery.order.stuck:
                delivery.hasten()  # The endpoint may take this one.
            self._agenda.add(mailbox)

    def _heard_from(self, mailboxes: Words) -> None:
        for mailbox in mailboxes:
            if delivery := self._deliveries.get(mailbox):
                delivery.heard = True
                self._agenda.add(mailbox)

    def _seems_up(self, endpoint: Endpoint) -> None:
        """One agent can have many accounts: ACA-Py opens another at every start, and keeps the old ones."""
        for mailbox in self._down.pop_all_at(endpoint.url):
            self._deliveries[mailbox].hasten()
            self._agenda.add(mailbox)

    def _standing(self, mailbox: str, delivery: Delivery) -> Standing:
        return "failing" if delivery.pauses else "working" if self._working.get(mailbox) else "untried"

    async def _visit(self, mailbox: str) -> float | None:
        delivery = self._deliveries.get(mailbox) or await self._take_up(mailbox)
        if delivery.heard:
            delivery.start_afresh()
        if (pause := delivery.paused_until - time.monotonic()) > 0:
            return pause
        if self._is_crowded_out(mailbox, delivery):
            # Those that have waited least ask most often, so newcomers get past a crowd of hanging endpoints.
            return min(max(0.02, (time.monotonic() - delivery.chosen_at) / 4), 5) * random.uniform(0.5, 1)
        account = await self._store.registry.account(mailbox)
        endpoint = await self._store.records.cached(part_key(mailbox, ENDPOINT), Endpoint)
        # The cache does not hear of a deleted part, but the account says whether it still has one.
        if not (account and ENDPOINT in account.parts and endpoint):
            self._working.pop(mailbox, None)
            self._newcomers.discard(mailbox)
            await self._put_down(mailbox, delivery)
            return None
        if mailbox in self._newcomers:
            self._newcomers.remove(mailbox)
            self._seems_up(endpoint)
        if account.blocked:
            return _BLOCKED_SECONDS
        if (mail := await self._next_mail(mailbox, delivery)) is None:
            return await self._after_last(mailbox, delivery)
        if delivery.chosen is None:
            delivery.chosen_at = time.monotonic()
        delivery.chosen = mail.entry
        if self._is_crowded_out(mailbox, delivery):
            return 0
        return await self._post(endpoint, mail, delivery)

    async def _take_up(self, mailbox: str) -> Delivery:
        delivery = self._deliveries[mailbox] = Delivery(self._link.clock)
        if not self._working.get(mailbox):
            with self._link.faults.reported("reading why posts failed"):
                delivery.failure = await self._failed_posts.read(mailbox)
            delivery.pauses = min(delivery.failure.failures, 1) if delivery.failure else 0
            delivery.paused_until = time.monotonic() + delivery.asked_wait
        return delivery

    async def _put_down(self, mailbox: str, delivery: Delivery) -> None:
        await self._set_failure(mailbox, delivery, None)
        self._down.discard(mailbox)
        del self._deliveries[mailbox]

    def _is_crowded_out(self, mailbox: str, delivery: Delivery) -> bool:
        if delivery.chosen is None:
            return False
        failing = self._standing(mailbox, delivery) == "failing"
        if failing and self._failing_now >= self._at_once // 3:
            return True
        return delivery.chosen.size > LARGE_BYTES and not self._large.has_place(failing=failing)

    async def _next_mail(self, mailbox: str, delivery: Delivery) -> Mail | None:
        seq = delivery.order.position
        async with self._reading:
            while stored := await self._store.mailboxes.after(mailbox, seq):
                for mail in self._store.pickup.opened([stored]):
                    return mail
                seq = stored.seq  # It has expired, or does not open.
        return None

    async def _after_last(self, mailbox: str, delivery: Delivery) -> float | None:
        order, now = delivery.order, time.monotonic()
        delivery.chosen = delivery.waits = None
        if order.passing:
            return await self._pause(mailbox, delivery)
        if not order.aside_through:
            await self._put_down(mailbox, delivery)
            return None
        if delivery.aside_due is None:
            delivery.aside_rounds += 1
            delivery.aside_due = now + ASIDE_BACKOFF.pause(delivery.aside_rounds)
        if now >= delivery.aside_due:
            order.aside_through, delivery.aside_due = 0, None
            return 0
        if delivery.failure and delivery.failure.failures:
            next_try = self._link.clock.now() + delivery.aside_due - now
            await self._set_failure(
                mailbox, delivery, msgspec.structs.replace(delivery.failure, failures=0, next_try=next_try)
            )
        return delivery.aside_due - now

    async def _post(self, endpoint: Endpoint, mail: Mail, delivery: Delivery) -> float:
        mailbox, began = mail.entry.mailbox, time.time_ns()
        standing = self._standing(mailbox, delivery)
        failing = standing == "failing"
        # What it comes to if it has to give way.
        result: Answer | NoAnswer = NoAnswer(Cause.TIMEOUT)
        self._failing_now += failing
        try:
            with self._large.place(failing=failing) if mail.entry.size > LARGE_BYTES else nullcontext():
                to = await self._agents.locate(endpoint.url)
                delivery.waits = delivery.waits or self._pacing.waits(to.addresses, to.port, standing)
                if wait := next(filter(None, delivery.waits), 0):
                    delivery.paused_until = time.monotonic() + wait
                    return wait
                if delivery.was_stopped:
                    await self._agents.knock(to)
                    delivery.was_stopped, delivery.chosen, delivery.waits = False, None, None
                    delivery.paused_until = time.monotonic() + STARTING_SECONDS
                    return STARTING_SECONDS
                self._duty.check()
                body = _for_route(mail.payload, endpoint)
                result = await self._agents.post(to, body, content_type_of(body))
        except NoAnswer as error:
            # A new one, because the traceback would keep the envelope in memory until the next collection.
            result = NoAnswer(error.cause)
        finally:
            self._failing_now -= failing
        delivery.chosen, delivery.waits, delivery.tried_at = None, None, time.monotonic()
        delivery.was_stopped = isinstance(result, NoAnswer) and result.cause is Cause.NO_CONNECTION
        self._instruments.posted(outcome_of(result))
        self._down.discard(mailbox)
        if isinstance(result, NoAnswer) or result.status in _NOT_ABOUT_THE_ENVELOPE:
            self._down.add(mailbox, endpoint.url)
        if isinstance(result, Answer) and result.ok:
            self._seems_up(endpoint)
            await self._taken(mail.entry, delivery, began)
            return 0
        return await self._failed(mail.entry, delivery, result)

    async def _taken(self, entry: Entry, delivery: Delivery, began: int) -> None:
        self._working[entry.mailbox] = True
        delivery.pauses = 0
        delivery.order.taken(entry.seq)
        self._store.journal.delivered(entry.mailbox, [entry], live=True)
        self._instruments.delivered([entry], began, live=True)
        # Outlasts an outage of NATS, after which the message would otherwise be posted again.
        while True:
            with self._link.faults.reported("acknowledging posted mail"):
                removed = await self._store.pickup.acknowledge(entry.mailbox, [entry.id], by="endpoint")
                break
            await anyio.sleep(1)
        self._instruments.acknowledged(removed, began)
        if account := await self._store.registry.account(entry.mailbox):
            await self._store.registry.note_request(Recipient(entry.mailbox, account.owner, account))
        if not delivery.order.aside_through:
            await self._set_failure(entry.mailbox, delivery, None)

    async def _failed(self, entry: Entry, delivery: Delivery, result: Answer | NoAnswer) -> float:
        before, now = delivery.failure, self._link.clock.now()
        cause, status, asked = str(result), None, 0.0
        if isinstance(result, Answer):
            status, asked = result.status, result.retry_after or 0
            cause = "redirects are not followed" if status < 400 else "the endpoint refused it"
        elif result.cause is Cause.NOT_ALLOWED:
            cause = "the address is neither public nor in OUTBOUND_ALLOW"
        failures = before.failures + 1 if before else 1
        delivery.failure = FailedPost(now, cause, status, failures, now, now + asked if asked else 0)
        if not before or (before.cause, before.status) != (cause, status):
            data = Data(message=entry.id, attempt=failures, cause=cause, status=status)
            self._store.journal.log("endpoint.failed", entry.mailbox, data)
        if self._warnings.is_due():
            detail = f" (HTTP {status})" if status else ""
            log.warning("a post to the endpoint of mailbox %s failed: %s%s", entry.mailbox, cause, detail)
        refused = status and status >= 400 and status not in _NOT_ABOUT_THE_ENVELOPE and not asked
        if refused and delivery.order.refused(entry.seq):
            return 0
        return await self._pause(entry.mailbox, delivery)

    async def _pause(self, mailbox: str, delivery: Delivery) -> float:
        self._working[mailbox] = delivery.order.passing = False
        delivery.pauses += 1
        pause = BACKOFF.pause(delivery.pauses, delivery.asked_wait)
        delivery.paused_until = time.monotonic() + pause
        if delivery.failure:
            next_try = self._link.clock.now() + pause
            await self._set_failure(
                mailbox, delivery, msgspec.structs.replace(delivery.failure, next_try=next_try)
            )
        return pause

    async def _set_failure(self, mailbox: str, delivery: Delivery, failure: FailedPost | None) -> None:
        before, delivery.failure = delivery.failure, failure
        # The record is for the operator. Mail goes on without it.
        with self._link.faults.reported("recording why posts fail"):
            if failure:
                await self._failed_posts.write(mailbox, failure)
            elif before:
                await self._failed_posts.forget(mailbox)
