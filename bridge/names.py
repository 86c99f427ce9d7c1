"""Every subject and stream name. All tokens are ours: opaque ids and keyed hashes, never a peer's text."""

from dataclasses import dataclass
from functools import lru_cache

SHARDS = 8


# Cached, because storing one message needs its shard about five times.
@lru_cache(maxsize=4096)
def shard_of(mailbox: str) -> int:
    return int(mailbox[:2], 16) % SHARDS


@dataclass(frozen=True, slots=True)
class Names:
    prefix: str

    def stream(self, role: str) -> str:
        return f"{self.prefix}_{role}"

    def subject(self, *tokens: str) -> str:
        return ".".join((self.prefix, *tokens))

    def mail_stream(self, shard: int) -> str:
        return f"{self.prefix}_MAIL_{shard}"

    def mail_subject(self, mailbox: str) -> str:
        return f"{self.prefix}.mail.{shard_of(mailbox)}.{mailbox}"
