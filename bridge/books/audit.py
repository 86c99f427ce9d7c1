"""Finding accepted mail that is gone without an outcome: lost to damage, or aged out while no node ran.

JetStream reports neither. So every few seconds the audit checks that each sequence of a shard belongs to waiting mail
or to an outcome, and that the stream holds as much as the index. After damage even JetStream's counts can be wrong,
so each shard is also rechecked, message by message: quickly if the figures disagree, and slowly after a start, after
a reconnection and once a day. Mail is judged only after such a recheck. A deletion is noted in the journal before it
is made, so the journal is first read to its end.

On a cluster each new leader is rechecked too, and vouched for if it lacks nothing. What it lacks is called lost only
if no follower that can be reached has it.
"""

import logging
from collections.abc import Awaitable, Callable

import anyio

from bridge import timing
from bridge.books.drafts import Accounting
from bridge.books.leaders import depose, kept_by_a_follower
from bridge.books.mail_reader import MailReader
from bridge.books.missing import Missing, unsettled_in_log
from bridge.books.rechecking_reader import PAGE
from bridge.concurrency import each
from bridge.link.streams import State
from bridge.log.record import sequence_of
from bridge.mail.mailboxes import Mailboxes

log = logging.getLogger(__name__)

# A slow recheck saves up its page a round, and reads so many at once. While its consumer stands, each purge in the
# shard has the server count what is left for it, which takes 10 ms with 100,000 mailboxes.
_BURST_PAGES = 10


class Audit:
    def __init__(
        self,
        mailboxes: Mailboxes,
        readers: list[MailReader],
        accounting: Accounting,
        write: Callable[[], Awaitable[None]],
        finish_journal: Callable[[], Awaitable[None]],
    ) -> None:
        """`write` logs what is drafted. `finish_journal` logs all that the journal holds by now."""
        # False while the checkpoint is a new one beside an old store. Its counts are then set, not believed.
        self.counts_known = True
        # Shards that are to be rechecked without delay.
        self.doubted: set[int] = set()
        self._mailboxes = mailboxes
        self._link = mailboxes.link
        self._readers = readers
        self._accounting = accounting
        self._index = accounting.index
        self._write = write
        self._finish_journal = finish_journal
        # Shards whose recheck has begun and has not been judged, and those of them that are in a hurry.
        self._unjudged: set[int] = set()
        self._hurried: set[int] = set()
        self._saved_pages = 0

    @property
    def due(self) -> bool:
        """Whether a recheck has ended, and waits to be judged."""
        return any(not self._readers[shard].rechecking for shard in self._unjudged)

    async def recheck_all(self) -> None:
        await each(MailReader.begin_recheck, self._readers)
        self._unjudged.update(reader.shard for reader in self._readers)
        self._saved_pages = _BURST_PAGES
        # New mail may have refilled a stream that was cut short. It must be logged before the mail that follows it.
        newest = await each(lambda reader: reader.stream.at(max(1, reader.position)), self._readers)
        for reader, stored in zip(self._readers, newest, strict=True):
            entries = self._mailboxes.entries([stored] if stored and reader.position else [])
            if self._accounting.accept_unlogged(entries):
                self._hurried.add(reader.shard)
                while reader.rechecking:
                    await reader.recheck()
                    await self._write()

    async def recheck_some(self) -> bool:
        """A page of each shard that is in a hurry, and a page a round of the rest. Returns whether to hurry on."""
        for shard in self.doubted - self._hurried:
            await self._hurry(self._readers[shard])
        self.doubted.clear()
        for shard in self._hurried:
            if self._readers[shard].rechecking:
                await self._readers[shard].recheck()
                await self._write()
        self._saved_pages += 1
        if self._saved_pages >= _BURST_PAGES:
            self._saved_pages = 0
            await self._recheck_burst()
        return any(self._readers[shard].rechecking for shard in self._hurried)

    async def _recheck_burst(self) -> None:
        room = _BURST_PAGES * PAGE
        for reader in self._readers:
            while reader.rechecking and room > 0:
                room -= await reader.recheck()
                await self._write()
            if reader.shard not in self._hurried:
                await reader.pause_recheck()

    async def _hurry(self, reader: MailReader) -> None:
        await reader.begin_recheck()
        self._unjudged.add(reader.shard)
        self._hurried.add(reader.shard)

    async def run(self) -> None:
        began, session = self._link.clock.now(), self._link.session
        await self._finish_journal()
        for reader, sequences in zip(self._readers, self._accounting.lately_settled, strict=True):
            # A later version may have delivered a message that this one cannot read.
            self._index.read.unreadable[reader.shard].difference_update(sequences)
            sequences.clear()
        states = await each(self._state, self._readers)
        while any(await each(lambda r: r.read_towards(states[r.shard].last_seq), self._readers)):
            await self._write()
        await self._finish_journal()
        for reader, state in zip(self._readers, states, strict=True):
            if not self.counts_known:
                self._accounting.checkpoint.settled[reader.shard] += self._unaccounted(reader)
            if await reader.stream.copies.fullest(state) != state.leader:
                self._give_up(reader)
                continue
            if reader.term != state.term:
                await reader.begin_recheck()
                reader.term, self._saved_pages = state.term, _BURST_PAGES
                self._unjudged.add(reader.shard)
            if reader.shard in self._unjudged and not reader.rechecking:
                await self._judge(reader, state, session)
            elif self._unaccounted(reader) > 0 or self._held_by(reader, state) > state.messages:
                self.doubted.add(reader.shard)
                self._accounting.checkpoint.vouched.pop(reader.shard, None)
        self.counts_known = True
        if not (self.doubted or self._hurried):
            self._accounting.checkpoint.unsettled_since = self._index.mail.minute_of_oldest(began)

    def _give_up(self, reader: MailReader) -> None:
        """Nothing can be judged while a short replica leads."""
        self._accounting.checkpoint.vouched.pop(reader.shard, None)
        reader.term = ""
        self._unjudged.discard(reader.shard)
        self._hurried.discard(reader.shard)

    async def _state(self, reader: MailReader) -> State:
        """A stream that was cut short or restored will issue its last sequences again."""
        accounting, shard = self._accounting, reader.shard
        reached = max(reader.position, accounting.highest[shard])
        state = await reader.stream.state()
        if state.last_seq < reached and self._mailboxes.replicated:
            await anyio.sleep(timing.LEADER_LAG_SECONDS)
            state = await reader.stream.state()
            if state.last_seq < reached:
                await reader.stream.copies.require_whole_leader()
        if state.last_seq < reached:
            checkpoint = accounting.checkpoint
            checkpoint.settled[shard] -= reached - state.last_seq
            checkpoint.mail[shard] = min(checkpoint.mail[shard], state.last_seq)
            accounting.highest[shard] = 0
            accounting.reissued.add(shard)
            await reader.rewind(state.last_seq)
            await self._hurry(reader)
        return state

    def _unaccounted(self, reader: MailReader) -> int:
        unreadable = self._index.read.unreadable[reader.shard]
        held_unread = len(unreadable.difference(self._accounting.lately_settled[reader.shard]))
        return self._accounting.unaccounted(reader.shard, reader.position) - held_unread

    def _held_by(self, reader: MailReader, state: State) -> int:
        """The least that the stream must have held when it gave its state."""
        held = self._index.mail.shard_depths[reader.shard] + len(self._index.read.unreadable[reader.shard])
        return held - (reader.position - state.last_seq)

    async def _judge(self, reader: MailReader, state: State, session: int) -> None:
        accounting, shard = self._accounting, reader.shard
        if shard not in self._hurried and self._unaccounted(reader) > 0:
            await self._hurry(
                reader
            )  # The slow recheck may have passed the place before anything happened there.
            return
        suspects = self._unsettled(list(reader.suspects.values()))
        if self._unaccounted(reader) > 0 or shard in accounting.reissued:
            suspects += unsettled_in_log(self._index, shard, state.last_seq)
        gone = await self._confirmed(reader, suspects)
        if session != self._link.session:
            return  # NATS may have restarted meanwhile, so everything is about to be rechecked.
        unaccounted = self._unaccounted(reader)
        # The log may have lost a message's outcome. So its word alone counts only if as many are really missing.
        believable = sum(not message.certain for message in gone) <= unaccounted
        named = [message for message in gone if message.certain or believable]
        unnamed = unaccounted - sum(not message.held for message in named)
        if state.term and not await self._leader_has_all(reader, state, gone, unnamed > 0):
            return
        if unnamed < 0:
            # Sequences were issued twice before that was noticed.
            accounting.checkpoint.settled[shard] += unnamed
        elif self._mailboxes.replicated:
            # A damaged replica may have been read. The leader must lack them too.
            left = self._held_by(reader, state) - sum(message.held for message in named)
            unnamed = min(unnamed, unnamed + left - state.messages)
        self._report(reader, named, max(0, unnamed))
        reader.suspects.clear()
        for shards in (self._unjudged, self._hurried, accounting.reissued):
            shards.discard(shard)
        await self._write()
        # These outcomes may be of sequences beyond the stream's end, which the count has allowed for already.
        beyond = {sequence_of(message.id) for message in named}
        accounting.lately_settled[shard][:] = [s for s in accounting.lately_settled[shard] if s not in beyond]

    async def _leader_has_all(
        self, reader: MailReader, state: State, gone: list[Missing], unnamed: bool
    ) -> bool:
        """Whether one leader has led since the recheck began, and no follower holds what it lacks."""
        checkpoint, shard = self._accounting.checkpoint, reader.shard
        if (now := await reader.stream.state()).term != state.term:
            self._give_up(reader)
            return False
        if gone or unnamed:
            checkpoint.vouched.pop(shard, None)
            if kept := await kept_by_a_follower(self._mailboxes, self._index, shard, now, gone, unnamed):
                self._give_up(reader)
                await depose(self._mailboxes, checkpoint, shard, state, *kept)
                return False
        checkpoint.vouched[shard] = state.term
        return True

    def _unsettled(self, messages: list[Missing]) -> list[Missing]:
        held = self._index.mail.holds(message.id for message in messages)
        settled = self._index.events.with_outcome(message.id for message in messages)
        return [m for m in messages if m.id not in settled and m.held == (m.id in held)]

    async def _confirmed(self, reader: MailReader, suspects: list[Missing]) -> list[Missing]:
        """Those that the stream's leader does not hold, and whose deletion nobody has noted."""
        if not suspects:
            return []

        async def absent(message: Missing) -> bool:
            if not message.held and sequence_of(message.id) in self._index.read.unreadable[reader.shard]:
                return False
            found = await self._mailboxes.find(message.mailbox, message.id)
            if found and not message.held and found[0].seq <= reader.position:
                reader.hold([found[0]], new=False)
            return found is None

        gone = [message for message, no in zip(suspects, await each(absent, suspects), strict=True) if no]
        await self._finish_journal()
        return self._unsettled(gone)

    def _report(self, reader: MailReader, named: list[Missing], unnamed: int) -> None:
        now, lost = self._link.clock.now(), 0

        def reason(accepted: float) -> str:
            accepted += self._link.clock.lag(accepted)
            return "expired" if accepted + self._index.read.retention <= now else "lost"

        for message in named:
            outcome = reason(message.accepted)
            self._accounting.settled(
                message.mailbox, [(message.id, message.accepted, message.size)], outcome, now
            )
            lost += outcome == "lost"
        if unnamed:
            outcome = reason(self._accounting.checkpoint.unsettled_since)
            self._accounting.vanished(reader.stream.name, unnamed, outcome, now)
            lost += unnamed * (outcome == "lost")
        if lost:
            log.error(
                "%s has lost %d accepted message(s): the store was damaged, restored from an older copy, changed by "
                "something else, or aged out by a server's wrong clock. `mediator events --reason lost` lists them",
                reader.stream.name,
                lost,
            )
