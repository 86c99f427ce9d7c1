"""The requests of an account that must not work twice. An envelope proves who wrote it, but not when."""

from contextlib import suppress

import msgspec
from msgspec.structs import replace

from bridge.accounts.cache import RegistryCache
from bridge.accounts.handshakes import Handshakes
from bridge.accounts.registry import part_key
from bridge.errors import Unreadable
from bridge.records import StoreKeys, Unknown

# In one record, which is written anew for each request. Older ones are forgotten.
_REMEMBERED = 256
_MARK_BYTES = 5
_EARLY_REQUESTS = 8


class Seen(msgspec.Struct, frozen=True):
    # The beginning of each request's fingerprint, oldest first.
    marks: bytes = b""
    unknown: Unknown = {}

    def has(self, fingerprint: bytes) -> bool:
        return fingerprint[:_MARK_BYTES] in self.marks

    def marks_with(self, fingerprint: bytes) -> bytes:
        return (self.marks + fingerprint[:_MARK_BYTES])[-_REMEMBERED * _MARK_BYTES :]


async def first_sight(records: RegistryCache, mailbox: str, kind: str, fingerprint: bytes) -> bool:
    """Notes the request in the account's part of this kind. Of all nodes' calls for one request, one gets true."""

    def noted(seen: Seen | None) -> Seen | None:
        seen = seen or Seen()
        return None if seen.has(fingerprint) else replace(seen, marks=seen.marks_with(fingerprint))

    return await records.change(part_key(mailbox, kind), Seen, noted) is not None


class _Early(msgspec.Struct, frozen=True):
    fingerprints: tuple[bytes, ...] = ()


class EarlyRequests:
    """Requests that a v1 name made before it had an account. They are kept with the handshakes, and expire alike."""

    def __init__(self, handshakes: Handshakes, keys: StoreKeys) -> None:
        self._stream = handshakes
        self._names = handshakes.link.names
        self._keys = keys

    def _subject(self, name: str) -> str:
        return self._names.subject("handshake", self._keys.digest(b"early-requests", name.encode()))

    async def of(self, name: str) -> tuple[bytes, ...]:
        if stored := await self._stream.last(subject := self._subject(name)):
            with suppress(Unreadable):  # Its generation has been retired, and the connection with it.
                return self._keys.open(stored.data, subject.rpartition(".")[2], _Early).fingerprints
        return ()

    async def add(self, name: str, fingerprint: bytes) -> None:
        if fingerprint not in (known := await self.of(name)):
            early, subject = _Early((*known, fingerprint)[-_EARLY_REQUESTS:]), self._subject(name)
            await self._stream.write(subject, self._keys.seal(early, subject.rpartition(".")[2]))
