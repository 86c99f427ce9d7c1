"""Taking mail in. A write is *checked* against the mailbox's count, unless `counting.py` says that it need not be."""

import asyncio
from functools import partial

from msgspec import Struct

from bridge.accounts.records import Recipient
from bridge.accounts.registry import Registry
from bridge.concurrency import Locks
from bridge.errors import ClockBehind, Conflict, Unavailable
from bridge.limits import Limits
from bridge.link.streams import EXPECTED_HEADER, Stored
from bridge.log.receipts import receipt_for
from bridge.log.record import HEADER, RETRY_HEADER, TRACE_HEADER, Entry, compose, entry_of, id_of
from bridge.mail.convoys import Convoys
from bridge.mail.counting import PROCESSES, Counting
from bridge.mail.disk import Disk
from bridge.mail.mailboxes import Mailboxes
from bridge.mail.quota import Quota
from bridge.mail.wakeups import Wakeups
from bridge.names import shard_of
from bridge.room import PartTaken


class Accepted(Struct, frozen=True):
    # False for a retry of a message that was stored before.
    new: bool
    # None for a retry whose original has left the mailbox.
    receipt: str | None

    def __bool__(self) -> bool:
        return self.new


class _Record(Struct):
    size: int
    headers: dict[str, str]
    body: bytes


class Intake:
    def __init__(
        self,
        mailboxes: Mailboxes,
        registry: Registry,
        quota: Quota,
        counting: Counting,
        wakeups: Wakeups,
        limits: Limits,
    ) -> None:
        self._mailboxes = mailboxes
        self._registry = registry
        self._quota = quota
        self._counting = counting
        self._wakeups = wakeups
        self._limits = limits
        self._disk = Disk(limits.store_folder)
        # One server syncs each message by itself, so there nothing is gained by waiting.
        self._convoys = Convoys() if mailboxes.replicated else None
        # In this process, a mailbox's unchecked writes overlap. A checked one holds its lock, and waits for them.
        self._checks = Locks()
        self._writes: dict[str, int] = {}
        self._writes_ended: dict[str, asyncio.Event] = {}

    async def accept(
        self, to: Recipient, payload: bytes, *, expires: float | None = None, trace: str | None = None
    ) -> Accepted:
        """Returns once JetStream has stored the payload, now or on an earlier try."""
        mailbox, account, size = to.mailbox, to.account, len(payload)
        clock = self._mailboxes.link.clock
        if clock.far_behind and self._mailboxes.stream(mailbox).name in clock.far_behind:
            raise ClockBehind(f"mail is refused, because {clock.doubt}")
        now = clock.now()
        until = now + self._limits.retention_seconds
        until = until if expires is None else min(until, expires)
        record = self._compose(to, payload, now, until, expires)
        if trace:
            record.headers[TRACE_HEADER] = trace

        large = self._quota.is_large(size)
        self._disk.claim(size)
        try:
            if large and account.large_until < until:
                await self._registry.mark_large(mailbox, until + self._limits.retention_seconds / 10)
            only_small = not large and account.large_until <= now
            on_defaults = account.max_messages is None and account.max_bytes is None
            plain = only_small and on_defaults and not await self._quota.is_crowded_with(mailbox, size)
            # The count that a running check reads decides whether this write needs one too.
            follows_check = mailbox in self._checks
            if follows_check or not (plain and self._counting.may_skip(mailbox)):
                async with self._checks[mailbox]:
                    if not (follows_check and plain and self._counting.may_skip(mailbox)):
                        return await self._store_checked(to, record, only_small=only_small)
            return await self._store(mailbox, record.headers, record.body)
        finally:
            self._disk.release(size)

    def _compose(
        self, to: Recipient, payload: bytes, now: float, until: float, expires: float | None
    ) -> _Record:
        keys = self._mailboxes.keys
        # The retry key includes an early expiry. Otherwise a longer-lived copy would count as a retry, and be lost
        # when the first expires.
        brief = expires if expires is not None and expires < now + self._limits.retry_seconds else ""
        retry_key = keys.digest(b"retry", f"{to.mailbox} {to.name_hash} {brief} ".encode() + payload)
        header, body = compose(keys, to.mailbox, to.name_hash, payload, now, until)
        return _Record(len(payload), {RETRY_HEADER: retry_key, HEADER: header}, body)

    async def _store_checked(self, to: Recipient, record: _Record, *, only_small: bool) -> Accepted:
        stream, subject = self._mailboxes.stream(to.mailbox), self._mailboxes.subject(to.mailbox)
        if to.mailbox in self._writes:
            await self._writes_ended.setdefault(to.mailbox, asyncio.Event()).wait()
        for _ in range(2 * PROCESSES):
            state, headers = await stream.state(subject), record.headers
            count = state.subjects.get(subject, 0)
            await self._counting.was_read(to.mailbox, count)
            retry_key = headers[RETRY_HEADER]
            if original := await self._quota.admit(to, record.size, retry_key, state, only_small=only_small):
                return self._retry_of(original)
            if self._quota.most_messages(to) - count <= PROCESSES:
                # The last places go to one process at a time: the write fails if another has written since.
                last = await self._mailboxes.newest(to.mailbox) if count else None
                newest = last.seq if last else 0
                if newest > state.last_seq:
                    continue
                headers = headers | {EXPECTED_HEADER: str(newest)}
            try:
                async with self._quota.claim(to.mailbox, record.size):
                    return await self._store(to.mailbox, headers, record.body, checked=True)
            except Conflict:
                continue
            except PartTaken:
                if original := await self._quota.copy_in(to.mailbox, retry_key, count, state):
                    return self._retry_of(original)
                raise
        raise Unavailable("other nodes kept changing the mailbox")

    async def _store(
        self, mailbox: str, headers: dict[str, str], body: bytes, *, checked: bool = False
    ) -> Accepted:
        stream, subject = self._mailboxes.stream(mailbox), self._mailboxes.subject(mailbox)
        self._writes[mailbox] = self._writes.get(mailbox, 0) + 1
        try:
            if self._convoys:
                seq, new = await self._convoys.send(
                    shard_of(mailbox), partial(stream.append_once, subject, body, headers)
                )
            else:
                seq, new = await stream.append_once(subject, body, headers)
        finally:
            if others := self._writes.pop(mailbox) - 1:
                self._writes[mailbox] = others
            elif ended := self._writes_ended.pop(mailbox, None):
                ended.set()
        self._wakeups.announce(mailbox, seq)
        if not new:
            return self._retry_of(await self._mailboxes.entry_at(mailbox, seq))
        keys = self._mailboxes.keys
        if checked:
            self._quota.stored(entry_of(keys, Stored(subject, seq, headers, body)))
        return Accepted(True, receipt_for(keys, id_of(keys, mailbox, seq, headers[HEADER])))

    def _retry_of(self, original: Entry | None) -> Accepted:
        return Accepted(False, receipt_for(self._mailboxes.keys, original.id) if original else None)
