"""Bytes that clients have yet to read, and cutting off the connections whose bytes others need room from."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

from mediator.config.shared import UNREAD_SECONDS
from mediator.protocols.outgoing import Outgoing
from mediator.protocols.shares import Share


class Connection(Protocol):
    def unwritten_bytes(self) -> int: ...

    def abort(self) -> None: ...


@dataclass(slots=True)
class _Backlog:
    share: Share
    # All that was written since the connection fell behind, because a buffer is freed only as a whole.
    held: int
    # What was left at the last look, and when the client was last seen to read.
    left: int
    read_at: float


class Unread:
    def __init__(self, outgoing: Outgoing, count_cut: Callable[[], None]) -> None:
        self._outgoing = outgoing
        self._count_cut = count_cut
        self._backlogs: dict[Connection, _Backlog] = {}

    def add(self, connection: Connection, share: Share, size: int) -> None:
        backlog = self._backlogs.setdefault(connection, _Backlog(share, 0, 0, monotonic()))
        backlog.held += size
        backlog.left = connection.unwritten_bytes()
        self._outgoing.note_unread(backlog.share, size)
        while self._outgoing.is_over_its_part(share):
            self._cut_slowest_of(share)
        while self._outgoing.is_overfull:
            shares = (backlog.share for backlog in self._backlogs.values())
            self._cut_slowest_of(max(shares, key=lambda share: share.unread_bytes))

    def forget(self, connection: Connection) -> None:
        if backlog := self._backlogs.pop(connection, None):
            self._outgoing.note_unread(backlog.share, -backlog.held)

    def cut_off_stalled(self) -> None:
        """Called every second. Phones that have lost their network must not hold up the others at their address."""
        now, stalled = monotonic(), []
        for connection, backlog in self._backlogs.items():
            if (left := connection.unwritten_bytes()) < backlog.left:
                backlog.left, backlog.read_at = left, now
            elif now - backlog.read_at > UNREAD_SECONDS and self._outgoing.keeps_mail_waiting(backlog.share):
                stalled.append(connection)
        for connection in stalled:
            self._cut(connection)

    def _cut_slowest_of(self, share: Share) -> None:
        own = (connection for connection, backlog in self._backlogs.items() if backlog.share is share)
        self._cut(min(own, key=lambda connection: self._backlogs[connection].read_at))

    def _cut(self, connection: Connection) -> None:
        self._count_cut()
        connection.abort()
        self.forget(connection)
