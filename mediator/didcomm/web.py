"""did:web. A stranger chooses the host, so the fetch may reach nothing but public HTTPS servers."""

import asyncio
import re
from dataclasses import dataclass
from http import HTTPStatus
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
from mediator.net.addresses import Guard, is_public
from mediator.net.http import Answer, Cause, NoAnswer, open_session, request

DID_WEB = "did:web:"

_DID = re.compile(r"did:web:([A-Za-z0-9.-]{1,253})(?:%3[Aa](\d{1,5}))?((?::[A-Za-z0-9._%-]+)*)")
_DOCUMENT = msgspec.json.Decoder(dict[str, Any])
_HEADERS = {"Accept": "application/did+json, application/json"}
_REDIRECTS = (301, 302, 303, 307, 308)
# Failures that trying again would not mend. After any other, the host is only busy.
_LASTING = {
    Cause.BAD_URL: "A did:web leads to an invalid URL.",
    Cause.NO_SUCH_HOST: "A did:web host does not exist.",
    Cause.NOT_ALLOWED: "A did:web host has no public address.",
    Cause.TLS: "A did:web host has no valid TLS certificate.",
    Cause.TOO_LARGE: f"A did:web document is larger than {WEB_MAX_DOCUMENT_BYTES} bytes.",
}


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
    may_dial: Guard = is_public
    timeout: float = WEB_TIMEOUT_SECONDS

    async def fetch(self, did: str) -> Document:
        document = parse(await self._download(document_url(did)), _DOCUMENT, "A did:web document", BAD_DID)
        if document.get("id") != did:
            raise EnvelopeError("A did:web document is that of another DID.", BAD_DID)
        return Document.from_json(document, did)

    async def _download(self, url: URL) -> bytes:
        session = open_session(self.may_dial, self.timeout, dns=self.dns, tls=self.tls)
        try:
            async with asyncio.timeout(self.timeout), session:
                answer = await _follow(session, url)
        except TimeoutError:
            raise ResolutionBusy("A did:web host did not answer in time.") from None
        except ValueError:
            raise EnvelopeError(_LASTING[Cause.BAD_URL], BAD_DID) from None
        except NoAnswer as error:
            if error.cause in _LASTING:
                raise EnvelopeError(_LASTING[error.cause], BAD_DID) from None
            raise ResolutionBusy(f"A did:web host could not be reached: {error}.") from None
        if answer.status == HTTPStatus.TOO_MANY_REQUESTS or answer.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise ResolutionBusy("A did:web host is unavailable.")
        if answer.status != HTTPStatus.OK:
            raise EnvelopeError("A did:web host does not serve the document.", BAD_DID)
        return answer.body


async def _follow(session: aiohttp.ClientSession, url: URL) -> Answer:
    for _ in range(1 + WEB_MAX_REDIRECTS):
        answer = await request(session, url, headers=_HEADERS, max_bytes=WEB_MAX_DOCUMENT_BYTES)
        if answer.status not in _REDIRECTS or "Location" not in answer.headers:
            return answer
        url = url.join(URL(answer.headers["Location"]))
        if url.scheme != "https":
            raise EnvelopeError("A did:web host redirects away from HTTPS.", BAD_DID)
    raise EnvelopeError(f"A did:web host redirects more than {WEB_MAX_REDIRECTS} times.", BAD_DID)
