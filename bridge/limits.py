"""The limits that an operator sets on the store."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bridge.names import SHARDS

# Headers, the seal and the record's own framing, rounded well up.
RECORD_OVERHEAD = 1024
# The highest limit in messages that the settings or an operator can give a mailbox.
MOST_MAILBOX_MESSAGES = 100_000
# What a full mailbox still takes for its other names, as a part of its limit.
RESERVE = 1 / 4
# JetStream's limit for every mailbox. It knows only one for a whole stream, so the nodes enforce each mailbox's own.
MAILBOX_CEILING = int(MOST_MAILBOX_MESSAGES * (1 + RESERVE))
HANDSHAKES_BYTES = 32 * 1024 * 1024
# The fraction of the registry that clients cannot fill, so that the operator can always block and remove.
REGISTRY_RESERVE = 1 / 20
# An account's names may be this long on average. The longest that wallets bring, a long did:peer:4, is shorter.
_AVERAGE_NAME_BYTES = 2048
_LEAST_NAME_BYTES = 64 * 1024
# The retention stands in a mail stream's metadata, because the stream's own `max_age` is the later backstop.
RETENTION_KEY = "mediator.retention_seconds"


def retention_of(stream_config: dict[str, Any]) -> float:
    return float(stream_config.get("metadata", {}).get(RETENTION_KEY, "inf"))


@dataclass(frozen=True, slots=True)
class Limits:
    message_bytes: int
    retention_seconds: float
    mailbox_messages: int
    mailbox_bytes: int
    store_bytes: int
    account_names: int
    registry_bytes: int
    events_bytes: int
    events_seconds: float
    # The embedded server's folder, whose disk must keep room to work. None for a NATS system that others run.
    store_folder: Path | None = None

    @property
    def record_bytes(self) -> int:
        return self.message_bytes + RECORD_OVERHEAD

    @property
    def account_name_bytes(self) -> int:
        return max(_LEAST_NAME_BYTES, self.account_names * _AVERAGE_NAME_BYTES)

    @property
    def shard_bytes(self) -> int:
        return self.store_bytes // SHARDS

    @property
    def retry_seconds(self) -> float:
        """How long a repeated message counts as a retry. Never so long that the original has expired."""
        return max(0.1, min(120.0, self.retention_seconds / 2))

    @property
    def backstop_seconds(self) -> float:
        """When JetStream itself removes mail. It does so silently, so our own expiry goes first."""
        return self.retention_seconds + min(3600.0, max(5.0, self.retention_seconds / 2))
