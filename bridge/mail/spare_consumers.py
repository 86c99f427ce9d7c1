"""Consumers that wait a few seconds for another drain.

A cluster logs the making of a consumer, and its deletion, on every server. Turning one to another mailbox costs a
third of that. One that nobody takes is dropped by its server.
"""

import time
from collections import defaultdict

from bridge import timing
from bridge.errors import Rejected, StoreError
from bridge.link.consumers import Consumer
from bridge.link.streams import State
from bridge.mail.mailboxes import Mailboxes
from bridge.names import shard_of

_SPARES_PER_SHARD = 6
# Where NATS limits consumers, a spare takes the place of one that has work to do. So after a refusal none is kept.
_AFTER_REFUSAL_SECONDS = 600
# After a refusal, short pages are read without a consumer until the idle ones have gone, and as long again. Every node
# that adds to the crowd is refused too, so there is soon room for the jobs that compare replicas, which need consumers.
_STAND_BACK_SECONDS = 2 * timing.CONSUMER_IDLE_SECONDS
_SHORT_PAGE = 20


class SpareConsumers:
    def __init__(self, mailboxes: Mailboxes) -> None:
        self._mailboxes = mailboxes
        # By shard, oldest first: each with the time until which it may be used.
        self._spares: dict[int, dict[Consumer, float]] = defaultdict(dict)
        self._keep_from = 0.0
        self._crowded_until: dict[int, float] = defaultdict(float)

    def is_worth_one(self, mailbox: str, count: int) -> bool:
        """Whether a page of this many messages should have a consumer."""
        return count > _SHORT_PAGE or time.monotonic() >= self._crowded_until[shard_of(mailbox)]

    async def take(self, mailbox: str, state: State, *, on_leader: bool) -> Consumer:
        """An explicit-ack consumer at the start of the mailbox. `state` is its stream's."""
        spares, subject = self._usable(mailbox), self._mailboxes.subject(mailbox)
        # A consumer on the leader is best, since its pages need no check. One on a server that lags is not used, since
        # that server may be down.
        best = [spare for spare in spares if spare.server == state.leader]
        if not (best or on_leader):
            best = [spare for spare in spares if spare.server in state.up_to_date]
        if best:
            del spares[consumer := best[-1]]
            try:
                await consumer.start_over(subject)
            except StoreError:
                await consumer.close()
                raise
            return consumer
        try:
            return await Consumer.create_on(
                state.leader if on_leader else None,
                self._mailboxes.stream(mailbox),
                subject,
                ack_policy="explicit",
                ack_wait=86_400 * 10**9,
                max_ack_pending=-1,
            )
        except Rejected:
            self._keep_from = time.monotonic() + _AFTER_REFUSAL_SECONDS
            self._crowded_until[shard_of(mailbox)] = time.monotonic() + _STAND_BACK_SECONDS
            raise

    async def give_back(self, mailbox: str, consumer: Consumer) -> None:
        spares = self._usable(mailbox)
        worth_keeping = self._mailboxes.replicated and consumer.can_start_over
        has_room = len(spares) < _SPARES_PER_SHARD and time.monotonic() >= self._keep_from
        if worth_keeping and has_room and not consumer.spent:
            spares[consumer] = time.monotonic() + timing.SPARE_SECONDS
        else:
            await consumer.close()

    def _usable(self, mailbox: str) -> dict[Consumer, float]:
        spares, now = self._spares[shard_of(mailbox)], time.monotonic()
        for consumer in [
            consumer for consumer, until in spares.items() if until < now or not consumer.is_connected
        ]:
            del spares[consumer]
        return spares
