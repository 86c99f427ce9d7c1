"""The figures of the whole store, for its metrics."""

from dataclasses import dataclass

from bridge.books.checkpoint import Checkpoint, Losses, losses_in
from bridge.books.index.database import Index
from bridge.books.index.events import LABELS
from bridge.mail.redelivery import ORDINARY_DELIVERIES

_QUERY = """SELECT
    (SELECT min(oldest) FROM mailboxes),
    (SELECT count(*) FROM messages WHERE expires <= :soon),
    (SELECT count(*) FROM mailboxes WHERE deliveries > 0 AND deliveries > :ordinary),
    (SELECT coalesce(max(depth), 0) FROM mailboxes)"""


@dataclass(frozen=True, slots=True)
class Figures:
    """Times are seconds since the epoch, by the NATS server's clock."""

    accounts: int
    depth: int
    bytes: int
    oldest: float | None
    expiring: int
    redeliveries: int
    # Mailboxes that hold a message which has had more than the ordinary deliveries.
    stuck: int
    max_depth: int
    totals: dict[str, int]
    # From when on the log holds every routine event, and every failure of accepted mail.
    log_since: float | None
    failures_since: float | None
    losses: Losses


def figures_of(index: Index, checkpoint: Checkpoint, expiring_before: float) -> Figures:
    values = {"soon": expiring_before, "ordinary": ORDINARY_DELIVERIES}
    oldest, expiring, stuck, max_depth = index.db.execute(_QUERY, values).fetchone()
    log_since, failures_since = index.events.reach()
    return Figures(
        accounts=index.accounts,
        depth=index.mail.depth,
        bytes=index.mail.bytes,
        oldest=oldest,
        expiring=expiring,
        redeliveries=index.mail.redeliveries,
        stuck=stuck,
        max_depth=max_depth,
        totals={label: checkpoint.totals.get(label, 0) for label in LABELS},
        log_since=log_since,
        failures_since=failures_since,
        losses=losses_in(checkpoint),
    )
