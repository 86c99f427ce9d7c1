"""The parts of the store, wired together."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from bridge.accounts.cache import RegistryCache
from bridge.accounts.connections import Connections
from bridge.accounts.handshakes import Handshakes
from bridge.accounts.keylists import Keylists
from bridge.accounts.registry import Account, AliasOf, Registry, part_key
from bridge.books.bookkeeper import Bookkeeper
from bridge.books.fold import Sources
from bridge.concurrency import background, each
from bridge.errors import StoreError, StoreFull
from bridge.limits import Limits
from bridge.link.connection import Link
from bridge.link.timekeeping import keep_time
from bridge.log.event_log import EventLog
from bridge.log.journal import Journal
from bridge.log.record import Entry
from bridge.lookout import Lookout
from bridge.mail.mailboxes import Mailboxes
from bridge.mail.service import MailService
from bridge.mail.under_way import UnderWay
from bridge.records import StoreKeys


class Store:
    def __init__(
        self,
        link: Link,
        keys: StoreKeys,
        limits: Limits,
        store_id: str,
        replicas: int,
        alias_of: AliasOf = lambda _: None,
    ) -> None:
        self.link = link
        self.keys = keys
        self.id = store_id
        # When the store was made or left format 1. Accounts have had a time of last use since then.
        self.upgraded_at = 0.0
        self.limits = limits
        self.replicas = replicas
        self.mailboxes = Mailboxes(link, keys, replicated=replicas > 1)
        self.journal = Journal(link)
        self.log = EventLog(link, store_id)
        self.records = RegistryCache(link, keys, limits.registry_bytes)
        self.registry = Registry(self.records, keys, alias_of)
        self.keylists = Keylists(self.records, self.registry, limits)
        self.handshakes = Handshakes(link)
        self.connections = Connections(self.records, self.registry, self.handshakes, keys)
        self.mail = MailService(self.mailboxes, self.journal, self.records, self.registry, limits)
        self.intake, self.pickup, self.live = self.mail.intake, self.mail.pickup, self.mail.live
        self.reader = self.mail.reader
        self.under_way = UnderWay(link)
        self.lookout = Lookout(link, limits.store_folder)
        self.bookkeeper = Bookkeeper(
            Sources(link, self.mailboxes, self.journal, self.log, self.records, self.registry), limits
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Runs what every user of the store needs. The bookkeeper is started separately."""
        async with background(
            self.journal.run,
            self.journal.doorbell.send,
            self.records.run,
            self.under_way.run,
            self.lookout.run,
            *self.mail.jobs,
            partial(keep_time, self.link),
        ):
            yield

    async def why_not_ready(self) -> str | None:
        """None if every stream that mail depends on answers and takes writes."""
        try:
            streams = [*self.mailboxes.shards, self.records.stream, self.journal.stream]
            await each(lambda stream: stream.state(), streams)
        except StoreError:
            return "the store cannot be reached"
        return None if self.mail.writes.work else "the store takes no writes"

    async def close_as_shown(
        self,
        mailbox: str,
        was_shown: Callable[[Entry], bool],
        only_if: Callable[[Account], bool] = lambda _: True,
    ) -> bool:
        """The first step of a removal. Returns false, with no effect on anyone, if the mailbox holds other mail."""

        async def holds_only_that() -> bool:
            return all(map(was_shown, await self.mailboxes.listing(mailbox)))

        if not await holds_only_that():
            return False
        # Until every node knows of the notice, mail can arrive without clearing it. Hence the second look.
        try:
            notice = await self.registry.give_notice(mailbox)
        except StoreFull:
            # A removal is what makes room. Mail that arrives meanwhile was not shown, and so is not purged.
            return (known := await self.registry.account(mailbox, fresh=True)) is None or only_if(known)
        if await holds_only_that():
            account = await self.registry.close(mailbox, lambda a: a.notice == notice and only_if(a))
            if account is None or account.removed:
                return True
        await self.registry.withdraw_notice(mailbox)
        return False

    async def remove_account(self, mailbox: str, was_shown: Callable[[Entry], bool] = lambda _: True) -> int:
        """Closes an account and purges its mail. Returns how many messages that was. It may be repeated."""
        try:
            account = await self.registry.close(mailbox)
        except StoreFull:
            # A full cluster takes no write at all, not even a shorter record. Deleting needs no room.
            account = await self.registry.account(mailbox, fresh=True)
            await self.keylists.erase(mailbox, account.owner if account else None)
            account = await self.registry.close(mailbox)
        await self.records.spread()
        await self._erase_records(mailbox, account.owner if account else None)
        purged = await self.pickup.purge(
            mailbox, list(filter(was_shown, await self.mailboxes.listing(mailbox)))
        )
        # Again, for what a request that was already under way has written.
        await self._erase_records(mailbox, account.owner if account else None)
        await self.registry.contests.forget(lambda contest: mailbox in (contest.holder, contest.asker))
        await self.registry.finish_removal(mailbox)
        return purged

    async def _erase_records(self, mailbox: str, owner: str | None) -> None:
        await self.connections.erase(mailbox)
        await self.records.delete(part_key(mailbox, "*"))
        await self.keylists.erase(mailbox, owner)
