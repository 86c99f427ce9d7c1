"""Requests and replies between a wallet and a mediator."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec

from mediator.client.errors import Refused, WalletError
from mediator.client.transport import Transport
from mediator.didcomm.dids import did_of, same_did
from mediator.didcomm.errors import BAD_CRYPTO, EnvelopeError, ResolutionBusy
from mediator.didcomm.identity import Identity, Secrets
from mediator.didcomm.resolver import Resolver
from mediator.didcomm.v2.envelope import channel_to, seal, unpack
from mediator.didcomm.v2.message import Message, new_message
from mediator.net.http import Answer

T = TypeVar("T")

PROTOCOLS = "https://didcomm.org/"
PROBLEM_REPORT = PROTOCOLS + "report-problem/2.0/problem-report"
EMPTY = PROTOCOLS + "empty/1.0/empty"
MAX_DELIVERY_MESSAGES = 1000


@dataclass(frozen=True)
class Link:
    transport: Transport
    resolver: Resolver
    mediator: str
    identity: Identity

    async def seal(self, type: str, body: dict[str, Any], **headers: Any) -> tuple[str, bytes]:
        """The id and envelope of a request."""
        message = new_message(
            PROTOCOLS + type,
            body,
            from_=self.identity.did,
            to=[did_of(self.mediator)],
            return_route="all",
            **headers,
        )
        try:
            return message.id, seal(message, await channel_to(self.identity, self.mediator, self.resolver))
        except EnvelopeError as error:
            raise unusable(WalletError, "The mediator's DID", error) from error

    async def ask(self, type: str, body: dict[str, Any], **headers: Any) -> Message:
        """One attempt. Each is sealed anew: a mediator takes the same bytes again for a replay."""
        id, envelope = await self.seal(type, body, **headers)
        answer = await self.post(envelope)
        if not answer.body:
            return new_message(EMPTY, thid=id)
        reply = await self.open(answer.body)
        if reply.thid not in (None, id):
            raise WalletError("The mediator's reply belongs to another request.")
        return reply

    def as_stranger(self) -> "Link":
        """Under a throwaway DID. A forward does not tell a mediator who sent it, and nor should a question."""
        return replace(self, identity=Identity.generate())

    async def max_receive_bytes(self) -> int:
        """The largest envelope that the mediator takes, or 0 if it does not tell."""
        query = {"queries": [{"feature-type": "constraint", "match": "max_receive_bytes"}]}
        try:
            reply = await self.as_stranger().ask("discover-features/2.0/queries", query)
            return int(reply.body["disclosures"][0]["max_receive_bytes"])
        except WalletError as error:
            if error.passing:
                raise
            return 0
        except (LookupError, TypeError, ValueError):
            return 0

    async def post(self, envelope: bytes) -> Answer:
        answer = await self.transport.post(envelope)
        if not answer.ok:
            try:
                report = (await unpack(answer.body, Secrets([self.identity]), self.resolver)).message
            except EnvelopeError:
                # A proxy's error page, perhaps. The status still counts.
                raise Refused(answer.status, retry_after=answer.retry_after) from None
            raise _refusal(report, answer.status, answer.retry_after)
        return answer

    async def open(self, data: bytes) -> Message:
        """A message that is proven to come from the mediator. Raises Refused if it is a problem report."""
        try:
            opened = await unpack(
                data, Secrets([self.identity]), self.resolver, max_attachments=MAX_DELIVERY_MESSAGES
            )
        except EnvelopeError as error:
            raise unusable(WalletError, "The mediator's reply", error) from error
        if opened.message.type == PROBLEM_REPORT:
            raise _refusal(opened.message, HTTPStatus.OK, None)
        if not opened.sender or not same_did(opened.sender, self.mediator):
            raise WalletError("The reply is not authenticated by the mediator.")
        return opened.message


def unusable(kind: type[WalletError], what: str, cause: EnvelopeError) -> WalletError:
    error = kind(f"{what} cannot be used: {cause}")
    error.passing = isinstance(cause, ResolutionBusy)
    return error


def lacks_the_key(error: WalletError) -> bool:
    """Whether a mediator could not open an envelope, as when the DID that it was made for has been retired."""
    return isinstance(error, Refused) and error.code == BAD_CRYPTO


def _refusal(report: Message, status: int, retry_after: float | None) -> Refused:
    code, comment = (str(report.body.get(name, "")) or None for name in ("code", "comment"))
    return Refused(status, code, comment, retry_after)


def read_body(reply: Message, shape: Callable[..., T]) -> T:
    try:
        body: T = msgspec.convert(reply.body, shape)
    except msgspec.ValidationError as error:
        raise WalletError(f"The mediator's reply is not what the protocol specifies: {error}") from None
    return body
