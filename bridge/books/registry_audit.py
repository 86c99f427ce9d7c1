"""Noticing that damage has taken records from the registry, and mending what can be mended."""

import logging
import time

from bridge.accounts.cache import RegistryCache
from bridge.accounts.keylists import Keylists
from bridge.books.account_reader import AccountReader
from bridge.books.checkpoint import Checkpoint
from bridge.books.index.database import Index
from bridge.books.registry_sweep import RegistrySweep
from bridge.errors import Fault

log = logging.getLogger(__name__)

# How much of a round goes to mending. Beyond this many accounts, and with no sign of damage, it is one page.
_MENDING_SECONDS = 0.02
_FEW_ACCOUNTS = 1000


class RegistryAudit:
    def __init__(
        self,
        records: RegistryCache,
        keylists: Keylists,
        reader: AccountReader,
        index: Index,
        checkpoint: Checkpoint,
    ) -> None:
        self._records = records
        self._keylists = keylists
        self._reader = reader
        self._link = records.link
        self._index = index
        self._checkpoint = checkpoint
        self._stranded: set[str] = set()
        self._sweep: RegistrySweep | None = None
        self._suspects: list[str] = []
        self._damaged = False

    def is_stranded(self, mailbox: str) -> bool:
        return mailbox in self._stranded and not self._index.has_record(mailbox)

    async def recheck_all(self) -> None:
        """Not all damage shows in the counts. So the registry is read again, and accounts that hold mail are mended."""
        await self._reader.begin_recheck()
        await self._begin_sweep((await self._records.stream.state()).last_seq)

    async def _begin_sweep(self, end: int) -> None:
        await self.close()
        self._sweep = RegistrySweep(self._records, self._index, end)

    async def close(self) -> None:
        if self._sweep:
            await self._sweep.close()

    async def run(self) -> None:
        """Nothing deletes an account's record, so there are never fewer, and the stream never ends earlier."""
        checkpoint, index = self._checkpoint, self._index
        while True:
            state = await self._records.stream.state()
            if await self._records.stream.copies.fullest(state) != state.leader:
                return
            before, end = index.read.registry, state.last_seq
            if end < checkpoint.registry:
                await self._reader.rewind(end)
                while self._reader.rechecking:
                    await self._reader.recheck()
            while await self._reader.read_towards(end):
                pass
            # A record that is rewritten during the reading moves beyond `end`.
            if index.records >= checkpoint.accounts or index.read.registry <= before:
                break
        if (lost := max(checkpoint.accounts - index.records, checkpoint.registry - end)) > 0:
            log.error(
                "%s has lost at least %d record(s). Routes and accounts are made anew where the rest tells how; "
                "other wallets must enrol again, and a block may have been lifted",
                self._records.stream.name,
                lost,
            )
            checkpoint.lost_records += lost
            checkpoint.last_loss = self._link.clock.now()
            self._damaged = True
            await self._begin_sweep(end)
        checkpoint.accounts, checkpoint.registry = index.records, end

    async def recheck_some(self) -> None:
        until = time.monotonic() + _MENDING_SECONDS * (self._damaged or self._index.records <= _FEW_ACCOUNTS)
        with self._link.faults.reported("rechecking the registry"):
            while self._sweep:
                await self._records.stream.copies.require_whole_leader()
                await self._step(self._sweep)
                if time.monotonic() >= until:
                    return

    async def _step(self, sweep: RegistrySweep) -> None:
        """The index must know which accounts are left before the sweep asks it."""
        if self._reader.rechecking:
            await self._reader.recheck()
        elif self._suspects:
            await self._mend(self._suspects[-1])
            self._suspects.pop()
        elif sweep.finished:
            self._sweep, self._damaged = None, False
        else:
            found = await sweep.next_suspects()
            # An enrolment or import that is under way also lacks its route, but holds no mail yet.
            self._suspects = found if self._damaged else [box for box, _ in self._index.mail.newest(found)]

    async def _mend(self, mailbox: str) -> None:
        try:
            if await self._keylists.mend(mailbox):
                return
        except Fault as error:
            self._link.faults.report("mending an account", error)
        # A removed account leaves a record behind.
        if not await self._records.stream.last(f"{self._records.root}account.{mailbox}"):
            self._stranded.add(mailbox)
            log.error(
                "mailbox %s holds mail but has no account. Unless it comes back, that mail is lost", mailbox
            )
