"""Which events give way when the log is full.

JetStream would drop the oldest, whatever they tell. So the bookkeeper makes room just before JetStream has to. Each
sort of event that is worth keeping has a portion of the log, and only an excess over that portion gives way. Routine
events have the rest.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import get_args

from bridge.log.events import Event, ForwardRefusal, kind_of

ROUTINE = "routine"
# Anyone can cause refusals and notices, so those must not push out what happened to accepted mail.
PORTIONS = {"lost": 0.1, "undelivered": 0.25, "actions": 0.05, "refusals": 0.1, "notices": 0.05}
# No other event is written on the subjects of these kinds, so a purge by subject removes only routine ones.
ROUTINE_KINDS = (
    "delivery.accepted",
    "delivery.waiting",
    "delivery.delivered",
    "delivery.acknowledged",
    "mediation.granted",
    "push.sent",
)
_FULL = 0.95
# Trimming routine events costs one request for each kind, so this much more of the log is freed each time.
_ROUTINE_STEP = 0.02
# What JetStream stores with a batch besides its subject and events: headers and framing, rounded up.
_BATCH_OVERHEAD = 200
_REFUSALS = get_args(ForwardRefusal)


@lru_cache(maxsize=256)
def portion_of(event_type: str, reason: str | None, action: str | None) -> str:
    match kind_of(event_type):
        case kind if kind in ROUTINE_KINDS:
            return ROUTINE
        case "delivery.failed" if reason == "lost":
            return "lost"
        case "delivery.failed":
            return "refusals" if reason in _REFUSALS else "undelivered"
        case "mediation.denied" | "registration.conflict":
            return "refusals"
        # A device is looked up for every push, which would crowd out the operator's own actions.
        case "operator.action" if action != "look_up_device":
            return "actions"
    return "notices"


def portion_of_batch(batch: list[Event]) -> str:
    """A batch from format 1 may mix refusals with other failures. It counts as the most valuable of them."""
    present = {portion_of(*sort) for sort in {(e.type, e.data.reason, e.data.action) for e in batch}}
    return next((portion for portion in (*PORTIONS, ROUTINE) if portion in present), "notices")


def giving_way(used: Mapping[str, int], incoming: int, capacity: int) -> tuple[str, int] | None:
    """Whose oldest events must go before `incoming` more bytes are written, and how many bytes of them."""
    if (excess := sum(used.values()) + incoming - int(capacity * _FULL)) <= 0:
        return None
    over, portion = max(
        (used.get(portion, 0) - int(capacity * part), portion) for portion, part in PORTIONS.items()
    )
    return (portion, min(over, excess)) if over > 0 else (ROUTINE, excess + int(capacity * _ROUTINE_STEP))


def stored_size(subject: str, data: bytes) -> int:
    return len(subject) + len(data) + _BATCH_OVERHEAD
