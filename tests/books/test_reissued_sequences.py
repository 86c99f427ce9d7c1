import time

from bridge.books.checkpoint import Checkpoint
from bridge.books.drafts import Accounting
from bridge.books.index.database import Index
from bridge.books.missing import unsettled_in_log
from bridge.link.connection import Link
from bridge.link.options import NatsOptions
from bridge.log.events import Data, EventLog
from bridge.log.record import Entry

MAILBOX = "00" * 8
# Two messages under the same sequence of shard 0.
LOST, SUCCESSOR = (f"0{42:011x}{stamp * 20}" for stamp in "ab")


async def test_a_lost_message_is_named_though_its_successor_is_acknowledged_before_any_recheck():
    log, index, now = EventLog(Link(NatsOptions(())), "store"), Index(), time.time()
    accepted = log.event("delivery.accepted", f"{LOST}.accepted", now - 60, MAILBOX, Data(LOST, bytes=1))
    index.events.add_events([accepted], 1)
    index.mail.add_messages([Entry(SUCCESSOR, MAILBOX, 42, now, now + 60, 1, "", "", None)], 60, {})

    accounting = Accounting(index, log, Checkpoint(), lambda *_: None)
    accounting.settled(MAILBOX, [(SUCCESSOR, now, 1)], "acknowledged", now)
    for log_seq, batch in enumerate(accounting.take(), 2):
        index.events.add_events(batch, log_seq)

    assert accounting.reissued == {0}
    assert [(found.id, found.certain) for found in unsettled_in_log(index, 0, 42)] == [(LOST, True)]
