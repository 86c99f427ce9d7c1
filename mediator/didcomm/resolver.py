"""DID resolution, behind caches that are bounded in bytes."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from hashlib import sha256

import msgspec
from cachetools import LRUCache, TLRUCache

from mediator.didcomm import limits
from mediator.didcomm.dids import canonical, did_of, is_short_form, same_did
from mediator.didcomm.document import Document
from mediator.didcomm.errors import EnvelopeError, ResolutionBusy
from mediator.didcomm.keys import PublicKey
from mediator.didcomm.methods import expand
from mediator.didcomm.web import DID_WEB, WebFetcher

# Documents are cached packed, under a hash of their DID, which makes them small and of known size.
_PACKED = msgspec.msgpack.Decoder(Document)
_ENTRY_OVERHEAD_BYTES = 480
_FAILURE_BYTES = 1024

_Outcome = bytes | EnvelopeError
# Finds a DID as it was once spelled to us, given its short form.
Spelling = Callable[[str], Awaitable[str | None]]

# The network address for which a DID is being resolved, so that one cannot take every did:web fetch.
asker: ContextVar[str | None] = ContextVar("asker", default=None)


class Resolver:
    def __init__(
        self,
        known: Iterable[Document] = (),
        *,
        web: WebFetcher | None = None,
        spelling: Spelling | None = None,
        cache_bytes: int = limits.DOCUMENT_CACHE_BYTES,
    ) -> None:
        self._known = {document.did: document for document in known}
        self._web = web or WebFetcher()
        self._spelling = spelling
        self._expanded: LRUCache[bytes, bytes] = LRUCache(cache_bytes, _size)
        self._fetched: TLRUCache[bytes, _Outcome] = TLRUCache(
            limits.WEB_CACHE_BYTES, _expiry, getsizeof=_size
        )
        self._agreement_keys: OrderedDict[bytes, PublicKey] = OrderedDict()
        self._fetching: dict[bytes, asyncio.Task[_Outcome]] = {}
        self._fetches_by_asker: Counter[str | None] = Counter()

    async def resolve(self, did: str) -> Document:
        """The document of a DID, or of the DID in a DID URL."""
        canonical(did)
        did = did_of(did)
        if known := self._known.get(did):
            return known
        long_form = await self.long_form(did)
        key = sha256(long_form.encode()).digest()
        if did.startswith(DID_WEB):
            packed = await self._resolve_web(did, key)
        elif not (packed := self._expanded.get(key, b"")):
            packed = self._keep(key, _pack(expand(long_form)))
        return msgspec.structs.replace(_PACKED.decode(packed), did=did)

    async def agreement_key(self, kid: str) -> PublicKey:
        """Every request of a wallet asks for its key, so the usual kind is kept apart from its document."""
        digest = sha256(kid.encode()).digest()
        if key := self._agreement_keys.get(digest):
            return key
        key = (await self.resolve(kid)).agreement_key(kid)
        # Only where the DID itself spells the key out. One on another curve would take kilobytes.
        if key.curve == "X25519" and not (kid.startswith(DID_WEB) or is_short_form(did_of(kid))):
            self._agreement_keys[digest] = key
            if len(self._agreement_keys) > limits.SENDER_CACHE_ENTRIES:
                self._agreement_keys.popitem(last=False)
        return key

    async def long_form(self, did: str) -> str:
        """The DID that a did:peer:3 or a short did:peer:4 stands for, if it is known. Otherwise `did` itself."""
        if self._spelling is None or not is_short_form(did):
            return did
        key = did.encode()  # Longer than the hashes under which documents are kept, so it meets none of them.
        if kept := self._expanded.get(key):
            return kept.decode()
        spelled = await self._spelling(did)
        # The hash is checked here, so that who is proven never rests on the store.
        if spelled is None or is_short_form(spelled) or not same_did(spelled, did):
            return did
        self._keep(key, spelled.encode())
        return spelled

    def _keep(self, key: bytes, value: bytes) -> bytes:
        if _size(value) <= self._expanded.maxsize:
            self._expanded[key] = value
        return value

    async def aclose(self) -> None:
        fetches = list(self._fetching.values())
        for fetch in fetches:
            fetch.cancel()
        await asyncio.gather(*fetches, return_exceptions=True)

    async def _resolve_web(self, did: str, key: bytes) -> bytes:
        outcome = self._fetched.get(key)
        if outcome is None:
            fetch = self._fetching.get(key) or self._start_fetch(did, key)
            # Callers share the fetch, so one that gives up must not cancel it for the others.
            await asyncio.wait([fetch])
            if fetch.cancelled():
                raise ResolutionBusy("The resolver was closed during a did:web fetch.")
            outcome = fetch.result()
        if isinstance(outcome, EnvelopeError):
            raise _without_traceback(outcome)
        return outcome

    def _start_fetch(self, did: str, key: bytes) -> asyncio.Task[_Outcome]:
        who = asker.get()
        if len(self._fetching) >= limits.WEB_MAX_CONCURRENT_FETCHES or (
            who is not None and self._fetches_by_asker[who] >= limits.WEB_MAX_FETCHES_PER_ASKER
        ):
            raise ResolutionBusy("Too many did:web documents are being fetched. Try again shortly.")

        def finished(_: object) -> None:
            del self._fetching[key]
            self._fetches_by_asker -= Counter([who])

        self._fetches_by_asker[who] += 1
        fetch = self._fetching[key] = asyncio.create_task(self._fetch(did, key))
        fetch.add_done_callback(finished)
        return fetch

    async def _fetch(self, did: str, key: bytes) -> _Outcome:
        outcome: _Outcome
        try:
            outcome = _pack(await self._web.fetch(did))
        except EnvelopeError as error:
            outcome = _without_traceback(error)
        self._fetched[key] = outcome
        return outcome


def _pack(document: Document) -> bytes:
    return msgspec.msgpack.encode(msgspec.structs.replace(document, did=""))


def _without_traceback(error: EnvelopeError) -> EnvelopeError:
    """A copy: a traceback on the cached error would keep whole requests in memory."""
    return type(error)(str(error), error.code)


def _size(outcome: _Outcome) -> int:
    return len(outcome) + _ENTRY_OVERHEAD_BYTES if isinstance(outcome, bytes) else _FAILURE_BYTES


def _expiry(_key: bytes, outcome: _Outcome, now: float) -> float:
    return now + (
        limits.WEB_CACHE_SECONDS if isinstance(outcome, bytes) else limits.WEB_FAILURE_CACHE_SECONDS
    )
