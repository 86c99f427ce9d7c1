"""Pickup 2.0 (RFC 0685)."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import anyio
from cachetools import TTLCache
from msgspec import Meta, Raw, Struct

from bridge.log.record import Mail
from mediator.didcomm.v1.message import PREFIX, Outgoing, new_message, write_time
from mediator.protocols import problems
from mediator.protocols.accounts import AccountView
from mediator.protocols.request import DeliverAll, SendFrame, Socket
from mediator.protocols.v1 import implicit, precedence
from mediator.protocols.v1.confirming import confirming
from mediator.protocols.v1.request import Handler, V1Request
from mediator.protocols.v1.routing import name_of

PROTOCOL = f"{PREFIX}messagepickup/2.0"

# The ids that this process delivered live and a wallet has read, each with an event that is set when its socket ends.
_read_live: TTLCache[str, anyio.Event] = TTLCache(100_000, 60)


class _Scope(Struct):
    recipient_key: str | None = None

    @property
    def name(self) -> str | None:
        return name_of(self.recipient_key) if self.recipient_key else None

    @property
    def echo(self) -> dict[str, Any]:
        return {"recipient_key": self.recipient_key} if self.recipient_key else {}


class _DeliveryRequest(_Scope, kw_only=True):
    limit: Annotated[int, Meta(ge=0)]


class _Received(Struct):
    message_id_list: list[str]


class _LiveChange(Struct):
    live_delivery: bool


def _status(request: V1Request, account: AccountView, count: int, details: dict[str, Any]) -> Outgoing:
    socket = request.peer.socket
    live = socket is not None and socket.is_live(account.mailbox.id)
    return request.reply(f"{PROTOCOL}/status", {"message_count": count, "live_delivery": live, **details})


async def _socket_takes_mailbox(request: V1Request, account: AccountView) -> bool:
    return implicit.runs_on(request.peer.socket, account) or await precedence.takes_mailbox(request, account)


async def _full_status(request: V1Request, account: AccountView, scope: _Scope) -> Outgoing:
    if await _socket_takes_mailbox(request, account):
        return _status(request, account, 0, scope.echo)
    waiting = await account.mailbox.summary(scope.name, exact_missed=False)
    details = scope.echo | {"total_bytes": waiting.bytes}
    if waiting.oldest and waiting.newest:
        details |= {
            "oldest_received_time": write_time(waiting.oldest),
            "newest_received_time": write_time(waiting.newest),
            "longest_waited_seconds": max(0, int(request.services.accounts.now() - waiting.oldest)),
        }
    return _status(request, account, waiting.count, details)


async def status_request(request: V1Request) -> Outgoing:
    return await _full_status(request, await request.account(), request.fields(_Scope))


def _attached(batch: list[Mail]) -> dict[str, Any]:
    return {"~attach": [{"@id": mail.entry.id, "data": {"json": Raw(mail.payload)}} for mail in batch]}


async def delivery_request(request: V1Request) -> Outgoing:
    account, asked = await request.account(), request.fields(_DeliveryRequest)
    if not asked.limit:
        return await _full_status(request, account, asked)
    batch = []
    if not await _socket_takes_mailbox(request, account):
        batch = await request.fetch(account, asked.limit, asked.name)
    for mail in batch:
        _read_live.pop(mail.entry.id, None)
    if not batch:
        return _status(request, account, 0, asked.echo)
    return request.reply(f"{PROTOCOL}/delivery", asked.echo | _attached(batch))


def _came_live(message_id: str) -> bool:
    ended = _read_live.pop(message_id, None)
    return ended is not None and not ended.is_set()


async def messages_received(request: V1Request) -> Outgoing | None:
    account, message_ids = await request.account(), request.fields(_Received).message_id_list
    await account.mailbox.note_confirms()
    await account.mailbox.acknowledge(message_ids)
    count = await account.mailbox.count()
    if count and any(map(_came_live, message_ids)):
        # Credo asks for whatever a status counts, and would get again the live mail that it has yet to acknowledge.
        return None
    return _status(request, account, count, {})


async def live_delivery_change(request: V1Request) -> Outgoing:
    live, socket = request.fields(_LiveChange).live_delivery, request.peer.socket
    request.starts_delivery = live
    account = await request.account()
    if socket is None:
        if live:
            raise problems.live_unsupported()
    elif not live:
        socket.end_live(account.mailbox.id)
        implicit.forget(socket, account)
    elif not socket.is_live(account.mailbox.id):
        await socket.go_live(account.mailbox.id, _live_delivery(request, socket, account))
    return await _full_status(request, account, _Scope())


@asynccontextmanager
async def _live_delivery(
    request: V1Request, socket: Socket, account: AccountView
) -> AsyncIterator[DeliverAll]:
    """One message per frame, so that one which the wallet cannot open holds up no other."""
    ended = anyio.Event()

    async def remember(message_ids: list[str]) -> None:
        _read_live.update(dict.fromkeys(message_ids, ended))

    async def deliver_all(send: SendFrame) -> None:
        async with confirming(socket, remember) as written:
            async for mail in live:
                if not await precedence.takes_message(request, account, mail.entry.id):
                    frame = request.pack(new_message(f"{PROTOCOL}/delivery", _attached([mail])))
                    if await live.deliver(mail, frame, send):
                        written(mail.entry.id)
                    del frame
                del mail  # Or an idle socket would keep its last message in memory.

    try:
        async with account.mailbox.live(request.new_claim(), backlog=False, repeat=True) as live:
            yield deliver_all
    finally:
        ended.set()


HANDLERS: dict[str, Handler] = {
    f"{PROTOCOL}/status-request": status_request,
    f"{PROTOCOL}/delivery-request": delivery_request,
    f"{PROTOCOL}/messages-received": messages_received,
    f"{PROTOCOL}/live-delivery-change": live_delivery_change,
}
