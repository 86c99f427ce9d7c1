"""Sending: who a message is from, its envelope, and its way to the recipient's mediator."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import aiohttp
import msgspec
from cachetools import LRUCache, TTLCache

from mediator.client.account import RemoteAccount
from mediator.client.correspondents import Correspondents
from mediator.client.discovery import published_by, same_keys, successors
from mediator.client.errors import NoRoute, Refused, TooLarge, WalletError
from mediator.client.home import Home
from mediator.client.key_store import Keys
from mediator.client.keyring import mediator_of
from mediator.client.link import Link, lacks_the_key, unusable
from mediator.client.mail import KNOWN_HEADERS, Sent
from mediator.client.transport import Http, with_retries
from mediator.didcomm.dids import did_of
from mediator.didcomm.errors import EnvelopeError
from mediator.didcomm.identity import Identity
from mediator.didcomm.v2.envelope import anoncrypt, channel_to, seal
from mediator.didcomm.v2.message import Message, encode_message
from mediator.didcomm.v2.rotation import make_from_prior
from mediator.didcomm.v2.routes import Route, find_route, wrap
from mediator.net.http import Answer

RECEIPT_HEADER = "Mediator-Receipt"
_OWN_HEADERS = {"from", "to", "type", "typ", "body"}
_REMEMBERED_MEDIATORS = 256


def split_headers(headers: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The headers that are fields of Message, and the further ones."""
    if taken := sorted(_OWN_HEADERS & headers.keys()):
        raise ValueError(f"The wallet sets the header {taken[0]!r} itself.")
    fields = {name: value for name, value in headers.items() if name in KNOWN_HEADERS}
    return fields, {name: value for name, value in headers.items() if name not in fields}


class Sender:
    def __init__(
        self,
        home: Home,
        account: RemoteAccount,
        keys: Keys,
        correspondents: Correspondents,
        abroad: aiohttp.ClientSession,
    ) -> None:
        self._home = home
        self._account = account
        self._keys = keys
        self._correspondents = correspondents
        self._abroad = abroad
        self._resolver = home.resolver
        self._size_limits: TTLCache[str, int] = TTLCache(_REMEMBERED_MEDIATORS, ttl=600)
        # For a mediator's retired DID at a URL, the DID that it has proved to be its successor.
        self._moved: LRUCache[tuple[str, str], str] = LRUCache(_REMEMBERED_MEDIATORS)

    async def send(
        self, message: Message, to: str, further: Mapping[str, Any], sender: str | None, *, anonymous: bool
    ) -> Sent:
        patience = self._account.patience
        route = await with_retries(lambda: self._route(to), patience)
        try:
            identity = None if anonymous else await self._write_as(message, to, sender)
            plaintext = _encode(message, further)
            if identity:
                envelope = seal(plaintext, await channel_to(identity, to, self._resolver))
            else:
                envelope = await anoncrypt(plaintext, to, self._resolver)
        except EnvelopeError as error:
            raise unusable(NoRoute, "The recipient's DID", error) from error
        # The same envelope each time, so that the mediator stores a retry once.
        answer = await with_retries(lambda: self._forward(envelope, message, to, route), patience)
        return Sent(**msgspec.structs.asdict(message), receipt=answer.headers.get(RECEIPT_HEADER))

    async def _route(self, to: str) -> Route:
        try:
            return await find_route(to, self._resolver)
        except EnvelopeError as error:
            raise unusable(NoRoute, "The recipient's DID", error) from error

    async def _write_as(self, message: Message, to: str, sender: str | None) -> Identity:
        """Chooses the DID to write from, and puts it in the message."""
        chosen = sender or self._correspondents.address_for(to) or await self._account.main_address()
        address = await with_retries(lambda: self._answerable(chosen), self._account.patience)
        ring = self._keys.ring
        if not (identity := ring.find(address)):
            raise WalletError("The wallet has no keys for the DID given as sender.")
        if sender:
            self._correspondents.note(to, address)
        message.from_ = address
        if earlier := self._correspondents.predecessor_to_tell(to, address):
            message.from_prior = message.from_prior or make_from_prior(earlier, address)
        return identity

    async def _answerable(self, address: str) -> str:
        """The address, or its successor if it names a DID that the mediator has retired."""
        made_here = any(own.did == address for own in self._keys.ring.addresses)
        if made_here and await self._home.has_retired(mediator_of(address) or ""):
            return await self._account.renew(address)
        return address

    async def _forward(self, envelope: bytes, message: Message, to: str, route: Route) -> Answer:
        async def post(link: Link) -> Answer:
            hops = (link.mediator, *route.hops[1:]) if route.hops else ()
            return await self._post(
                link, await wrap(envelope, message, to, Route(route.url, hops), self._resolver)
            )

        try:
            link = await self._entrance(route)
            try:
                return await post(link)
            except Refused as refusal:
                if not (route.hops and lacks_the_key(refusal) and await self._learn_successor(link, route)):
                    raise
            return await post(await self._entrance(route))
        except EnvelopeError as error:
            raise unusable(NoRoute, "The recipient's route", error) from error

    async def _entrance(self, route: Route) -> Link:
        """A link to the first mediator, under the DID that it goes by now."""
        hop = route.hops[0] if route.hops else ""
        hop = self._moved.get((route.url, hop), hop)
        if not await self._home.is_entrance_of(route):
            return Link(Http(self._abroad, route.url), self._resolver, hop, self._keys.ring.account)
        link = await self._home.link(self._keys.ring.account)
        outdated = await self._home.has_had(hop) and not await same_keys(hop, link.mediator, self._resolver)
        return link if outdated else replace(link, mediator=hop)

    async def _learn_successor(self, link: Link, route: Route) -> bool:
        """The recipient's DID cannot change, but its mediator may prove that it has a new one."""
        published = await published_by(link.transport)
        later = await successors(did_of(link.mediator), published, self._resolver) if published else []
        if later:
            self._moved[route.url, route.hops[0]] = later[-1]
        return bool(later)

    async def _post(self, link: Link, envelope: bytes) -> Answer:
        if link.mediator:
            if (limit := self._size_limits.get(link.mediator)) is None:
                limit = self._size_limits[link.mediator] = await link.max_receive_bytes()
            if 0 < limit < len(envelope):
                raise TooLarge(len(envelope), limit)
        return await link.post(envelope)


def _encode(message: Message, further: Mapping[str, Any]) -> bytes:
    plaintext = encode_message(message)
    if not further:
        return plaintext
    return msgspec.json.encode({**further, **msgspec.json.decode(plaintext, type=dict[str, msgspec.Raw])})
