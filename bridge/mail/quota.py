"""Whether a message fits: its mailbox's limits and reserve, and the mailbox's allotment in a filling shard."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager

from cachetools import TTLCache

from bridge.accounts.records import Recipient
from bridge.errors import MailboxFull, StoreFull
from bridge.limits import MAILBOX_CEILING, RESERVE, Limits
from bridge.link.streams import State
from bridge.log.record import Entry
from bridge.mail.mailboxes import Mailboxes
from bridge.names import shard_of
from bridge.room import CROWDED, UNSURE, Room

# The most that JetStream stores beside a payload and the subject's prefix: subject, headers, seal and checksum.
_STORED_OVERHEAD = 390
# A name may use its mailbox's reserve while it holds no more than this part of the limit, or for one message.
_NAME_PART = 1 / 20
_FILLING = 0.75
_NEARLY_FULL = 0.9
_LAST_ALLOTMENT = 32 * 1024
_USAGE_SECONDS = 5.0


def allotment(shard_bytes: int, fill: float) -> float:
    """The most that one mailbox may take up in a shard that is this full."""
    if fill <= CROWDED:
        return math.inf
    if fill <= _FILLING:
        return shard_bytes / 64
    return shard_bytes / 512 if fill <= _NEARLY_FULL else min(_LAST_ALLOTMENT, shard_bytes / 512)


def reachable_bytes(limits: Limits, prefix: str, messages: int, held_by_others: int) -> int:
    """The highest limit in bytes that a mailbox of up to so many messages can reach before its allotment stops it."""
    room = max(limits.shard_bytes * CROWDED - held_by_others, allotment(limits.shard_bytes, _FILLING))
    # With a high limit in messages and little room, only larger messages reach the limit in bytes.
    return int(max(room - messages * (_STORED_OVERHEAD + len(prefix)), room / 2))


def _fits(added: int, held: int, held_by_name: int, limit: float, reserve: float = RESERVE) -> bool:
    if held + added <= limit:
        return True
    modest = not held_by_name or held_by_name + added <= limit * _NAME_PART
    return modest and added <= limit and held + added <= math.ceil(limit * (1 + reserve))


class _Usage:
    """A mailbox's listing, added up, and kept in step with what this process stores and deletes."""

    def __init__(self, entries: list[Entry], count: int) -> None:
        self.bytes = 0
        self.messages_by_name = Counter[str]()
        self.bytes_by_name = Counter[str]()
        self.by_retry_key: dict[str, Entry] = {}
        self._ids: set[str] = set()
        for entry in entries:
            self.add(entry)
        # JetStream goes on counting messages that damage has taken. They must not use up the mailbox's room.
        self.missing = count - self.count

    @property
    def count(self) -> int:
        return len(self._ids)

    def add(self, entry: Entry) -> None:
        if entry.id not in self._ids:
            self._ids.add(entry.id)
            self.by_retry_key[entry.retry_key] = entry
            self._tally(entry, 1)

    def remove(self, entry: Entry) -> None:
        if entry.id in self._ids:
            self._ids.remove(entry.id)
            self.by_retry_key.pop(entry.retry_key, None)
            self._tally(entry, -1)

    def _tally(self, entry: Entry, sign: int) -> None:
        self.bytes += sign * entry.size
        self.messages_by_name[entry.name_hash] += sign
        self.bytes_by_name[entry.name_hash] += sign * entry.size


class Quota:
    def __init__(self, mailboxes: Mailboxes, limits: Limits) -> None:
        self._mailboxes = mailboxes
        self._limits = limits
        self._small_bytes = limits.mailbox_bytes // limits.mailbox_messages
        self._overhead = _STORED_OVERHEAD + len(mailboxes.link.names.prefix)
        self._rooms = [
            Room(shard, limits.shard_bytes, "mail store", of_records=False) for shard in mailboxes.shards
        ]
        self._usage: TTLCache[str, _Usage] = TTLCache(
            MAILBOX_CEILING, _USAGE_SECONDS, getsizeof=lambda usage: min(usage.count + 1, MAILBOX_CEILING)
        )

    def most_messages(self, to: Recipient) -> int:
        return to.account.max_messages or self._limits.mailbox_messages

    def is_large(self, size: int) -> bool:
        """Messages that are not large cannot pass the default limit in bytes before they reach that in number."""
        return size > self._small_bytes

    def is_crowded_with(self, mailbox: str, size: int) -> Awaitable[bool]:
        """Whether the mailbox's shard would be so full with this message that allotments apply."""
        return self._room_of(mailbox).is_crowded_with(size + self._overhead)

    def _room_of(self, mailbox: str) -> Room:
        return self._rooms[shard_of(mailbox)]

    async def admit(
        self, to: Recipient, size: int, retry_key: str, state: State, *, only_small: bool
    ) -> Entry | None:
        """Raises if the message does not fit, unless the mailbox has it already: then returns that copy."""
        self._room_of(to.mailbox).was_read(state.bytes)
        count, overhead = state.subjects.get(self._mailboxes.subject(to.mailbox), 0), self._overhead
        most_messages, most_bytes = self.most_messages(to), to.account.max_bytes or self._limits.mailbox_bytes
        fill = (state.bytes + size + overhead) / self._limits.shard_bytes
        # Until a shard is nearly full, an empty mailbox takes one message of any size.
        most_stored = allotment(self._limits.shard_bytes, fill) if count or fill > _NEARLY_FULL else math.inf

        # No listing is needed if the mailbox is within its limits even with every message at the largest size.
        at_most = count * (self._small_bytes if only_small else self._limits.message_bytes) + size
        if count < most_messages and at_most <= min(most_bytes, most_stored - (count + 1) * overhead):
            return None
        usage = await self._usage_of(to.mailbox, count, state)
        name_count, name_bytes = usage.messages_by_name[to.name_hash], usage.bytes_by_name[to.name_hash]
        within_limits = _fits(1, usage.count, name_count, most_messages) and _fits(
            size, usage.bytes, name_bytes, most_bytes
        )
        within_allotment = _fits(
            size + overhead,
            usage.bytes + usage.count * overhead,
            name_bytes + name_count * overhead,
            most_stored,
            RESERVE if fill <= _NEARLY_FULL else 0,
        )
        if within_limits and within_allotment:
            return None
        if original := usage.by_retry_key.get(retry_key):
            return original
        raise StoreFull("the mail store is too full") if within_limits else MailboxFull("the mailbox is full")

    async def copy_in(self, mailbox: str, retry_key: str, count: int, state: State) -> Entry | None:
        """The message, if the mailbox has it already."""
        return (await self._usage_of(mailbox, count, state)).by_retry_key.get(retry_key) if count else None

    async def _usage_of(self, mailbox: str, count: int, state: State) -> _Usage:
        usage = self._usage.get(mailbox)
        if usage is None or usage.count + usage.missing != count:
            usage = self._usage[mailbox] = _Usage(await self._mailboxes.listing(mailbox, state), count)
        return usage

    @asynccontextmanager
    async def claim(self, mailbox: str, size: int) -> AsyncIterator[None]:
        """Surrounds a checked write. Raises PartTaken if the sender's address holds too much of the shard."""
        room, size = self._room_of(mailbox), size + self._overhead
        async with room.claim(size, or_one=True):
            try:
                yield
            except UNSURE:
                # Its sequence is unknown, so it counts until the mailbox is empty.
                room.count(self._mailboxes.subject(mailbox), size)
                raise

    def stored(self, entry: Entry) -> None:
        self._room_of(entry.mailbox).count(entry.seq, entry.size + self._overhead)
        if usage := self._usage.get(entry.mailbox):
            usage.add(entry)

    def removed(self, mailbox: str, entries: list[Entry]) -> None:
        if usage := self._usage.get(mailbox):
            for entry in entries:
                usage.remove(entry)
