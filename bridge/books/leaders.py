"""The audit's dealings with a shard's replicas: asking the followers for what the leader lacks."""

from bridge.books.checkpoint import Checkpoint
from bridge.books.index.database import Index
from bridge.books.missing import Missing
from bridge.books.rechecking_reader import PAGE
from bridge.link.consumers import Consumer
from bridge.link.streams import State
from bridge.mail.mailboxes import Mailboxes


async def kept_by_a_follower(
    mailboxes: Mailboxes, index: Index, shard: int, state: State, gone: list[Missing], unnamed: bool
) -> tuple[str, int] | None:
    """The follower that holds most of the mail which the leader lacks, and the last such message's sequence.

    With `unnamed`, mail that the books have never heard of is missing too.
    """
    stream, wanted = mailboxes.shards[shard], {message.id for message in gone}
    kept: dict[str, list[int]] = {}
    for server in state.reachable:
        consumer = await Consumer.create_on(server, stream, "", headers_only=True)
        try:
            while page := await consumer.pull(PAGE):
                seqs = {e.id: e.seq for e in mailboxes.entries(page) if e.seq <= index.read.mail[shard]}
                known = index.mail.holds(seqs) | index.events.with_outcome(seqs) if unnamed else seqs
                if found := [seq for key, seq in seqs.items() if key in wanted or key not in known]:
                    kept.setdefault(server, []).extend(found)
        finally:
            await consumer.close()
    if not kept:
        return None
    best = max(kept, key=lambda server: len(kept[server]))
    return best, kept[best][-1]


async def depose(
    mailboxes: Mailboxes, checkpoint: Checkpoint, shard: int, state: State, fuller: str, seq: int
) -> None:
    """Notes what the leader lacks, since a flipped bit shows in no count, and asks it to give way."""
    stream = mailboxes.shards[shard]
    checkpoint.lacking[f"{stream.name} {state.leader}"] = seq
    await stream.copies.depose(state, fuller)
