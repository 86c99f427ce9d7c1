"""What a DIDComm v1 handler is given, and how its reply travels."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from bridge.accounts.connections import Connection
from bridge.concurrency import OnceAMinute
from mediator.didcomm.v1.envelope import ENCRYPTED_TYPE, OLDER_TYPE, Opened, pack, well_formed
from mediator.didcomm.v1.keys import Verkey
from mediator.didcomm.v1.message import (
    FORWARD,
    PREFIX,
    Outgoing,
    decode_message,
    encode_message,
    new_message,
    read_fields,
    wrap_in_forwards,
)
from mediator.protocols import problems
from mediator.protocols.accounts import AccountView
from mediator.protocols.charging import charged
from mediator.protocols.problems import Problem
from mediator.protocols.request import NO_REPLY, Peer, Request, Response, Services
from mediator.protocols.v1.own_keys import Addressed

log = logging.getLogger(__name__)

T = TypeVar("T")

Handler = Callable[["V1Request"], Awaitable[Outgoing | None]]

# The name under which both Credo and ACA-Py know the problem report of RFC 0035.
NOTIFICATION = f"{PREFIX}notification/1.0"

# Refusals that the delivery log has no event for.
_UNLOGGED = ("malformed", "busy", "unavailable", "internal")
_warnings = OnceAMinute()


def warn_of(problem: Problem) -> None:
    """Credo ignores HTTP statuses, so its user takes a refused forward for sent. The operator at least must know."""
    if problem.reason in _UNLOGGED and _warnings.is_due(problem.reason):
        log.warning("refused a DIDComm v1 envelope, which its sender may not notice: %s", problem.comment)


def no_connection() -> Problem:
    return Problem("unauthenticated", 403, "e.p.trust", "This message must be sent over a connection.")


def is_passing(problem: Problem) -> bool:
    return problem.retry_after is not None or problem.status >= 500


class V1Request(Request):
    handler: Handler
    is_limited = True
    # Whether the wallet waits for mail on this socket from now on, and will not ask for it again.
    starts_delivery = False
    after_written: Callable[[], Awaitable[None]] | None = None
    # Sent in place of the handler's reply: an envelope that needs no packing.
    bare_reply = b""

    def __init__(
        self, services: Services, peer: Peer, size: int, opened: Opened, addressed: Addressed
    ) -> None:
        super().__init__(services, peer, size, opened.fingerprint)
        self.opened = opened
        self.addressed = addressed
        self.key_generation = addressed.generation
        self.message = decode_message(opened.plaintext)
        self._connection: Connection | None = None
        accounts, sender = services.accounts, opened.sender if addressed.peer else None
        self.is_on_connection = sender is not None and accounts.connections.is_for(
            accounts.hash_name(sender.did), opened.recipient.public.point, addressed.peer
        )

    @property
    def sender_key(self) -> Verkey:
        if self.opened.sender is None:
            raise problems.unauthenticated()
        return self.opened.sender

    @property
    def sender(self) -> str:
        """Only the key of its own connection proves a sender.

        Every recipient of an authcrypt envelope can write to the other recipients in the sender's name. So a
        wallet's contact could pose as it towards any key of ours that the contact knows.
        """
        name = self.sender_key.did
        if not self.is_on_connection:
            raise no_connection()
        return name

    @property
    def sender_name(self) -> str:
        return self.sender

    @property
    def counts_as_request(self) -> bool:
        return self.is_limited

    @property
    def has_return_route(self) -> bool:
        return self.message.return_route in ("all", "thread")

    async def account_if_any(self) -> AccountView | None:
        """For a message that anyone may send. Looking the account up counts as hearing from it."""
        account = await self.services.accounts.owned_by(self.sender_name) if self.is_on_connection else None
        return await self.admitted(account) if account else None

    async def connection(self) -> Connection | None:
        if self._connection is None and self.is_on_connection:
            self._connection = (
                self.addressed.connection
                or await self.services.accounts.connections.connection(self.opened.recipient.public.point)
            )
        return self._connection

    def answer_over(self, connection: Connection) -> None:
        """For a handshake's request, which brings the connection with it."""
        self._connection = connection

    def fields(self, shape: type[T]) -> T:
        return read_fields(self.opened.plaintext, shape)

    def reply(self, message_type: str, fields: dict[str, Any] | None = None) -> Outgoing:
        return new_message(message_type, fields, thid=self.message.thid)

    def pack(self, reply: Outgoing) -> bytes:
        """From the key that was addressed, and with the prefix that the sender writes."""
        plaintext = encode_message(reply, legacy_prefix=self.message.has_legacy_prefix)
        return pack(plaintext, self.sender_key, self.opened.recipient, padded=self.opened.padded)

    def as_envelope(self, mail: bytes) -> bytes:
        """Puts mail that is no envelope into one. A wallet would fail on it otherwise, and on all that came with it."""
        return well_formed(mail) or pack(mail, self.sender_key, padded=self.opened.padded)

    @property
    def _media_type(self) -> str:
        return OLDER_TYPE if self.peer.uses_older_type else ENCRYPTED_TYPE

    async def answer(self) -> Response:
        reply = await charged(self.handler, self)
        body = self.bare_reply or (self.pack(reply) if reply else b"")
        if not body or await self._posted(body):
            return NO_REPLY
        return Response(200, body, self._media_type, after_written=self.after_written)

    async def _posted(self, envelope: bytes) -> bool:
        """Posts the reply if the agent has an endpoint and asked for no return route. Returns whether it did."""
        if self.has_return_route or not (connection := await self.connection()) or not connection.endpoint:
            return False
        wrapped = wrap_in_forwards(
            envelope, self.sender_key, [Verkey(key) for key in connection.routing_keys]
        )
        self.services.outbound.replies.post(connection.endpoint, wrapped, self._media_type, self.peer.client)
        return True

    async def refusal(self, problem: Problem) -> Response:
        report, passing = self._report(problem), is_passing(problem)
        if self.known_type == FORWARD:
            warn_of(problem)
        if self.opened.sender is None:
            # Credo throws on a frame that is no envelope.
            body = b"" if self.peer.socket else encode_message(report)
            return Response(problem.status, body, "application/json", problem.retry_after)
        body = self.pack(report)
        # An agent that reads only the status tries again after an error, which helps only if the problem passes.
        if not passing:
            with self.services.faults.reported("looking up where to post a problem report"):
                if await self._posted(body):
                    return NO_REPLY
        hang_up = passing and self.starts_delivery
        return Response(problem.status, body, self._media_type, problem.retry_after, hang_up=hang_up)

    def _report(self, problem: Problem) -> Outgoing:
        protocol, _, name = (self.known_type or "").rpartition("/")
        if name == "request":
            # The handshakes have a report of their own (RFC 0023 and 0160).
            code = "request_processing_error" if is_passing(problem) else "request_not_accepted"
            description = {"code": code, "en": problem.comment}
            fields = {"problem-code": code, "explain": problem.comment, "description": description}
            return self.reply(f"{protocol}/problem_report", fields)
        description = {"code": problem.code, "en": problem.comment}
        thread = {"thid": self.message.thid, "pthid": self.message.id}  # aries-vcx reads none without `thid`.
        return new_message(f"{NOTIFICATION}/problem-report", {"description": description}, **thread)
