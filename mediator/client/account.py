"""The wallet's account: requests in its name, and the DIDs that the mediator routes to it."""

from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import Any

import anyio
from msgspec import Struct

from mediator.client.errors import Refused, WalletError
from mediator.client.home import Home
from mediator.client.key_store import Keys
from mediator.client.keyring import mediator_of
from mediator.client.link import Link, lacks_the_key, read_body, unusable
from mediator.client.transport import with_retries
from mediator.didcomm.dids import did_of
from mediator.didcomm.errors import EnvelopeError
from mediator.didcomm.identity import Identity
from mediator.didcomm.v2.message import Message
from mediator.didcomm.v2.rotation import make_from_prior
from mediator.didcomm.v2.routes import Unroutable, find_route

MEDIATION = "coordinate-mediation/3.0/"
PICKUP = "messagepickup/3.0/"
REPLY_TOO_LARGE = "e.p.me.res.net"
DIDS_PER_PAGE = 100
DIDS_PER_UPDATE = 50


class _Update(Struct):
    recipient_did: str
    result: str


class _Updated(Struct):
    updated: list[_Update]


class _Recipient(Struct):
    recipient_did: str


class _Pagination(Struct):
    remaining: int = 0


class _Recipients(Struct):
    dids: list[_Recipient]
    pagination: _Pagination | None = None


class RemoteAccount:
    def __init__(self, home: Home, keys: Keys, patience: float) -> None:
        self.patience = patience
        self._home = home
        self._keys = keys
        self._rotating = anyio.Lock()
        self._making = anyio.Lock()

    # Requests

    async def ask(self, type: str, body: dict[str, Any], **headers: Any) -> Message:
        return await with_retries(lambda: self._ask_once(type, body, headers), self.patience)

    async def link(self) -> Link:
        """The account's link, after finishing any rotation that was begun, in this run or an earlier one."""
        async with self._rotating:
            if successor := self._keys.ring.successor:
                await self._finish_rotation(successor)
            return await self._home.link(self._keys.ring.account)

    async def is_outdated(self, link: Link, refusal: WalletError) -> bool:
        """Whether a request was refused only because the account or the mediator has a new DID."""
        if lacks_the_key(refusal) and await self._home.has_moved_from(link.mediator):
            return True
        return isinstance(refusal, Refused) and link.identity is not (await self.link()).identity

    async def _ask_once(self, type: str, body: dict[str, Any], headers: dict[str, Any]) -> Message:
        link = await self.link()
        try:
            return await link.ask(type, body, **headers)
        except Refused as refusal:
            if (refusal.status, refusal.code) == (HTTPStatus.REQUEST_ENTITY_TOO_LARGE, REPLY_TOO_LARGE):
                # One envelope that NATS cannot carry would otherwise hold up all the mail behind it.
                return await replace(link, transport=await self._home.http()).ask(type, body, **headers)
            if not await self.is_outdated(link, refusal):
                raise
        return await self._ask_once(type, body, headers)

    # The account's own DID

    async def rotate(self) -> str:
        if self._keys.given:
            raise WalletError("The account is the identity that was given. Change the keys in its document.")
        if not self._keys.ring.successor:
            self._keys.keep(replace(self._keys.ring, successor=Identity.generate()))
        return (await with_retries(self.link, self.patience)).identity.did

    async def _finish_rotation(self, successor: Identity) -> None:
        prior, link = self._keys.ring.account, await self._home.link(successor)
        try:
            await link.ask(PICKUP + "status-request", {}, from_prior=make_from_prior(prior, successor.did))
        except Refused as refusal:
            if lacks_the_key(refusal) and await self._home.has_moved_from(link.mediator):
                return await self._finish_rotation(successor)
            # Only the mediator's own, final word shows that the account has stayed where it was.
            if refusal.code and not refusal.passing:
                ring = self._keys.ring
                self._keys.keep(replace(ring, successor=None, retired=(*ring.retired, successor)))
            raise
        ring = self._keys.ring
        self._keys.keep(replace(ring, account=successor, successor=None, retired=(*ring.retired, prior)))
        return None

    async def _repeat_rotation(self) -> None:
        """A store that was restored from a backup may know the account by a DID that it has since left."""
        ring = self._keys.ring
        for prior in [old for old in reversed(ring.retired) if not mediator_of(old.did)]:
            try:
                # No harm if the account is where it should be: the mediator then passes over the proof.
                await self.ask(
                    PICKUP + "status-request", {}, from_prior=make_from_prior(prior, ring.account.did)
                )
            except Refused as refusal:
                if refusal.passing:
                    raise
            else:
                return

    # Enrolment

    async def enrol(self, code: str | None) -> str:
        try:
            await self._request_mediation(code)
        except Refused as refusal:
            if not (lacks_the_key(refusal) and await self._home.start_afresh()):
                raise
            await self._request_mediation(code)
        if (dids := await self._home.dids()) != self._keys.ring.mediators:
            self._keys.keep_if_possible(replace(self._keys.ring, mediators=dids))
        main = await self._choose_main()
        await self._bring_list_into_line()
        return main

    async def _request_mediation(self, code: str | None) -> None:
        await with_retries(self._home.did, self.patience)
        await self._repeat_rotation()
        invitation = self._home.invitation
        reply = await self.ask(
            MEDIATION + "mediate-request", {}, pthid=code or (invitation and invitation.id)
        )
        if not reply.type.endswith("/mediate-grant"):
            raise Refused(
                HTTPStatus.OK,
                "mediate-deny",
                "The mediator denied mediation. It may need an invitation code.",
            )

    async def _choose_main(self) -> str:
        """The main address, which must name the mediator's present DID. A new one is not yet registered."""
        mediator, given = await self._home.did(), self._keys.given
        if given and await self._leads_home(given.did):
            if self._keys.ring.main != given.did:
                self._keys.keep_if_possible(replace(self._keys.ring, main=given.did))
            return given.did
        old = self._keys.ring.main
        named = mediator_of(old) if old and not (given and old == given.did) else None
        if old and named == mediator:
            return old
        follows = old and named and await self._home.has_had(named)
        address, ring = Identity.generate([mediator]), self._keys.ring
        if ring.main != old:
            return await self._choose_main()
        replaced = ring.replaced | ({old: address.did} if old and follows else {})
        self._keys.keep(
            replace(ring, addresses=(address, *ring.addresses), main=address.did, replaced=replaced)
        )
        return address.did

    async def _leads_home(self, did: str) -> bool:
        try:
            return await self._home.is_entrance_of(await find_route(did, self._home.resolver))
        except Unroutable:
            return False
        except EnvelopeError as error:
            raise unusable(WalletError, "The wallet's own DID", error) from error

    async def _bring_list_into_line(self) -> None:
        """After a removal or a restore, the mediator's list is not the one that the wallet left there."""
        listed, ring = set(await self.registered()), self._keys.ring
        wanted = [did for did, in_use in ring.foreign.items() if in_use]
        # An address at another mediator is none of this one's business.
        for address in ring.addresses:
            if address.did not in listed and await self._home.has_had(mediator_of(address.did) or ""):
                wanted.append(address.did)
        unwanted = [did for did, in_use in ring.foreign.items() if not in_use]
        unwanted += [old.did for old in ring.retired if old.did in listed and mediator_of(old.did)]
        await self._update([did for did in unwanted if did in listed], "remove")
        if refused := await self._update([did for did in wanted if did not in listed], "add"):
            raise _not_registered(
                f"{len(refused)} of the wallet's DIDs cannot be registered: another account has them, or this "
                f"one has too many. `unregister` gives one up. The first is {refused[0].recipient_did}",
                refused,
            )

    # Addresses

    async def new_address(self, *, replacing: str | None = None, main: bool = False) -> str:
        address = Identity.generate([await with_retries(self._home.did, self.patience)])
        self._keys.keep(replace(self._keys.ring, addresses=(*self._keys.ring.addresses, address)))
        try:
            await self.register(address.did)
        except WalletError:
            # Nobody was given it, and the next `enrol` must not insist on it.
            self._file_under(address.did, in_use=False)
            raise
        ring = self._keys.ring
        if replacing:
            ring = replace(ring, replaced=ring.replaced | {replacing: address.did})
        if main or (replacing and replacing == ring.main):
            ring = replace(ring, main=address.did)
        if ring is not self._keys.ring:
            self._keys.keep(ring)
        return address.did

    async def main_address(self) -> str:
        """The DID to write to a stranger from. It is never a pairwise address."""
        async with self._making:
            ring = self._keys.ring
            return ring.main or (await self.new_address(main=True) if ring.addresses else ring.account.did)

    async def renew(self, address: str) -> str:
        """The address that takes the place of this one under the mediator's present DID, made if need be."""
        async with self._making:
            ring = self._keys.ring
            in_use = {own.did for own in ring.addresses}
            if address not in in_use:
                raise WalletError("This is not an address that the wallet made and has registered.")
            while ring.replaced.get(address) in in_use:
                address = ring.replaced[address]
            mediator = await with_retries(self._home.did, self.patience)
            if mediator_of(address) == mediator:
                return address
            return await self.new_address(replacing=address)

    async def register(self, did: str) -> None:
        if refused := await self._update([did], "add"):
            raise _not_registered(
                "The DID is malformed or another account's, or this one has too many.", refused
            )
        self._file_under(did_of(did), in_use=True)

    async def unregister(self, did: str) -> None:
        refused = await self._update([did], "remove")
        self._file_under(did_of(did), in_use=False)
        if refused:
            raise _not_registered("The DID is malformed or another account's.", refused)

    async def registered(self) -> list[str]:
        dids: list[str] = []
        while True:
            paginate = {"limit": DIDS_PER_PAGE, "offset": len(dids)}
            page = read_body(
                await self.ask(MEDIATION + "recipient-query", {"paginate": paginate}), _Recipients
            )
            dids += [entry.recipient_did for entry in page.dids]
            if not (page.dids and page.pagination and page.pagination.remaining):
                return dids

    async def _update(self, dids: Sequence[str], action: str) -> list[_Update]:
        """Returns the updates that were refused."""
        results: list[_Update] = []
        for start in range(0, len(dids), DIDS_PER_UPDATE):
            updates = [
                {"recipient_did": did, "action": action} for did in dids[start : start + DIDS_PER_UPDATE]
            ]
            reply = await self.ask(MEDIATION + "recipient-update", {"updates": updates})
            results += read_body(reply, _Updated).updated
        return [update for update in results if update.result not in ("success", "no_change")]

    def _file_under(self, did: str, *, in_use: bool) -> None:
        ring = self._keys.ring
        identity = ring.find(did)
        if identity is None:
            if ring.foreign.get(did) != in_use:
                self._keys.keep_if_possible(replace(ring, foreign=ring.foreign | {did: in_use}))
        elif in_use and identity in ring.retired:
            retired = tuple(other for other in ring.retired if other != identity)
            self._keys.keep(replace(ring, addresses=(*ring.addresses, identity), retired=retired))
        elif not in_use and identity in ring.addresses:
            addresses = tuple(other for other in ring.addresses if other != identity)
            main = None if did == ring.main else ring.main
            self._keys.keep(replace(ring, addresses=addresses, retired=(*ring.retired, identity), main=main))


def _not_registered(comment: str, refused: list[_Update]) -> Refused:
    return Refused(HTTPStatus.OK, refused[0].result, comment)
