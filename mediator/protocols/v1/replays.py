"""Requests that begin a delivery without an ack. Anyone who has recorded one can send it again, so each works once."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from bridge.accounts.seen import Seen
from bridge.errors import StoreFull
from mediator.protocols import problems
from mediator.protocols.accounts import AccountView
from mediator.protocols.v1.request import V1Request

_SOCKETS = "sockets"
# A wallet that confirms nothing may poll every few seconds, and a replayed poll would delete its mail. So many of its
# requests are remembered. They are spread over this many records, which keeps each write small.
_RECORDS_OF_REQUESTS = 16


class Sockets(Seen, frozen=True):
    """Orders an account's sockets. Each request for implicit delivery gets the next number, called its *turn*."""

    newest: int = 0
    # The last turn whose socket the wallet has shown to be its own, by answering a ping that was written there.
    proven: int = 0


def _record_for(fingerprint: bytes) -> str:
    return f"requests-{fingerprint[-1] % _RECORDS_OF_REQUESTS}"


async def _first_sight(account: AccountView, fingerprint: bytes) -> bool:
    return await account.first_sight(_record_for(fingerprint), fingerprint)


async def may_stand_for_ack(request: V1Request, account: AccountView) -> bool:
    """Whether writing the reply is enough to delete its mail: the wallet never confirms, and this is no replay."""
    with suppress(StoreFull):
        return not account.record.confirms and await _first_sight(account, request.fingerprint)
    return False


async def use_up(account: AccountView, fingerprint: bytes) -> None:
    """For a request that came without a socket, and must not start a delivery on one later."""
    with suppress(StoreFull):
        await _note(account, fingerprint, 0)


@asynccontextmanager
async def used_up_if_blocked(request: V1Request) -> AsyncIterator[None]:
    """Notes a request that a block refuses, so that nobody can replay it once the block is lifted."""
    try:
        yield
    except problems.Problem:
        if account := await request.services.accounts.owned_by(request.sender_name):
            await use_up(account, request.fingerprint)
        raise


async def take_turn(request: V1Request, account: AccountView) -> int | None:
    """Makes the request's socket the newest. None if the registry has no room to note that."""
    # The request may be from before the wallet first confirmed mail. It was then noted by `_first_sight`.
    if account.record.confirms and await account.has_seen(
        _record_for(request.fingerprint), request.fingerprint
    ):
        raise problems.replayed()
    try:
        sockets = await _note(account, request.fingerprint, 1)
    except StoreFull:
        return None
    if sockets is None:
        raise problems.replayed()
    return sockets.newest


async def _note(account: AccountView, fingerprint: bytes, turns: int) -> Sockets | None:
    """None for a replay."""

    def noted(sockets: Sockets | None) -> Sockets | None:
        if (sockets := sockets or Sockets()).has(fingerprint):
            return None
        return replace(sockets, marks=sockets.marks_with(fingerprint), newest=sockets.newest + turns)

    if not (account.record.confirms or await _first_sight(account, fingerprint)):
        return None
    return await account.note(_SOCKETS, Sockets, noted)


async def prove(account: AccountView, turn: int) -> None:
    with suppress(StoreFull):
        await account.note(_SOCKETS, Sockets, lambda s: s and replace(s, proven=max(s.proven, turn)))


async def sockets_of(account: AccountView) -> Sockets:
    return await account.part(_SOCKETS, Sockets) or Sockets()
