"""One envelope and its answer, in the terms that both versions of DIDComm share."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol

import anyio
from msgspec import Struct

from bridge.link.faults import Faults
from bridge.log.record import Mail
from bridge.mail.reader import DELIVERY_BYTES
from bridge.records import StoreKeys
from mediator.config.settings import Settings
from mediator.didcomm.resolver import Resolver
from mediator.keys.identities import Identities
from mediator.outbound.service import Outbound
from mediator.protocols import problems
from mediator.protocols.accounts import Accounts, AccountView
from mediator.protocols.outgoing import Claim, Outgoing
from mediator.protocols.problems import Problem
from mediator.protocols.rates import Rates
from mediator.protocols.shares import Share
from mediator.telemetry.instruments import Instruments

# The headers of a delivery and of its envelope, with DIDs of the greatest length.
_DELIVERY_FRAME_BYTES = 96 * 1024
# How long a pickup waits for room. It ends well within the deadline of a request.
_ROOM_SECONDS = 8


@dataclass(frozen=True, slots=True)
class Services:
    settings: Settings
    accounts: Accounts
    identities: Identities
    keys: StoreKeys
    resolver: Resolver
    rates: Rates
    instruments: Instruments
    outbound: Outbound
    faults: Faults
    outgoing: Outgoing = field(default_factory=Outgoing)


# Writes a frame. Returns false if the socket has gone.
SendFrame = Callable[[bytes], Awaitable[bool]]
# Delivers mail as it arrives, and returns when the account may have no more.
DeliverAll = Callable[[SendFrame], Coroutine[None, None, None]]
# Entered to go live.
LiveDelivery = AbstractAsyncContextManager[DeliverAll]


class Socket(Protocol):
    # Whether frames go out as binary, not text. None until a protocol has decided, which counts as text.
    binary: bool | None
    # What the protocols remember for as long as the socket lasts.
    memory: dict[str, object]

    def is_live(self, mailbox: str) -> bool: ...

    async def go_live(self, mailbox: str, delivery: LiveDelivery) -> None: ...

    def end_live(self, mailbox: str) -> None: ...

    async def send(self, frame: bytes) -> bool:
        """For a handler, whose frames go out before its reply."""

    async def round_trip(self) -> None:
        """Sends a ping frame, and returns when it is answered. The peer has then read every frame before it."""


@dataclass(slots=True)
class Conduct:
    """What is known of one connection."""

    has_failed: bool = False
    # The DIDComm version of its last envelope. A wallet may fail on a refusal in the other version.
    version: "DidcommVersion | None" = None


# `Peer` and `Response` are made for every request. As structs they take a tenth of a frozen dataclass's time.
class Peer(Struct, frozen=True):
    # The network address that limits count by. None for an exempt one, and for a client inside the NATS system.
    client: str | None
    share: Share
    conduct: Conduct
    socket: Socket | None = None
    max_reply_bytes: int | None = None
    # Whether the request came under the media type that DIDComm v1 had at first.
    uses_older_type: bool = False

    @property
    def room_for_mail(self) -> int:
        """How many bytes of mail one reply can hold, once it is encrypted and base64 encoded."""
        if self.max_reply_bytes is None:
            return DELIVERY_BYTES
        return min(DELIVERY_BYTES, (self.max_reply_bytes - _DELIVERY_FRAME_BYTES) * 3 // 4)


class Response(Struct, frozen=True):
    status: int = 200
    body: bytes = b""
    content_type: str = ""
    retry_after: int | None = None
    # Called once the body has been written in full to a connection that is still open. On a socket, that is
    # when a ping sent after it has been answered.
    after_written: Callable[[], Awaitable[None]] | None = None
    # For HTTP and NATS. Their values are ours, never a peer's text.
    headers: tuple[tuple[str, str], ...] = ()
    # Closes a socket, for a wallet that would not repeat its request but does reconnect.
    hang_up: bool = False


NO_REPLY = Response()


class Forward(Struct, frozen=True):
    # The recipient's name, in canonical form.
    name: str
    payloads: list[bytes]
    expires: float | None
    # Whether the recipient is the mediator itself, so that the payload is a further forward.
    is_for_us: bool


class Request(ABC):
    """An envelope that has been opened. Each version of DIDComm adds its message, its handlers and its replies."""

    # Opens a forward of either version that came inside this one. The dispatcher sets it.
    unwrap: Callable[[bytes, Peer], Awaitable[Forward | None]]

    def __init__(self, services: Services, peer: Peer, size: int, fingerprint: bytes) -> None:
        self.services = services
        self.peer = peer
        self.size = size
        # The same for every replay of the envelope.
        self.fingerprint = fingerprint
        # The message's type as it is implemented here, or None if it is not. Metrics name its last segment.
        self.known_type: str | None = None
        # The generation of the mediator's keys that the envelope was addressed to, if it was to one of them.
        self.key_generation: int | None = None
        # One for each message of a forward. By it, support finds the message that a sender asks about.
        self.receipts: list[str] = []
        # Room for the mail in its reply, until that is packed.
        self.claim: Claim | None = None

    @property
    @abstractmethod
    def sender(self) -> str:
        """The DID or key that the envelope proves, as it was spelled. Raises if it proves none."""

    @property
    @abstractmethod
    def sender_name(self) -> str:
        """The same, in canonical form."""

    @property
    @abstractmethod
    def counts_as_request(self) -> bool:
        """False for pickup, which is never limited, and for a forward, which is charged by what it holds."""

    @abstractmethod
    async def answer(self) -> Response:
        """Runs the handler of a known type, and packs its reply."""

    @abstractmethod
    async def refusal(self, problem: Problem) -> Response:
        """The problem report for this message."""

    async def account(self) -> AccountView:
        account = await self.services.accounts.owned_by(self.sender_name)
        if account is None:
            raise problems.not_enrolled()
        return await self.admitted(account)

    async def admitted(self, account: AccountView) -> AccountView:
        if account.record.blocked:
            raise problems.blocked()
        await self.signed_in(account)
        return account

    def new_claim(self) -> Claim:
        return Claim(self.services.outgoing, self.peer.share)

    async def fetch(
        self, account: AccountView, limit: int, name: str | None = None, after: str | None = None
    ) -> list[Mail]:
        """The mail for this request's reply, once there is room for it."""
        if await account.mailbox.is_still_empty():
            return []
        outgoing, share, wanted = self.services.outgoing, self.peer.share, self.peer.room_for_mail
        # A batch always has one message, which is smaller than the envelope that it came in.
        largest = self.services.settings.envelope_max_bytes
        if outgoing.batch_bytes(share, largest) < largest:
            largest = await account.mailbox.largest()
        claim = self.claim = self.claim or self.new_claim()

        def needed() -> int:
            return max(largest, outgoing.batch_bytes(share, wanted))

        if not claim.take_now(needed()):
            with anyio.move_on_after(_ROOM_SECONDS) as waiting:
                await claim.take(needed)
            if waiting.cancelled_caught:
                raise problems.busy()
        batch = await account.mailbox.fetch(
            limit, name, outgoing.batch_bytes(share, min(wanted, claim.size)), after
        )
        claim.resize(sum(mail.entry.size for mail in batch))
        return batch

    async def signed_in(self, account: AccountView) -> None:
        outbound, mailbox = self.services.outbound, account.mailbox.id
        outbound.heard_from(mailbox, account.record)
        if not self.counts_as_request:
            outbound.collecting(mailbox, account.record)
        await account.note_request(self.sender, self.key_generation)


class DidcommVersion(Protocol):
    """DIDComm v1 or v2."""

    def recognises(self, envelope: bytes) -> bool: ...

    async def open(self, envelope: bytes, peer: Peer) -> Request: ...

    def read_forward(self, request: Request) -> Forward | None:
        """None unless the request, which `open` has given, is a forward."""

    def refusal(self, problem: Problem) -> Response:
        """The problem report for an envelope that was not opened."""
