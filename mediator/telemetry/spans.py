"""Spans, after OpenTelemetry's messaging conventions. A message's trace context is stored in its NATS header."""

from collections.abc import Iterator
from contextlib import contextmanager
from random import random

from opentelemetry.trace import Link, Span, SpanKind, StatusCode, Tracer, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from bridge.log.record import Entry
from bridge.names import Names
from mediator.telemetry.attributes import Attributes, allowed, size_bucket

_PROPAGATOR = TraceContextTextMapPropagator()
# The type and the kind of each operation.
_OPERATIONS = {
    "send": ("send", SpanKind.PRODUCER),
    "receive": ("receive", SpanKind.CLIENT),
    "process": ("process", SpanKind.CONSUMER),
    "ack": ("settle", SpanKind.CLIENT),
}


def _link(traceparent: str) -> Link:
    return Link(get_current_span(_PROPAGATOR.extract({"traceparent": traceparent})).get_span_context())


class Spans:
    """The tracer records all it is given. Sampling is decided here, where saying no costs one random number."""

    def __init__(self, tracer: Tracer, names: Names, rate: float) -> None:
        self._tracer = tracer
        self._names = names
        self._template = names.subject("mail", "{shard}", "{mailbox}")
        self._rate = rate

    def samples(self) -> bool:
        return random() < self._rate

    def _start(
        self, operation: str, mailbox: str, details: Attributes, links: list[Link], began: int | None = None
    ) -> Span:
        operation_type, kind = _OPERATIONS[operation]
        attributes = {
            "messaging.system": "nats",
            "messaging.operation.name": operation,
            "messaging.operation.type": operation_type,
            "messaging.destination.template": self._template,
            "messaging.destination.name": self._names.mail_subject(mailbox),
            "mediator.mailbox.id": mailbox,
            **details,
        }
        return self._tracer.start_span(
            f"{operation} {self._template}",
            kind=kind,
            attributes=allowed(attributes),
            links=links,
            start_time=began,
        )

    @contextmanager
    def sending(self, mailbox: str, size: int) -> Iterator[str]:
        span = self._start("send", mailbox, {"mediator.message.size_bucket": size_bucket(size)}, [])
        context = span.get_span_context()
        try:
            yield f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"
        except BaseException as error:
            # The class alone: an exception's text can quote its input.
            span.set_attributes(allowed({"error.type": type(error).__name__}))
            span.set_status(StatusCode.ERROR)
            raise
        finally:
            span.end()

    def handled(self, operation: str, entries: list[Entry], began: int) -> None:
        """Traces an operation that has just ended, if the forward of any of its messages was traced."""
        if not (links := [_link(entry.trace) for entry in entries if entry.trace]):
            return
        first = entries[0]
        details: Attributes = {"messaging.batch.message_count": len(entries)}
        if len(entries) == 1:
            details = {
                "messaging.message.id": first.id,
                "mediator.message.size_bucket": size_bucket(first.size),
            }
        self._start(operation, first.mailbox, details, links, began).end()
