"""From an envelope to its answer, the same on every transport and for both versions of DIDComm."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from cachetools import TTLCache
from msgspec.structs import replace

from bridge import timing
from bridge.errors import Fault, StoreError, StoreFull
from mediator.config import shared
from mediator.didcomm.errors import EnvelopeError, ResolutionBusy
from mediator.protocols import problems, rates
from mediator.protocols.cohorts import Cohorts
from mediator.protocols.deadline import Deadline
from mediator.protocols.problems import Problem
from mediator.protocols.request import Conduct, DidcommVersion, Forward, Peer, Request, Response, Services
from mediator.protocols.shares import SMALL_BYTES, Shares

log = logging.getLogger(__name__)

RECEIPT_HEADER = "Mediator-Receipt"
# The envelope was for keys that have a successor.
ROTATED_HEADER = "Mediator-Rotated"
# As many as fit in the headers of a reply over NATS.
_RECEIPTS = 8
_QUEUED_FRAME_BYTES = 16 * 1024
_BYTES_PER_FAILURE = 16 * 1024


class Dispatcher:
    """`versions` are asked in order whether an envelope is theirs. The last one takes the rest."""

    def __init__(
        self,
        services: Services,
        versions: Sequence[DidcommVersion],
        note_keys_used: Callable[[int], None],
    ) -> None:
        self.services = services
        self.shares = Shares(limited=bool(services.settings.rate_limit))
        self.in_flight = 0
        self._versions = versions
        self._faults = services.faults
        self._note_keys_used = note_keys_used
        self._requests = shared.requests(services.settings)
        self._deadline = Deadline(timing.DEADLINE_SECONDS)
        self._cohorts = Cohorts()
        self._frame_slots = shared.frames(services.settings)
        self._frames = asyncio.Semaphore(self._frame_slots.whole)
        # A report that answers no message in particular is used again, since signing it is most of its cost.
        self._reports: TTLCache[tuple[object, ...], Response] = TTLCache(1000, 1)

    async def handle(self, envelope: bytes, peer: Peer) -> Response:
        if len(envelope) > self.services.settings.envelope_max_bytes:
            return self.too_large(peer.conduct)
        if peer.conduct.has_failed and (wait := self.services.rates.wait(rates.FAILURES, peer.client)):
            return self.refuse(problems.too_many_failures(wait), peer.conduct)
        share, began = peer.share, time.time_ns()
        if peer.socket and len(envelope) <= _QUEUED_FRAME_BYTES:
            return await share.run(self._answer_frame, envelope, peer, began)
        if self.in_flight >= self._requests.whole or (
            share.limited and share.requests >= self._requests.part
        ):
            return self.refuse(problems.busy(), peer.conduct)
        self.in_flight += 1
        share.requests += 1
        try:
            if len(envelope) > SMALL_BYTES:
                return await self._answer_large(envelope, peer, began)
            return await peer.share.run(self._answer, envelope, peer, began)
        finally:
            self.in_flight -= 1
            share.requests -= 1

    async def _answer_large(self, envelope: bytes, peer: Peer, began: int) -> Response:
        """An envelope takes four times its size while it is opened and stored. So a client's large ones take turns."""
        turns = peer.share.large_envelopes
        try:
            with self._deadline:
                await turns.acquire()
        except TimeoutError:
            return self.refuse(problems.busy(), peer.conduct)
        try:
            return await peer.share.run(self._answer, envelope, peer, began)
        finally:
            turns.release()

    async def _answer_frame(self, envelope: bytes, peer: Peer, began: int) -> Response:
        """After a restart every wallet goes live at once, and few would ask again. So small frames queue.

        A frame may wait for seconds in its slot. So a client's frames first queue for its own part of the slots.
        """
        share, slots = peer.share, self._frame_slots
        share.frames = share.frames or asyncio.Semaphore(slots.part if share.limited else slots.whole)
        async with share.frames, self._frames:
            return await self._answer(envelope, peer, began)

    async def _answer(self, envelope: bytes, peer: Peer, began: int) -> Response:
        if in_cohort := self.in_flight > 1:
            await self._cohorts.join()  # At each `sleep(0)` below, the rest of it catches up.
        services, request = self.services, None
        version = peer.conduct.version = self._version_of(envelope)
        try:
            with self._deadline:
                request = await version.open(envelope, peer)
                request.unwrap = self._unwrap
                self._admit(request)
                if in_cohort:
                    await asyncio.sleep(0)
                response = await request.answer()
                if in_cohort:
                    await asyncio.sleep(0)
            if peer.max_reply_bytes and len(response.body) > peer.max_reply_bytes:
                raise problems.reply_too_large()
        except Exception as error:
            problem = self._charged(self._as_problem(error), peer, len(envelope))
            if request is None:
                response = self.refuse(problem, peer.conduct)
            else:
                self._count(problem)
                response = await request.refusal(problem)
        finally:
            # The edge writes the answer before anything else runs, and counts what of it stays unread.
            if request and request.claim:
                request.claim.release()
        if request and (headers := self._headers(request)):
            response = replace(response, headers=headers)
        services.instruments.answered(request.known_type if request else None, response.status, began)
        return response

    def _version_of(self, envelope: bytes) -> DidcommVersion:
        for version in self._versions:
            if version.recognises(envelope):
                break
        return version

    async def _unwrap(self, envelope: bytes, peer: Peer) -> Forward | None:
        version = self._version_of(envelope)
        # Without the socket, whose kind of frame only an outer envelope may choose.
        inner = await version.open(envelope, replace(peer, socket=None))
        if inner.key_generation:
            self._note_keys_used(inner.key_generation)
        return version.read_forward(inner)

    def _admit(self, request: Request) -> None:
        if request.key_generation:
            self._note_keys_used(request.key_generation)
        if request.counts_as_request:
            self.services.rates.charge(rates.REQUESTS, request.peer.client)
        if request.known_type is None:
            raise problems.unsupported()

    def _headers(self, request: Request) -> tuple[tuple[str, str], ...]:
        headers = ((RECEIPT_HEADER, ", ".join(request.receipts[:_RECEIPTS])),) if request.receipts else ()
        if request.key_generation and request.key_generation < self.services.keys.current:
            return (*headers, (ROTATED_HEADER, "true"))
        return headers

    def _charged(self, problem: Problem, peer: Peer, size: int) -> Problem:
        """Counts a useless envelope against its address.

        Past the limit, those connections of the address that have sent one are refused before anything is opened.
        """
        if problem.reason in ("malformed", "unsupported", "unauthenticated"):
            peer.conduct.has_failed = True
            if wait := self.services.rates.overdraw(
                rates.FAILURES, peer.client, 1 + size // _BYTES_PER_FAILURE
            ):
                return problems.too_many_failures(wait)
        return problem

    async def after_written(self, response: Response) -> None:
        if response.after_written:
            with self._faults.reported("deleting mail that has been handed over"):
                await response.after_written()

    def too_large(self, conduct: Conduct) -> Response:
        self.services.accounts.log_refusal("too_large")
        return self.refuse(problems.too_large(self.services.settings.envelope_max_bytes), conduct)

    def refuse(self, problem: Problem, conduct: Conduct) -> Response:
        """For an envelope that was not opened."""
        self._count(problem)
        version = conduct.version or self._versions[-1]
        key = (version, problem.code, problem.comment, problem.retry_after)
        if (response := self._reports.get(key)) is None:
            response = self._reports[key] = version.refusal(problem)
        return response

    def _count(self, problem: Problem) -> None:
        log.debug("refused a request: %s", problem.reason)
        self.services.instruments.refused(problem.reason)

    def _as_problem(self, error: Exception) -> Problem:
        match error:
            case Problem():
                return error
            case ResolutionBusy():
                return problems.unavailable(str(error))
            case EnvelopeError():
                return problems.malformed(str(error), error.code)
            case StoreFull():
                return problems.store_full()
            case Fault():
                self._faults.report("a request", error)
                return problems.unavailable(
                    "The mediator's store has a fault, which its log names. A retry is safe."
                )
            case StoreError() | TimeoutError():
                log.debug("the store did not serve a request: %s", error)
                return problems.unavailable()
        log.error("a request failed", exc_info=error)
        return problems.internal()
