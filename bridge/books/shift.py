"""One node's time as the bookkeeper: it follows the streams in rounds, from an index that has caught up.

An outage only pauses the work. Every step keeps what it has read until the log has taken it.
"""

import time
from functools import partial

import anyio.lowlevel

from bridge import records
from bridge.accounts.keylists import Keylists
from bridge.books import delivery_counts
from bridge.books.account_reader import AccountReader
from bridge.books.audit import Audit
from bridge.books.checkpoint import Checkpoint
from bridge.books.drafts import Accounting
from bridge.books.index.database import Index
from bridge.books.index.mail import Held
from bridge.books.journal_reader import PAGE, JournalReader, Record
from bridge.books.log_writer import LogWriter
from bridge.books.mail_reader import MailReader, read_retention
from bridge.books.registry_audit import RegistryAudit
from bridge.books.removal import Removals
from bridge.books.sources import Sources
from bridge.books.waiting import Waiting
from bridge.concurrency import each
from bridge.errors import Unreadable
from bridge.link.duty import Duty
from bridge.log.journal import decode_notes
from bridge.mail.presence import Presence
from bridge.names import SHARDS, shard_of

# How much is done between two turns of the event loop.
_STEP = 200
_SAVE_SECONDS = 1.0
_AUDIT_SECONDS = 2.0
# While the bookkeeper has a backlog, audits wait, but no longer than this.
_BUSY_AUDIT_SECONDS = 30.0
_TIDY_SECONDS = 10.0
_RECHECK_SECONDS = 86_400
# When mail that is due to expire, and that a cluster's leader lacks, is looked for again.
_LOOK_AGAIN_SECONDS = 5.0
# A new bookkeeper may still owe `waiting` for mail as young as this, up to so many messages of a shard.
_RECENT_SECONDS = 600
_RECENT_MESSAGES = 2000
_NEVER = float("-inf")


class Follower:
    def __init__(
        self,
        sources: Sources,
        keylists: Keylists,
        duty: Duty[Checkpoint],
        checkpoint: Checkpoint,
        index: Index,
        journal: JournalReader,
        presence: Presence,
    ) -> None:
        self.index = index
        self.checkpoint = checkpoint
        # Whether all that the streams held at the takeover has been logged.
        self.ready = False
        # When the present round began, and the last one that left nothing unread, by the monotonic clock.
        self.round_began = self.idle_since = _NEVER
        index.events.trimmed = checkpoint.trimmed
        for shard, position in enumerate(checkpoint.mail):
            index.mail.unread_after(shard, position)  # Its acceptance may not have been logged.
        delivery_counts.restore(index, checkpoint.redelivered)
        mailboxes = sources.mailboxes
        self._sources = sources
        self._duty = duty
        self._journal = journal
        self._removals = Removals(mailboxes, sources.registry)
        self._waiting = Waiting(presence, index)
        self._accounting = Accounting(index, sources.log, checkpoint, self._removals.follow)
        self._log = LogWriter(sources.log, self._accounting, self._save)
        self._accounts = AccountReader(sources.registry_records, index)
        self._mail = [
            MailReader(shard, mailboxes, self._accounting, self._removals, self._waiting)
            for shard in range(SHARDS)
        ]
        self._audit = Audit(mailboxes, self._mail, self._accounting, self._log.write, self._finish_journal)
        self._registry_audit = RegistryAudit(
            sources.registry_records, keylists, self._accounts, index, checkpoint
        )
        self._started = False
        self._session = 0
        self._saved = records.encode(checkpoint)
        self._saved_at = self._audited_at = self._tidied_at = self._rechecked_at = _NEVER

    async def close(self) -> None:
        await self._log.close()
        await self._accounts.close()
        await self._registry_audit.close()
        await each(MailReader.close, self._mail)

    async def work(self) -> bool:
        """One round. Returns whether more is waiting."""
        self.round_began = began = time.monotonic()
        if not self._started:
            await self._start()
        await self._log.write()
        # After a reconnection, NATS may have restarted and come back with less than it had.
        session = self._sources.link.session
        if session != self._session or began - self._rechecked_at > _RECHECK_SECONDS:
            await self._audit.recheck_all()
            await self._registry_audit.recheck_all()
            await self._run_audits()
            self._session, self._rechecked_at = session, began
        backlog = await self._follow()
        hurried = await self._audit.recheck_some()
        if not (backlog or hurried):
            await self._registry_audit.recheck_some()
        if self._audit.due or began - self._audited_at > (_BUSY_AUDIT_SECONDS if backlog else _AUDIT_SECONDS):
            await self._run_audits()
        if began - self._tidied_at > _TIDY_SECONDS:
            await self._tidy()
        if began - self._saved_at > _SAVE_SECONDS:
            await self._save_positions()
            self._saved_at = began
        self.ready = True
        if not (busy := backlog or hurried or self._audit.due or bool(self._audit.doubted)):
            self.idle_since = began
        return busy

    async def _start(self) -> None:
        if not self.checkpoint.log:
            # Without a checkpoint, the counts can be made again only from a whole log and a whole journal.
            log, journal = await self._sources.log.stream.state(), await self._sources.journal.stream.state()
            self._audit.counts_known &= (log.messages, journal.messages) == (log.last_seq, journal.last_seq)
        await self._log.replay()
        for shard in range(SHARDS):
            self._waiting.arrived(
                self.index.mail.latest(shard, self.index.now() - _RECENT_SECONDS, _RECENT_MESSAGES)
            )
        self._started = True

    async def _run_audits(self) -> None:
        await self._audit.run()
        await self._registry_audit.run()
        await self._removals.carry_out()
        self._audited_at = time.monotonic()

    async def _follow(self) -> bool:
        busy = any(await each(MailReader.read, self._mail))
        await self._log.write()
        await self._take_notes(notes := await self._journal.read())
        # An ack that is in the journal already goes before expiry.
        acks_read = len(notes) < PAGE
        busy |= not acks_read or await self._expire()
        due = self._waiting.due(acks_read=acks_read)
        for start in range(0, len(due), _STEP):
            self._accounting.waiting(due[start : start + _STEP], self.index.now())
            await anyio.lowlevel.checkpoint()
        await self._log.write()
        await self._removals.carry_out()
        return await self._accounts.read() or busy

    async def _take_notes(self, page: list[Record]) -> None:
        report = partial(self._sources.link.faults.report, "reading the journal")
        for seq, record in page:
            for position, note in enumerate(decode_notes(record, report)):
                try:
                    if note.what == "miscounted" and note.mailbox:
                        self._audit.doubted.add(shard_of(note.mailbox))
                    else:
                        self._accounting.noted(note, note.id or f"{seq}-{position}")
                except Unreadable as error:
                    report(error)
            await anyio.lowlevel.checkpoint()

    async def _finish_journal(self) -> None:
        end = await self._journal.end()
        await self._log.write()
        while self._journal.position < end and (page := await self._journal.read(end)):
            await self._take_notes(page)
            await self._log.write()

    async def _expire(self) -> bool:
        if self._sources.link.clock.doubt:
            return False
        now = self.index.now()
        due = self.index.mail.due(now, _STEP)

        async def expire(held: Held) -> None:
            # The index comes from a file on this node, so its word alone deletes nothing.
            found = await self._sources.mailboxes.find(held.mailbox, held.id)
            if found and (expires := self.index.mail.expiry_of(found[0])) > now:
                self.index.mail.set_expiry(held, expires)
                return
            if not found and self._sources.mailboxes.replicated:
                # Another replica may hold it. The audit asks them, and settles it if none does.
                self._audit.doubted.add(shard_of(held.mailbox))
                self.index.mail.set_expiry(held, now + _LOOK_AGAIN_SECONDS)
                return
            outcome = "lost" if self._registry_audit.is_stranded(held.mailbox) else "expired"
            if found and outcome == "lost":
                self._removals.add(held.mailbox, held.id)
            self._accounting.settled(held.mailbox, [(held.id, held.accepted, held.size)], outcome, now)

        await each(expire, due)
        return len(due) == _STEP

    async def _tidy(self) -> None:
        await read_retention(self._sources.mailboxes, self.index)
        await self._log.follow_limits()
        self._tidied_at = time.monotonic()

    async def _save_positions(self) -> None:
        """Nothing is drafted and unlogged at this point, so the checkpoint and the cache may both move on."""
        await self._log.write()
        self.checkpoint.journal = self._journal.position
        self.checkpoint.mail = [reader.position for reader in self._mail]
        delivery_counts.record(self.index, self.checkpoint.redelivered)
        await self._save()
        self._journal.forget_through(self.checkpoint.journal)
        await self.index.commit_if_due()

    async def _save(self) -> None:
        # The next bookkeeper carries out only those outcomes that the checkpoint has not counted.
        await self._removals.carry_out()
        if (encoded := records.encode(self.checkpoint)) != self._saved:
            await self._duty.save(self.checkpoint)
            self._saved = encoded
        else:
            await self._duty.confirm()
