"""Implicit delivery, which Bifold uses: after a ping on a socket, mail is written there as it is, with no ack.

A message is deleted once a ping frame that follows it is answered. So what was written to a dead socket comes again.

BC Wallet uses Pickup 2.0 beside this, from the same moment, over HTTP or a second socket and so perhaps on another
node. To keep it from getting mail twice, an account is marked as implicit, and its pickups then give the socket a
moment to take the mail. If none does, the wallet has changed its ways, and the mark is taken off.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import anyio
import msgspec

from mediator.didcomm.v1.envelope import looks_encrypted, pack
from mediator.protocols.accounts import Account
from mediator.protocols.mailbox import LiveMail
from mediator.protocols.request import PushAll, SendFrame, Socket
from mediator.protocols.v1.confirming import confirming
from mediator.protocols.v1.request import V1Request

IMPLICIT = "implicit"
# Credo gives a pickup ten seconds in all.
PRECEDENCE_SECONDS = 3.0
# For the ack of a pickup that began before the account was marked.
_SETTLE_SECONDS = 2.0
_LOOK_SECONDS = 0.1
_RETRY_SECONDS = 1.0


class _Mark(msgspec.Struct, frozen=True):
    """The part is there or it is not."""


def _memory_key(account: Account) -> str:
    return f"{IMPLICIT} {account.mailbox.id}"


def runs_on(socket: Socket | None, account: Account) -> bool:
    return socket is not None and socket.is_live(account.mailbox.id) and _memory_key(account) in socket.memory


def forget(socket: Socket, account: Account) -> None:
    socket.memory.pop(_memory_key(account), None)


def as_frame(request: V1Request, payload: bytes) -> bytes:
    """Credo's socket throws on what is no envelope, and would again at every start. Inside one it does no harm."""
    return payload if looks_encrypted(payload) else pack(payload, request.sender_key)


async def start(request: V1Request, socket: Socket, account: Account) -> None:
    if not socket.is_live(account.mailbox.id):
        await socket.go_live(account.mailbox.id, _pushes(request, socket, account))
        socket.memory[_memory_key(account)] = True


async def _is_marked(request: V1Request) -> bool:
    account = await request.services.accounts.owned_by(request.sender_name)
    return account is not None and IMPLICIT in account.record.parts


async def _mark(request: V1Request, account: Account) -> bool:
    """Returns whether a pickup may be under way that does not know of the mark."""
    with request.services.faults.reported("marking an account as implicit"):
        if not await _is_marked(request):
            await account.set_part(IMPLICIT, _Mark, lambda _: _Mark())
            return await account.mailbox.count() > 0
    return False


async def _delete(request: V1Request, account: Account, message_ids: list[str]) -> None:
    while True:
        # A wallet often leaves right after its answer, which must not keep the mail from being deleted.
        with (
            anyio.CancelScope(shield=True),
            request.services.faults.reported("deleting mail that a socket has taken"),
        ):
            await account.mailbox.acknowledge(message_ids, "socket")
            break
        await anyio.sleep(_RETRY_SECONDS)
    await _mark(request, account)  # A pickup takes the mark off when the socket is slow.


async def _push_all(
    request: V1Request, socket: Socket, account: Account, live: LiveMail, send: SendFrame
) -> None:
    if await _mark(request, account):
        await anyio.sleep(_SETTLE_SECONDS)
    async with confirming(socket, partial(_delete, request, account)) as written:
        async for mail in live:
            if await live.push(mail, as_frame(request, mail.payload), send):
                written(mail.entry.id)
            del mail  # Or an idle socket would keep its last message in memory.


@asynccontextmanager
async def _pushes(request: V1Request, socket: Socket, account: Account) -> AsyncIterator[PushAll]:
    async with account.mailbox.live(request.peer.share, backlog=True, repeat=False) as live:
        yield partial(_push_all, request, socket, account, live)


async def _socket_takes(
    request: V1Request, account: Account, is_taken: Callable[[], Awaitable[bool]]
) -> bool:
    deadline = anyio.current_time() + PRECEDENCE_SECONDS
    while not await is_taken():
        if anyio.current_time() > deadline:
            with request.services.faults.reported("unmarking an account as implicit"):
                await account.drop_part(IMPLICIT, _Mark)
            return False
        await anyio.sleep(_LOOK_SECONDS)
    return True


async def takes_mailbox(request: V1Request, account: Account) -> bool:
    """Whether a pickup should find nothing, because an implicit socket is emptying the mailbox."""
    if runs_on(request.peer.socket, account):
        return True
    if IMPLICIT not in account.record.parts:
        return False
    most = 0

    async def is_shrinking() -> bool:
        nonlocal most
        count = await account.mailbox.count()
        most = max(most, count)
        return count == 0 or count < most

    return await _socket_takes(request, account, is_shrinking)


async def takes_message(request: V1Request, account: Account, message_id: str) -> bool:
    """Whether live mode should pass over a message, because an implicit socket has taken it."""

    async def is_gone() -> bool:
        return not await account.mailbox.holds(message_id)

    with request.services.faults.reported("asking whether a socket took a message"):
        return await _is_marked(request) and await _socket_takes(request, account, is_gone)
    return False
