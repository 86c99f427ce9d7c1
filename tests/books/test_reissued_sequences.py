import time

from bridge.books.drafts import Drafts
from bridge.books.index.database import Index
from bridge.link.connection import Link
from bridge.link.options import NatsOptions
from bridge.log.event_log import EventLog
from bridge.log.events import Data
from bridge.log.record import Entry

MAILBOX = "00" * 8
# Two messages under the same sequence of shard 0.
LOST, SUCCESSOR = (f"0{42:011x}{stamp * 20}" for stamp in "ab")


async def test_a_lost_message_is_named_though_its_successor_is_acknowledged_before_any_recheck():
    log, index, now = EventLog(Link(NatsOptions(())), "store"), Index(), time.time()
    accepted = log.event("delivery.accepted", f"{LOST}.accepted", now - 60, MAILBOX, Data(LOST, bytes=1))
    index.events.add_events([accepted], 1)
    index.mail.add_messages([Entry(SUCCESSOR, MAILBOX, 42, now, now + 60, 1, "", "", None)], 60, {})

    reissued = set()
    drafts = Drafts(index, log, reissued.add)
    drafts.take_over()
    drafts.settled(MAILBOX, [(SUCCESSOR, now, 1)], "acknowledged", now)
    for log_seq, batch in enumerate(drafts.take(), 2):
        index.events.add_events(batch, log_seq)
        index.mail.follow(batch)

    assert reissued == {0}
    assert [(found.id, found.certain) for found in index.events.unsettled(0, 42)] == [(LOST, True)]
