"""The requests of an account that must not work twice. An envelope proves who wrote it, but not when."""

import msgspec
from msgspec.structs import replace

from bridge.accounts.cache import RegistryCache
from bridge.accounts.registry import part_key
from bridge.records import Unknown

# In one record, which is written anew for each request. Older ones are forgotten.
REMEMBERED = 256
_MARK_BYTES = 5


class Seen(msgspec.Struct, frozen=True):
    # The beginning of each request's fingerprint, oldest first.
    marks: bytes = b""
    unknown: Unknown = {}

    def has(self, fingerprint: bytes) -> bool:
        return fingerprint[:_MARK_BYTES] in self.marks

    def marks_with(self, fingerprint: bytes) -> bytes:
        return (self.marks + fingerprint[:_MARK_BYTES])[-REMEMBERED * _MARK_BYTES :]


async def first_sight(records: RegistryCache, mailbox: str, kind: str, fingerprint: bytes) -> bool:
    """Notes the request in the account's part of this kind. Of all nodes' calls for one request, one gets true."""

    def noted(seen: Seen | None) -> Seen | None:
        seen = seen or Seen()
        return None if seen.has(fingerprint) else replace(seen, marks=seen.marks_with(fingerprint))

    return await records.change(part_key(mailbox, kind), Seen, noted) is not None
