"""Log lines as OTLP records, and the SDK's own complaints as log lines."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.logs import SeverityNumber
from opentelemetry.sdk.logs import LoggerProvider

from bridge.concurrency import OnceAMinute
from mediator.telemetry.logs import safe_message

log = logging.getLogger(__name__)

_SEVERITIES = {
    logging.DEBUG: SeverityNumber.DEBUG,
    logging.INFO: SeverityNumber.INFO,
    logging.WARNING: SeverityNumber.WARN,
    logging.ERROR: SeverityNumber.ERROR,
    logging.CRITICAL: SeverityNumber.FATAL,
}


class _Export(logging.Handler):
    """The SDK's own handler would add exception text, stack traces and this machine's paths."""

    def __init__(self, provider: LoggerProvider) -> None:
        super().__init__()
        self._provider = provider

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._provider.get_logger(record.name).emit(
                timestamp=int(record.created * 1e9),
                severity_number=_SEVERITIES.get(record.levelno, SeverityNumber.UNSPECIFIED),
                severity_text=record.levelname,
                body=safe_message(record),
            )
        except Exception:
            self.handleError(record)


class _Complaints(logging.Handler):
    """While a collector is down, the SDK logs every retry and every record that it drops."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._complaints = OnceAMinute()

    def emit(self, record: logging.LogRecord) -> None:
        if self._complaints.is_due():
            # The SDK is given nothing from a peer, so its words can be repeated.
            log.warning("telemetry is not being exported in full: %s", record.getMessage()[:400])

    def handle(self, record: logging.LogRecord) -> bool:
        # Without the handler's lock, which two threads would take in opposite order with the export's.
        self.emit(record)
        return True


@contextmanager
def exported_logs(provider: LoggerProvider) -> Iterator[None]:
    handler = _Export(provider)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)


def limit_complaints() -> None:
    sdk = logging.getLogger("opentelemetry")
    sdk.handlers, sdk.propagate = [_Complaints()], False
