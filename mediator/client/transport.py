"""Carrying an envelope to a mediator, over HTTP or NATS, and when to try again."""

import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from os import PathLike
from pathlib import Path
from typing import Protocol, TypeVar

import aiohttp
import anyio

from bridge.errors import Denied, Unavailable
from bridge.link.options import NatsOptions
from bridge.link.requests import OverMaxPayload, Requester
from mediator.client.errors import NoRoute, TooLarge, Unreachable, WalletError
from mediator.didcomm.v2.message import ENCRYPTED_TYPE
from mediator.net.backoff import Backoff
from mediator.net.http import Answer, Cause, NoAnswer, request

T = TypeVar("T")

REQUEST_TIMEOUT_SECONDS = 30.0
MAX_REPLY_BYTES = 64 * 2**20
BACKOFF = Backoff(first=0.25, longest=30.0)
NATS_SCHEMES = ("nats://", "tls://")


class Transport(Protocol):
    async def post(self, envelope: bytes) -> Answer: ...

    async def describe(self) -> Answer:
        """Ask for the JSON in which a mediator publishes its DID."""


@dataclass(frozen=True)
class Http:
    session: aiohttp.ClientSession
    url: str

    async def post(self, envelope: bytes) -> Answer:
        return await self._request(envelope, {"Content-Type": ENCRYPTED_TYPE})

    async def describe(self) -> Answer:
        return await self._request(None, {"Accept": "application/json"})

    async def _request(self, body: bytes | None, headers: dict[str, str]) -> Answer:
        try:
            return await request(self.session, self.url, body, headers, max_bytes=MAX_REPLY_BYTES)
        except NoAnswer as error:
            raise no_answer(self.url, error.cause) from None


def no_answer(url: str, cause: Cause) -> WalletError:
    match cause:
        case Cause.BAD_URL:
            return NoRoute(f"{url!r} is not an http or https URL.")
        case Cause.NOT_ALLOWED:
            return NoRoute(f"{url!r} is not a public address. Pass private_routes=True to allow it.")
        case Cause.TOO_LARGE:
            return WalletError(f"The reply from {url!r} is larger than {MAX_REPLY_BYTES} bytes.")
    return Unreachable(f"{url!r} did not answer: {cause}.")


@dataclass(frozen=True)
class Nats:
    """How an agent inside the mediator's NATS system signs in."""

    # One server, or several with commas between. It may hold a user and a password, or a token.
    url: str = field(repr=False)
    # The name that the user's permissions were made for. Replies come to `_INBOX_<name>`.
    name: str | None = None
    prefix: str = "mediator"
    creds_file: str | PathLike[str] | None = None
    nkey_file: str | PathLike[str] | None = None
    tls: ssl.SSLContext | None = None
    tls_first: bool = False


class NatsTransport:
    def __init__(self, access: Nats) -> None:
        options = NatsOptions(
            tuple(url.strip() for url in access.url.split(",")),
            access.prefix,
            creds_file=Path(access.creds_file).expanduser() if access.creds_file else None,
            nkey_file=Path(access.nkey_file).expanduser() if access.nkey_file else None,
            tls=access.tls,
            tls_first=access.tls_first,
        )
        self._requester = Requester(options, f"_INBOX_{access.name}" if access.name else "_INBOX")

    async def post(self, envelope: bytes) -> Answer:
        try:
            headers, body = await self._requester.request(envelope, REQUEST_TIMEOUT_SECONDS)
        except OverMaxPayload as error:
            raise TooLarge(len(envelope), error.limit) from None
        except Denied as error:
            raise WalletError(f"NATS refused the wallet: {error}.") from None
        except Unavailable as error:
            raise Unreachable(f"The mediator did not answer over NATS: {error}.") from None
        status = headers.get("Mediator-Status", "")
        return Answer(int(status) if status.isdecimal() else HTTPStatus.BAD_GATEWAY, headers, body)

    async def describe(self) -> Answer:
        return await self.post(b"")

    async def aclose(self) -> None:
        await self._requester.aclose()


async def with_retries(attempt: Callable[[], Awaitable[T]], patience: float) -> T:
    """Repeat after passing failures, as long as the next attempt would start within `patience` seconds."""
    deadline, failures = anyio.current_time() + patience, 0
    while True:
        try:
            return await attempt()
        except WalletError as error:
            failures += 1
            pause = BACKOFF.pause(failures, error.retry_after)
            if not error.passing or anyio.current_time() + pause > deadline:
                raise
        await anyio.sleep(pause)
