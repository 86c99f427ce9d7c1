"""Webhook attempts, and replaying those that failed."""

from starlette.exceptions import HTTPException

from bridge.webhooks.queue import WebhookQueue
from mediator.operator import shapes
from mediator.operator.operations.call import Call, needs
from mediator.outbound.webhooks import url_hash


@needs("read")
async def webhooks(call: Call, question: shapes.AttemptsQuestion) -> shapes.Webhooks:
    """The webhook backlog, and attempts, newest first."""
    queue, url = WebhookQueue(call.store.link), call.services.settings.webhook_url
    found = await queue.attempts(question.before, question.limit + 1, failed_only=question.failed)
    backlog, page = await queue.backlog(), found[: question.limit]
    return shapes.Webhooks(
        configured=url is not None,
        stopped=url is not None and await queue.gone_receiver() == url_hash(call.store.keys, url),
        unreplayed=await queue.unreplayed(),
        last_failure=await _last_failure(queue),
        pending=backlog.pending,
        oldest_seconds=backlog.oldest_seconds,
        attempts=page,
        next=page[-1].position if len(found) > len(page) else None,
    )


async def _last_failure(queue: WebhookQueue) -> int | None:
    return next((attempt.position for attempt in await queue.attempts(None, 1, failed_only=True)), None)


def _posting_queue(call: Call) -> WebhookQueue:
    if call.services.settings.webhook_url is None:
        raise HTTPException(
            409, "Webhooks are off on this node, so nothing was replayed. Set WEBHOOK_URL first."
        )
    return WebhookQueue(call.store.link)


@needs("administer")
async def replay(call: Call, question: shapes.AttemptQuestion) -> shapes.Replaying:
    """Queues the event of a final failure to be posted again, once."""
    if (result := await _posting_queue(call).replay(question.position)) is None:
        raise HTTPException(404, f"There is no final failure at position {question.position}.")
    if result == "queued":
        await call.record("replay", count=1)
    return shapes.Replaying(question.position, result == "queued")


@needs("administer")
async def replay_all(call: Call, question: shapes.ReplayAllQuestion) -> shapes.ReplayingAll:
    """Replays every final failure that has not been replayed, up to the position `through`."""
    queue = _posting_queue(call)
    # Without a bound, replays that fail at once would be replayed again without end.
    through = await _last_failure(queue) if question.through is None else question.through
    if queued := await queue.replay_all(through or 0):
        await call.record("replay", count=queued)
    return shapes.ReplayingAll(queued)
