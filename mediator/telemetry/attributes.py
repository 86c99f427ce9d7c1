"""The allow-list that every attribute of a span, metric or log record passes. otel-config.yaml repeats it."""

from collections.abc import Mapping

ALLOWED = frozenset(
    {
        "error.type",
        "mediator.delivery.mode",
        "mediator.event",
        "mediator.mailbox.id",
        "mediator.message.size_bucket",
        "mediator.outcome",
        "mediator.reason",
        "mediator.request.status",
        "mediator.request.type",
        "mediator.server",
        "mediator.stream",
        "messaging.batch.message_count",
        "messaging.destination.name",
        "messaging.destination.template",
        "messaging.message.id",
        "messaging.operation.name",
        "messaging.operation.type",
        "messaging.system",
    }
)

Attributes = Mapping[str, str | int]

_SIZES = ((2**10, "1KiB"), (2**12, "4KiB"), (2**14, "16KiB"), (2**16, "64KiB"), (2**18, "256KiB"))


def allowed(attributes: Attributes) -> Attributes:
    return {key: value for key, value in attributes.items() if key in ALLOWED}


def size_bucket(size: int) -> str:
    """An exact size would let a reader of traces match a message with traffic seen elsewhere."""
    return next((f"<={name}" for limit, name in _SIZES if size <= limit), f">{_SIZES[-1][1]}")
