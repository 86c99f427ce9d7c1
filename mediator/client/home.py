"""The wallet's own mediator: where it is, and which DID it goes by.

The wallet remembers that DID with its keys. It takes another only on a proof that is signed by the one it has.
"""

import logging
from dataclasses import dataclass, replace
from math import inf

import aiohttp
import anyio
import msgspec
from cachetools import TTLCache

from mediator.client.discovery import (
    MAX_ROTATIONS,
    Invitation,
    MediatorInfo,
    published_by,
    read_invitation,
    same_keys,
    successors,
)
from mediator.client.errors import NoRoute, WalletError
from mediator.client.key_store import Keys
from mediator.client.link import Link, lacks_the_key, unusable
from mediator.client.transport import NATS_SCHEMES, Http, Nats, NatsTransport, Transport
from mediator.didcomm.errors import EnvelopeError
from mediator.didcomm.identity import Identity
from mediator.didcomm.resolver import Resolver
from mediator.didcomm.v2.routes import Route, find_route
from mediator.net.http import Answer

log = logging.getLogger("mediator.client")

# A mediator sets this header when it is addressed by a DID that has a successor.
ROTATED_HEADER = "Mediator-Rotated"
# The least time between two questions about the mediator's DIDs, when the first brought no news.
RECHECK_SECONDS = 5.0


@dataclass(frozen=True)
class _Found:
    transport: Transport
    published: MediatorInfo
    # The mediator's DIDs, the present one last.
    dids: tuple[str, ...]


class Home:
    """Also the transport to that mediator, so that it sees every sign of a rotation."""

    def __init__(
        self, where: str | Nats, keys: Keys, session: aiohttp.ClientSession, resolver: Resolver
    ) -> None:
        self.session = session
        self.resolver = resolver
        self._keys = keys
        self._finding = anyio.Lock()
        self._found: _Found | None = None
        self._outdated = False
        self._no_news_at = -inf
        self._retired: set[str] = set()
        self._answered: TTLCache[str, bool] = TTLCache(MAX_ROTATIONS, RECHECK_SECONDS)
        self._nats: NatsTransport | None = None
        self._url = ""
        # The DID that the caller named, if any. Otherwise the transport is trusted to tell it, once.
        self.invitation: Invitation | None = None
        if isinstance(where, Nats) or where.strip().startswith(NATS_SCHEMES):
            self._nats = NatsTransport(where if isinstance(where, Nats) else Nats(where))
        elif (where := where.strip()).startswith("did:"):
            self.invitation = Invitation(where)
        else:
            self._url, self.invitation = where, read_invitation(where)

    async def aclose(self) -> None:
        if self._nats:
            await self._nats.aclose()

    @property
    def over_nats(self) -> bool:
        return self._nats is not None

    async def dids(self) -> tuple[str, ...]:
        return (await self._current()).dids

    async def did(self) -> str:
        return (await self.dids())[-1]

    async def info(self) -> MediatorInfo:
        found = await self._current()
        return msgspec.structs.replace(found.published, did=found.dids[-1])

    async def link(self, identity: Identity) -> Link:
        return Link(self, self.resolver, await self.did(), identity)

    async def http(self) -> Http:
        transport = (await self._current()).transport
        return transport if isinstance(transport, Http) else await self._endpoint_of(await self.did())

    async def post(self, envelope: bytes) -> Answer:
        answer = await (self._found or await self._current()).transport.post(envelope)
        self._outdated |= ROTATED_HEADER in answer.headers
        return answer

    async def describe(self) -> Answer:
        return await (await self._current()).transport.describe()

    async def has_had(self, did: str) -> bool:
        return any([await same_keys(did, own, self.resolver) for own in await self.dids()])

    async def is_entrance_of(self, route: Route) -> bool:
        found = await self._current()
        own = await self.resolver.resolve(found.published.did)
        return bool(route.hops) and (route.url in own.endpoints or await self.has_had(route.hops[0]))

    async def has_moved_from(self, did: str) -> bool:
        """Asks again, after the mediator could not open an envelope for `did`."""
        return (await self._current(fresh=True)).dids[-1] != did

    async def has_retired(self, did: str) -> bool:
        """Whether `did` is an earlier DID of the mediator, under which it takes no more mail."""
        if did in self._retired:
            return True
        if did in self._answered or await same_keys(did, await self.did(), self.resolver):
            return False
        if not await self.has_had(did):
            return False
        try:
            await Link(self, self.resolver, did, Identity.generate()).ask("trust-ping/2.0/ping", {})
        except WalletError as error:
            if error.passing:
                raise
            if lacks_the_key(error):
                self._retired.add(did)
        self._answered[did] = True
        return did in self._retired

    async def start_afresh(self) -> bool:
        """Take the DID that the transport tells, without a proof. False if the caller named one."""
        found = await self._current()
        published = self._suitable(found.published)
        if self.invitation or published == found.dids[-1]:
            return False
        log.warning(
            "Another mediator answers here now. Mail to the wallet's earlier addresses cannot arrive."
        )
        self._found = replace(found, dids=(published,))
        return True

    async def _current(self, *, fresh: bool = False) -> _Found:
        async with self._finding:
            before = self._found
            due = self._outdated and anyio.current_time() - self._no_news_at > RECHECK_SECONDS
            if before and not (fresh or due):
                return before
            try:
                self._found = await self._find()
            except EnvelopeError as error:
                raise unusable(NoRoute, "The mediator's DID", error) from error
            self._outdated = False
            if before and before.dids == self._found.dids:
                self._no_news_at = anyio.current_time()
            return self._found

    async def _find(self) -> _Found:
        transport, published = await self._reach()
        ring = self._keys.ring
        known = self._found.dids if self._found else ring.mediators
        named = self.invitation.did if self.invitation else None
        if named and not any([await same_keys(named, did, self.resolver) for did in known]):
            known = (named,)
        latest = self._suitable(published)
        dids = [*known, *await successors(known[-1], published, self.resolver)] if known else [latest]
        # The published spelling is shared by all wallets. That of an invitation would tell this one apart.
        if not dids[-1].startswith("did:web:") and await same_keys(dids[-1], latest, self.resolver):
            dids[-1] = latest
        if ring.mediators and ring.mediators == known and len(dids) > len(known):
            log.info("The mediator has rotated its keys, and the wallet has moved to its new DID.")
            self._keys.keep_if_possible(replace(self._keys.ring, mediators=tuple(dids)))
        return _Found(transport, published, tuple(dids))

    async def _reach(self) -> tuple[Transport, MediatorInfo]:
        if not self.invitation:
            transport = self._nats or Http(self.session, self._url)
            if published := await published_by(transport):
                return transport, published
            where = "What answers over NATS" if self._nats else repr(self._url)
            raise WalletError(f"{where} is not a mediator: it does not publish a DID.")
        endpoint = await self._endpoint_of(self.invitation.did)
        # In the DID of a single-use invitation, the endpoint is the mediator's URL and then the code.
        base, _, code = endpoint.url.partition("/invited/")
        if not (published := await published_by(Http(self.session, base))):
            return endpoint, MediatorInfo(self.invitation.did)
        self.invitation = Invitation(self.invitation.did, self.invitation.id or code or None)
        return Http(self.session, base), published

    async def _endpoint_of(self, did: str) -> Http:
        try:
            route = await find_route(did, self.resolver)
        except EnvelopeError as error:
            raise unusable(NoRoute, "The mediator's DID", error) from error
        if route.hops:
            raise NoRoute("This DID is behind a mediator. Give the DID of the mediator itself.")
        return Http(self.session, route.url)

    def _suitable(self, published: MediatorInfo) -> str:
        curves = {key.curve for key in self._keys.ring.account.agreement_keys.values()}
        return published.did if "X25519" in curves else published.nist_did or published.did
