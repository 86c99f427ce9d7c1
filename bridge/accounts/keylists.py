"""Changing the names that an account holds, together with their routes."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from copy import copy
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from bridge.accounts.cache import RACE_TRIES, RegistryCache
from bridge.accounts.keylist import MARK_BYTES, Keylist, changed
from bridge.accounts.keylist_records import KeylistRecords, Revision
from bridge.accounts.records import BARRED_SECONDS, NOBODY, Holding, Recipient, Route, RouteRecord
from bridge.accounts.registry import ROUTE_BYTES, Registry
from bridge.concurrency import Locks, each
from bridge.errors import Conflict, StoreError
from bridge.limits import Limits

log = logging.getLogger(__name__)

Result = Literal["success", "no_change", "taken", "over_limit"]

# An update is *forgeable* if a contact of the wallet could have made it. It may fill only 1/1000 of the room that is
# left, since a forger can make one for each message that the wallet has sent it.
_FORGEABLE_PARTS = 1000


@dataclass(frozen=True, slots=True)
class Update:
    name_hash: str
    name: str
    add: bool


@dataclass(slots=True)
class _Length:
    """Of an account's registered names together, during an update."""

    bytes: int


class Replayed(StoreError):
    """This very update has been applied before."""


class TooManyNames(StoreError):
    """A forgeable update adds more names than it may."""

    def __init__(self, most: int) -> None:
        super().__init__(f"at most {most} names may be added")
        self.most = most


def _room_for(updates: Sequence[Update], listed: set[bytes]) -> int:
    """The most that the updates add to the registry. Removing a name frees more than the update's mark takes."""
    frees = any(not update.add and bytes.fromhex(update.name_hash) in listed for update in updates)
    return sum(ROUTE_BYTES + len(update.name) for update in updates if update.add) + (
        0 if frees else ROUTE_BYTES
    )


class Keylists:
    def __init__(self, records: RegistryCache, registry: Registry, limits: Limits) -> None:
        self._records = records
        self._registry = registry
        self._limit = limits.account_names
        self._most_bytes = limits.account_name_bytes
        self._locks = Locks()
        self.stored = KeylistRecords(records)

    async def update(
        self,
        owner: Recipient,
        updates: Sequence[Update],
        fingerprint: bytes,
        created: float | None,
        *,
        forgeable: bool = False,
    ) -> list[Result]:
        """Applies the updates, and returns the result of each.

        A new name is first reserved, then given its route, and listed last. So a retry completes an update that was
        cut short.
        """
        mailbox, mark = owner.mailbox, fingerprint[:MARK_BYTES]
        async with self._locks[mailbox], AsyncExitStack() as claims:
            stored = await self.stored.read(mailbox)
            keylist = stored.keylist
            if mark and keylist.has_seen(mark, created, self._records.link.clock.now()):
                raise Replayed
            # Of the names in the updates, those that are on the list, and how many others it has.
            listed = {bytes.fromhex(u.name_hash) for u in updates}.intersection(before := keylist.registered)
            others = len(before) - len(listed)
            added = {bytes.fromhex(u.name_hash) for u in updates if u.add} - listed
            room = max(0, self._limit - len(before) - len(keylist.reserved))
            if forgeable and len(added) > (most := math.ceil(room / _FORGEABLE_PARTS)):
                raise TooManyNames(most)
            await claims.enter_async_context(self._records.room.for_records(_room_for(updates, listed)))
            is_summed, adds = keylist.summed == keylist.checksum, any(update.add for update in updates)
            length = _Length(
                await self._sum(mailbox, keylist) if adds and not is_summed else keylist.name_bytes
            )
            new = added.difference(keylist.reserved)
            # Removal finds the owner's route without the list.
            if unknown := new - {bytes.fromhex(owner.name_hash)}:
                stored = await self._rewrite(mailbox, lambda k: k.reserve(unknown), len(unknown), stored)
            results, registered, reserved = list[Result](), {}, dict.fromkeys(new, False)
            holders: dict[str, str] = {}
            for update in updates:
                name = bytes.fromhex(update.name_hash)
                if forgeable and name in listed:
                    results.append("no_change")  # Not even its spelling changes.
                    continue
                result, ours = await self._apply(
                    owner, update, name in listed, others + len(listed), length, holders
                )
                results.append(result)
                if ours or result == "no_change":
                    reserved.pop(name, None)
                    registered[name], reserved[name] = update.add, ours and not update.add
                    (listed.add if update.add else listed.discard)(name)
                elif result == "taken" and name in listed:
                    registered[name] = False  # It was lost while an earlier update was listing it.

            def finish(keylist: Keylist) -> None:
                sum_holds = (is_summed or adds) and keylist.registered == before
                keylist.registered = changed(keylist.registered, registered)
                keylist.name_bytes, keylist.summed = length.bytes, keylist.checksum if sum_holds else None
                # Taken out and put back, so that what was given up last is the last to be let go.
                keylist.reserved = changed(
                    changed(keylist.reserved, dict.fromkeys(reserved, False)), reserved
                )
                keylist.remember(mark, self._records.link.clock.now())

            await self._rewrite(mailbox, finish, stored=stored)
        if holders:
            await self._registry.contests.note(holders, mailbox)
        if not all(registered.values()):
            await self._records.spread()
        return results

    async def _sum(self, mailbox: str, keylist: Keylist) -> int:
        routes = await self._routes(keylist.registered)
        return sum(len(route.name) for route, _ in routes if route and route.mailbox == mailbox)

    async def _apply(
        self,
        owner: Recipient,
        update: Update,
        known: bool,
        count: int,
        length: _Length,
        holders: dict[str, str],
    ) -> tuple[Result, bool]:
        """The update's result, and whether the name's route now leads to this account.

        If another account has the name, its mailbox is noted in `holders`.
        """
        key, alias = f"route.{update.name_hash}", self._registry.alias_hash(update.name)
        if update.add and not known and count >= self._limit:
            return "over_limit", False
        for _ in range(RACE_TRIES):
            route, revision = await self._records.read(key, RouteRecord)
            if route is None or route.mailbox != owner.mailbox:
                if not update.add:
                    return "no_change", False
                held = await self._registry.holder_by(update.name_hash, route)
                if held and held.route.mailbox != owner.mailbox:
                    holders[held.name_hash] = held.route.mailbox
                    return "taken", False
                if (
                    route
                    and route.freed_from == owner.mailbox
                    and abs(self._records.link.clock.now() - route.freed_at) < BARRED_SECONDS
                ):
                    return "taken", False
                wanted = RouteRecord(owner.mailbox, name=update.name, alias=alias)
            else:
                wanted = replace(
                    route,
                    active=update.add,
                    name=update.name if update.add else "",
                    signs_in=update.name_hash == owner.name_hash,
                    alias=alias,
                )
            growth = len(wanted.name) - len(
                route.name if known and route and route.mailbox == owner.mailbox else ""
            )
            if growth > 0 and length.bytes + growth > self._most_bytes:
                return "over_limit", False
            with suppress(Conflict):
                if wanted != route:
                    await self._records.write(key, wanted, revision, Route)
                length.bytes += growth
                await self._registry.write_alias(alias, update.name_hash)
                was_active = route is not None and route.mailbox == owner.mailbox and route.active
                return "no_change" if known == was_active == update.add else "success", True
        raise Conflict("the name kept changing")

    async def _rewrite(
        self, mailbox: str, edit: Callable[[Keylist], None], spare: int = 0, stored: Revision | None = None
    ) -> Revision:
        """`spare` allows that many names beyond the limit. `stored` saves the first try a read."""
        for _ in range(RACE_TRIES):
            earlier, stored = stored, None
            revision = earlier or await self.stored.read(mailbox)
            edit(keylist := copy(revision.keylist))
            if released := keylist.trim(self._limit + spare):
                if earlier:
                    continue  # Routes are deleted only on a list that has just been read.
                account = await self._registry.account(mailbox, fresh=True)
                await self._delete_routes(
                    mailbox, released - {bytes.fromhex(account.owner if account else "")}
                )
            with suppress(Conflict):
                return await self.stored.write(mailbox, keylist, revision)
        raise Conflict("the keylist kept changing")

    async def reserve(self, mailbox: str, names: Iterable[bytes], former: Iterable[bytes] = ()) -> None:
        """Notes routes to the mailbox that are not on its list."""

        def add(keylist: Keylist) -> None:
            keylist.reserve(names)
            keylist.former = changed(keylist.former, dict.fromkeys(former, True))

        await self._rewrite(mailbox, add)

    async def strike(self, mailbox: str, name_hash: str) -> None:
        """Takes off the list a name that the account has lost."""
        gone = {bytes.fromhex(name_hash): False}

        def remove(keylist: Keylist) -> None:
            keylist.registered = changed(keylist.registered, gone)
            keylist.reserved = changed(keylist.reserved, gone)

        await self._rewrite(mailbox, remove)

    async def free(self, mailbox: str, name_hash: str) -> bool:
        """Takes a name from this account. Returns false if it does not hold the name, or has ever signed in with it."""
        registry, now = self._registry, self._records.link.clock.now()
        held = await registry.holder(name_hash)
        if not held or held.route.mailbox != mailbox or held.is_proven:
            return False
        # The route is replaced, not deleted: it is what stops the holder from registering the name again.
        nobodys = RouteRecord(NOBODY, active=False, signs_in=False, freed_from=mailbox, freed_at=now)
        alias = held.route.alias

        def freed(route: RouteRecord | None) -> RouteRecord | None:
            if route is None or route.mailbox != mailbox or Holding(name_hash, route, held.account).is_proven:
                return None
            return replace(nobodys, alias=alias)

        await self.reserve(mailbox, (), former=[bytes.fromhex(name) for name in (name_hash, alias) if name])
        await self.strike(mailbox, name_hash)
        if alias:
            await self._records.change(
                f"route.{alias}",
                RouteRecord,
                lambda route: None if route and not route.freed_from else nobodys,
            )
        if not await self._records.change(f"route.{name_hash}", RouteRecord, freed):
            return False
        await self._records.spread()
        # Again, since an update that was under way may have listed it anew.
        await self.strike(mailbox, name_hash)
        await registry.contests.forget(
            lambda contest: (contest.name_hash, contest.holder) == (name_hash, mailbox)
        )
        return True

    async def page(self, mailbox: str, offset: int, limit: int) -> tuple[list[str], int]:
        """Names in the order of registration, and how many there are in all."""
        registered = (await self.stored.read(mailbox)).keylist.registered
        routes = await self._routes(registered[offset : offset + limit])
        return [r.name for r, _ in routes if r and r.mailbox == mailbox and r.active and r.name], len(
            registered
        )

    async def _routes(self, names: Iterable[bytes]) -> list[tuple[RouteRecord | None, int]]:
        return await each(lambda name: self._records.read(f"route.{name.hex()}", RouteRecord), list(names))

    async def _delete_routes(self, mailbox: str, names: Iterable[bytes]) -> None:
        names = list(names)
        own = {
            name: (route, seq)
            for name, (route, seq) in zip(names, await self._routes(names), strict=True)
            if route and mailbox in (route.mailbox, route.freed_from)
        }
        aliases = {name: route.alias for name, (route, _) in own.items() if route.alias}
        await each(self._records.delete, [f"alias.{alias}" for alias in aliases.values()])
        await each(self._records.stream.delete, [seq for _, seq in own.values()])
        # Another account may have taken a name meanwhile. Its route survived the deletion, but its alias has the same
        # key as ours and did not. So the alias is written again.
        for (name, alias), (route, _) in zip(aliases.items(), await self._routes(aliases), strict=True):
            if route:
                await self._registry.write_alias(alias, name.hex())

    async def erase(self, mailbox: str, owner: str | None) -> None:
        """Deletes every route to the mailbox, and then the list that names them."""
        revision = await self.stored.read(mailbox)
        keylist = revision.keylist
        names = {*keylist.registered, *keylist.reserved, *keylist.former}
        await self._delete_routes(mailbox, names | {bytes.fromhex(owner)} if owner else names)
        await self.stored.delete(mailbox, revision)

    async def mend(self, mailbox: str) -> bool:
        """Writes anew the routes that damage took from an account. Returns false if the account itself is gone."""
        if (account := await self._registry.account(mailbox, fresh=True)) is None:
            return False
        if account.blocked:
            return True  # A node of 0.2.0 may be removing it: those block an account first.
        owner = bytes.fromhex(account.owner)
        names = list({owner, *(await self.stored.read(mailbox)).keylist.registered})
        for name, (route, _) in zip(names, await self._routes(names), strict=True):
            if route is None:
                restored = RouteRecord(mailbox, signs_in=name == owner)
                with suppress(Conflict):
                    await self._records.write(f"route.{name.hex()}", restored, 0)
                    log.error("the registry had lost a route to mailbox %s, which is made anew", mailbox)
        return True
