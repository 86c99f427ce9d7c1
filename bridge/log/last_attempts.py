"""How the last push to each mailbox went, and why posts to its endpoint fail.

The records hold ids, times and our own words. The oldest give way when the stream is full, which loses no mail.
"""

from typing import Generic, TypeVar

import msgspec

from bridge import records
from bridge.errors import Unreadable
from bridge.link.connection import Link
from bridge.link.streams import Stream

T = TypeVar("T")


class FailedPost(msgspec.Struct, frozen=True):
    """Kept only while posts fail. Times are seconds since the epoch."""

    time: float
    cause: str
    status: int | None
    # Failures in a row. 0 when all that is left to fail is mail that has stepped aside.
    failures: int
    next_try: float
    # Until when the endpoint itself asked to be left alone.
    asked_to_wait_until: float = 0.0


class PushAttempt(msgspec.Struct, frozen=True):
    time: float
    # `sent`, `token_dead`, `retried`, `rejected` or `unauthorized`.
    outcome: str
    cause: str | None = None
    status: int | None = None
    next_try: float | None = None
    # When the last push that needed no retry was made, and the id of a message that it told of.
    pushed_at: float = 0.0
    message: str = ""
    # How many pushes in a row, that one included, found the mail of the one before still uncollected.
    in_a_row: int = 0


class LastAttempts(Generic[T]):
    def __init__(self, link: Link, kind: str, shape: type[T]) -> None:
        self._link = link
        self._stream = Stream(link, link.names.stream("OUTBOUND"))
        self._root = link.names.subject("outbound", kind, "")
        self._shape = shape

    async def read(self, mailbox: str) -> T | None:
        stored = await self._stream.last(self._root + mailbox)
        try:
            return records.decode(stored.data, self._shape) if stored else None
        except Unreadable as error:
            self._link.faults.report("reading how a post or push went", error)
            return None

    async def write(self, mailbox: str, attempt: T) -> None:
        await self._stream.append(self._root + mailbox, records.encode(attempt))

    async def forget(self, mailbox: str) -> None:
        if stored := await self._stream.last(self._root + mailbox):
            await self._stream.delete(stored.seq)

    async def mailboxes(self) -> list[str]:
        """Those that have a record. JetStream names up to 100,000."""
        subjects = (await self._stream.state(self._root + "*")).subjects
        return [subject.removeprefix(self._root) for subject in subjects]


def failed_posts(link: Link) -> LastAttempts[FailedPost]:
    return LastAttempts(link, "post", FailedPost)


def push_attempts(link: Link) -> LastAttempts[PushAttempt]:
    return LastAttempts(link, "push", PushAttempt)
