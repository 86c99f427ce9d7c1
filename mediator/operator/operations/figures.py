"""What the bookkeeper knows: totals, mailboxes, waiting mail and the log."""

from msgspec.structs import asdict, replace

from bridge.books import questions as q
from bridge.log.receipts import message_named
from mediator.operator import shapes
from mediator.operator.operations.call import Call, needs
from mediator.operator.operations.names import count_contested
from mediator.outbound.status import failing_endpoints


@needs("read")
async def health(call: Call) -> shapes.Health:
    """Whether the store takes writes, and the troubles. This needs no bookkeeper, which may be one of them."""
    fault = call.store.mail.writes.fault
    return shapes.Health(str(fault) if fault else None, call.store.lookout.troubles)


@needs("read")
async def overview(call: Call, question: q.OverviewQuestion) -> shapes.Status:
    """Totals, mailboxes by state, and series of traffic, depth and ages."""
    found = await call.ask(question, q.Overview)
    return shapes.Status(
        **asdict(found),
        failing_endpoints=len(await failing_endpoints(call.store)),
        contested_names=await count_contested(call),
    )


@needs("read")
async def totals(call: Call) -> q.Overview:
    """The cheapest overview, for pages that show only a few of its counts."""
    return await call.ask(q.OverviewQuestion("10m"), q.Overview)


@needs("read")
async def mailboxes(call: Call, question: q.MailboxesQuestion) -> q.MailboxPage:
    """Mailboxes, the deepest, largest or oldest first. Within a state, the most urgent come first by default."""
    return await call.ask(question, q.MailboxPage)


@needs("read")
async def messages(call: Call, question: q.MessagesQuestion) -> q.MessagePage:
    """The ids, sizes and times of a mailbox's waiting messages, oldest first."""
    return await call.ask(question, q.MessagePage)


@needs("read")
async def timeline(call: Call, question: q.TimelineQuestion) -> q.Timeline:
    """One message's events. A waiting message is found even after they have left the log."""
    question = replace(question, message=message_named(call.store.keys, question.message))
    return await call.ask(question, q.Timeline, "The log holds nothing about such a message.")


@needs("read")
async def events(call: Call, question: q.EventsQuestion) -> q.EventPage:
    """The delivery log: newest first, or with `after` as it was logged. Only a null `next` ends it."""
    return await call.ask(question, q.EventPage)
