"""The wallet: one account at one mediator. This is the public face; each part has a file of its own."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from math import ceil
from typing import Any, NoReturn, Self

import aiohttp
import anyio

from mediator.client import devices, files
from mediator.client.account import RemoteAccount
from mediator.client.correspondents import Correspondents
from mediator.client.discovery import MediatorInfo
from mediator.client.errors import NoRoute, WalletError
from mediator.client.handling import DeadLetterHandler, Handler, Handlers, UnreadableHandler
from mediator.client.home import Home
from mediator.client.key_store import KeyPlace, Keys
from mediator.client.link import PROTOCOLS
from mediator.client.mail import Batch, Letter, Sent, Status, Unreadable
from mediator.client.mailbox import RemoteMailbox
from mediator.client.receiving import Memory, Receiver
from mediator.client.sending import Sender, split_headers
from mediator.client.transport import REQUEST_TIMEOUT_SECONDS, Nats, with_retries
from mediator.didcomm.dids import did_of
from mediator.didcomm.identity import Identity
from mediator.didcomm.resolver import Resolver
from mediator.didcomm.v2.message import new_message
from mediator.didcomm.web import WebFetcher
from mediator.net.addresses import is_public
from mediator.net.http import open_session

BASIC_MESSAGE = PROTOCOLS + "basicmessage/2.0/message"


@dataclass(frozen=True)
class _Parts:
    """What exists only while the wallet is open."""

    home: Home
    account: RemoteAccount
    mailbox: RemoteMailbox
    sender: Sender
    # For hosts that a peer chose.
    abroad: aiohttp.ClientSession
    exit: AsyncExitStack


class Wallet:
    """Use as `async with Wallet(url, key_file) as wallet`.

    `url` is the mediator's URL, DID or invitation URL, or its NATS system. `key_file` is a path or a KeyStore:
    keys are read from it, and written there before they are first used. `identity` is a DID of the caller's own
    to be the account. A request is repeated for up to `patience` seconds while the other side is away or busy.
    Peers choose the hosts that the wallet dials for them, so those must be public unless `private_routes` is set.
    """

    def __init__(
        self,
        url: str | Nats,
        key_file: KeyPlace | None = None,
        *,
        identity: Identity | None = None,
        patience: float = 30.0,
        private_routes: bool = False,
    ) -> None:
        self.url = url
        self._patience = patience
        self._private_routes = private_routes
        self._keys = Keys(key_file, identity)
        self._correspondents = Correspondents(self._keys)
        self._memory = Memory()
        self._parts: _Parts | None = None

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            self._keys.open()
            stack.callback(self._keys.close)
            may_dial = None if self._private_routes else is_public
            resolver = Resolver(web=WebFetcher(may_dial=may_dial or (lambda _: True)))
            stack.push_async_callback(resolver.aclose)
            at_home = await stack.enter_async_context(open_session(None, REQUEST_TIMEOUT_SECONDS))
            abroad = await stack.enter_async_context(open_session(may_dial, REQUEST_TIMEOUT_SECONDS))
            home = Home(self.url, self._keys, at_home, resolver)
            stack.push_async_callback(home.aclose)
            account = RemoteAccount(home, self._keys, self._patience)
            mailbox = RemoteMailbox(account, self._keys, self._correspondents, resolver)
            sender = Sender(home, account, self._keys, self._correspondents, abroad)
            self._parts = _Parts(home, account, mailbox, sender, abroad, stack.pop_all())
        return self

    async def __aexit__(self, *_: object) -> None:
        parts, self._parts = self._open, None
        with anyio.CancelScope(shield=True):
            await parts.exit.aclose()

    @property
    def _open(self) -> _Parts:
        if self._parts is None:
            raise WalletError("The wallet is not open. Use it inside `async with`.")
        return self._parts

    @property
    def patience(self) -> float:
        return self._patience

    @patience.setter
    def patience(self, seconds: float) -> None:
        self._patience = seconds
        if self._parts:
            self._parts.account.patience = seconds

    # Keys

    @property
    def did(self) -> str:
        """The account's DID. Unless it is the caller's own, it names no mediator: give peers an address."""
        return self._keys.ring.account.did

    @property
    def addresses(self) -> list[str]:
        """The main address first."""
        ring = self._keys.ring
        return [*filter(None, [ring.main]), *(own.did for own in ring.addresses if own.did != ring.main)]

    def save(self, key_file: KeyPlace) -> None:
        """Write the keys to a new file or an empty store, and keep that up to date from now on."""
        self._keys.move_to(key_file)

    # The account

    async def info(self) -> MediatorInfo:
        """The mediator's DID and limits."""
        return await with_retries(self._open.home.info, self.patience)

    async def enrol(self, invitation_code: str | None = None) -> str:
        """Ask for mediation, register whatever the mediator lacks, and return the main address.

        Safe to repeat at every start.
        """
        return await self._open.account.enrol(invitation_code)

    async def new_address(self, peer: str | None = None) -> str:
        """Make and register another DID whose mail comes to this wallet. `send` will use it for `peer`."""
        address = await self._open.account.new_address()
        if peer:
            self._correspondents.note(peer, address)
        return address

    async def renew_address(self, address: str) -> str:
        """After the mediator has rotated its keys, the successor of an address. Mail from it has `from_prior`."""
        return await self._open.account.renew(address)

    async def register(self, did: str) -> None:
        await self._open.account.register(did)

    async def unregister(self, did: str) -> None:
        """Have new mail for `did` refused. Its keys are kept, for mail that is already queued."""
        await self._open.account.unregister(did)

    async def registered(self) -> list[str]:
        """The DIDs that the mediator routes to this account."""
        return await self._open.account.registered()

    async def rotate(self) -> str:
        """Move the account, with its mail and addresses, to a new DID with new keys."""
        return await self._open.account.rotate()

    async def register_device(
        self, token: str, *, service: devices.Service = "fcm", platform: str = "android"
    ) -> None:
        """Have this phone woken when mail waits, in place of any other."""
        await devices.set_device(self._open.account, service, token, platform)

    async def device(self) -> devices.Device | None:
        return await devices.get_device(self._open.account)

    async def unregister_device(self) -> None:
        if device := await self.device():
            await devices.set_device(self._open.account, device.service, None, None)

    # Sending

    async def send(
        self,
        to: str,
        body: dict[str, Any],
        *,
        type: str = BASIC_MESSAGE,
        sender: str | None = None,
        anonymous: bool = False,
        expires_in: float | None = None,
        headers: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Sent:
        """Encrypt a message for the DID `to`, and return it once the first hop has accepted it.

        It is sent as `sender`: by default the address that this peer knows, and to a stranger the main one.
        `fields` are those of Message, and `headers` may have any name.
        """
        known, further = split_headers(headers or {})
        if expires_in is not None:
            fields["expires_time"] = ceil(time.time() + expires_in)
        message = new_message(type, body, to=[did_of(to)], **known | fields)
        return await self._open.sender.send(message, to, further, sender, anonymous=anonymous)

    async def reply(self, letter: Letter, body: dict[str, Any], **options: Any) -> Sent:
        """`send` to the letter's sender, from the address that it wrote to and in its thread."""
        if letter.sender is None:
            raise NoRoute("The letter is anonymous, so there is nobody to reply to.")
        message = letter.message
        options = {"thid": message.thid or message.id, "pthid": message.pthid} | options
        return await self.send(letter.sender, body, sender=letter.recipient, **options)

    async def download(
        self, file: files.SharedFile, target: files.FilePath, *, max_bytes: int = files.MAX_DOWNLOAD_BYTES
    ) -> None:
        """Fetch a file that a letter offers, check it, and write it decrypted to `target`."""
        await with_retries(lambda: files.download(self._open.abroad, file, target, max_bytes), self.patience)

    # Receiving

    async def receive(
        self,
        handler: Handler,
        *,
        live: bool = True,
        interval: float = 5.0,
        concurrency: int = 1,
        on_unreadable: UnreadableHandler | None = None,
        on_dead_letter: DeadLetterHandler | None = None,
        max_attempts: int = 5,
    ) -> NoReturn:
        """Pass each letter to `handler` until cancelled, and acknowledge it once the handler has returned.

        Up to `concurrency` handlers run at once, each for another sender. A letter whose handler raised is tried
        again after `interval`, which is also the time between polls, and then after ever longer pauses. After
        `max_attempts` it goes to `on_dead_letter`, if there is one. An envelope that cannot be opened stays queued
        unless `on_unreadable` returns.
        """
        handlers = Handlers(handler, on_unreadable, on_dead_letter, max_attempts, concurrency, interval)
        home, receiver = self._open.home, Receiver(self._open.mailbox, handlers, self._memory, once=False)
        await receiver.receive(home, on_socket=live and not home.over_nats)

    async def drain(
        self,
        handler: Handler,
        *,
        interval: float = 5.0,
        concurrency: int = 1,
        on_unreadable: UnreadableHandler | None = None,
        on_dead_letter: DeadLetterHandler | None = None,
        max_attempts: int = 5,
    ) -> int:
        """As `receive`, for the mail that is queued now. Returns how many letters were handled.

        Without `on_dead_letter`, each letter gets one attempt.
        """
        handlers = Handlers(handler, on_unreadable, on_dead_letter, max_attempts, concurrency, interval)
        return await Receiver(self._open.mailbox, handlers, self._memory, once=True).drain()

    async def status(self, recipient: str | None = None) -> Status:
        return await self._open.mailbox.status(recipient)

    async def fetch(self, limit: int = 10, recipient: str | None = None) -> Batch:
        """The oldest mail. It stays queued, and comes again, until `ack` names it."""
        mailbox = self._open.mailbox
        items = await mailbox.open((await mailbox.request(limit, recipient=recipient)).attachments)
        return Batch(
            [item for item in items if isinstance(item, Letter)],
            [item for item in items if isinstance(item, Unreadable)],
        )

    async def ack(self, ids: Sequence[str]) -> Status:
        """Have the mediator delete mail for good."""
        return await self._open.mailbox.ack(ids)
