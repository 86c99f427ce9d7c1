"""did:web. A stranger chooses the host, so the fetch may reach nothing but public HTTPS servers."""

import asyncio
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from ssl import SSLContext
from typing import Any

import aiohttp
import msgspec
from aiohttp.abc import AbstractResolver
from yarl import URL

from mediator.didcomm.document import Document
from mediator.didcomm.encoding import parse
from mediator.didcomm.errors import BAD_DID, EnvelopeError, ResolutionBusy
from mediator.didcomm.limits import WEB_MAX_DOCUMENT_BYTES, WEB_MAX_REDIRECTS, WEB_TIMEOUT_SECONDS

DID_WEB = "did:web:"

_DID = re.compile(r"did:web:([A-Za-z0-9.-]{1,253})(?:%3[Aa](\d{1,5}))?((?::[A-Za-z0-9._%-]+)*)")
_DOCUMENT = msgspec.json.Decoder(dict[str, Any])
_HEADERS = {"Accept": "application/did+json, application/json", "Accept-Encoding": "identity"}
_REDIRECTS = (301, 302, 303, 307, 308)

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# Not public, although `is_global` says so in some Python versions or in all. The first is Azure's host agent.
_NOT_PUBLIC = [
    ip_network(network)
    for network in (
        "168.63.129.16/32",
        "192.0.0.0/24",
        "192.88.99.0/24",
        "2001::/23",
        "2002::/16",
        "3fff::/20",
    )
]


def is_public(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            address = IPv4Address(address.packed[-4:])
        elif address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in net for net in _NOT_PUBLIC)


def document_url(did: str) -> URL:
    match = _DID.fullmatch(did)
    try:
        if match:
            host, port, path = match.groups()
            return URL(f"https://{host}:{port or 443}{path.replace(':', '/') or '/.well-known'}/did.json")
    except ValueError:
        pass
    raise EnvelopeError("A did:web is malformed.", BAD_DID)


@dataclass(frozen=True)
class WebFetcher:
    dns: AbstractResolver | None = None
    tls: SSLContext | None = None
    may_dial: Callable[[str], bool] = is_public
    timeout: float = WEB_TIMEOUT_SECONDS

    async def fetch(self, did: str) -> Document:
        document = parse(await self._download(document_url(did)), _DOCUMENT, "A did:web document", BAD_DID)
        if document.get("id") != did:
            raise EnvelopeError("A did:web document is that of another DID.", BAD_DID)
        return Document.from_json(document, did)

    async def _download(self, url: URL) -> bytes:
        last_dial_allowed = True

        # Every connection starts here, after DNS: rebinding, IP literals and redirects all pass this way.
        def open_socket(target: aiohttp.AddrInfoType) -> socket.socket:
            nonlocal last_dial_allowed
            family, kind, protocol, _, address = target
            last_dial_allowed = self.may_dial(str(address[0]))
            if not last_dial_allowed:
                raise PermissionError
            return socket.socket(family, kind, protocol)

        connector = aiohttp.TCPConnector(
            resolver=self.dns, ssl=self.tls or True, socket_factory=open_socket, use_dns_cache=False
        )
        session = aiohttp.ClientSession(
            connector=connector,
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=False,
        )
        try:
            async with asyncio.timeout(self.timeout), session:
                return await _follow(session, url)
        except TimeoutError:
            raise ResolutionBusy("A did:web host did not answer in time.") from None
        except aiohttp.ClientSSLError:
            raise EnvelopeError("A did:web host has no valid TLS certificate.", BAD_DID) from None
        except ValueError:
            raise EnvelopeError("A did:web leads to an invalid URL.", BAD_DID) from None
        except (aiohttp.ClientError, OSError) as error:
            if not last_dial_allowed:
                raise EnvelopeError("A did:web host has no public address.", BAD_DID) from None
            if isinstance(error, aiohttp.ClientConnectorDNSError) and error.errno == socket.EAI_NONAME:
                raise EnvelopeError("A did:web host does not exist.", BAD_DID) from None
            raise ResolutionBusy("A did:web host could not be reached.") from None


async def _follow(session: aiohttp.ClientSession, url: URL) -> bytes:
    for _ in range(1 + WEB_MAX_REDIRECTS):
        async with session.get(url, allow_redirects=False) as response:
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return await _read(response)
            url = url.join(URL(response.headers["Location"]))
        if url.scheme != "https":
            raise EnvelopeError("A did:web host redirects away from HTTPS.", BAD_DID)
    raise EnvelopeError(f"A did:web host redirects more than {WEB_MAX_REDIRECTS} times.", BAD_DID)


async def _read(response: aiohttp.ClientResponse) -> bytes:
    if response.status == HTTPStatus.TOO_MANY_REQUESTS or response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        raise ResolutionBusy("A did:web host is unavailable.")
    if response.status != HTTPStatus.OK:
        raise EnvelopeError("A did:web host does not serve the document.", BAD_DID)
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > WEB_MAX_DOCUMENT_BYTES:
            raise EnvelopeError(f"A did:web document is larger than {WEB_MAX_DOCUMENT_BYTES} bytes.", BAD_DID)
    return bytes(body)
