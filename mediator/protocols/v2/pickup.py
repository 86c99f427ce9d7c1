"""Message Pickup 3.0 and 4.0."""

from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any

import msgspec

from bridge.log.record import Mail
from mediator.didcomm.dids import PEER_3, canonical
from mediator.didcomm.v2.message import Attachment, Message, new_message
from mediator.protocols import problems, quirks
from mediator.protocols.accounts import AccountView
from mediator.protocols.request import SendFrame
from mediator.protocols.v2.request import Handler, V2Request

V3, V4 = PROTOCOLS = "https://didcomm.org/messagepickup/3.0", "https://didcomm.org/message-pickup/4.0"
V4_REPORT = f"{V4}/problem-report"

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Scope(msgspec.Struct):
    recipient_did: str | None = None
    # The name that Pickup 2.0 and the first text of 3.0 gave it. Identus uses both of these spellings.
    recipient_key: str | None = None
    recipient_key_in_kotlin: str | None = msgspec.field(default=None, name="recipientKey")

    @property
    def did(self) -> str | None:
        return self.recipient_did or self.recipient_key or self.recipient_key_in_kotlin

    async def name(self, request: V2Request) -> str | None:
        if not self.did:
            return None
        name = request.name_in("recipient_did", self.did)
        return canonical(await request.services.resolver.long_form(name)) if name.startswith(PEER_3) else name

    @property
    def echo(self) -> dict[str, Any]:
        return {"recipient_did": self.did} if self.did else {}


class _DeliveryRequest(_Scope):
    # Pickup 4.0 renamed `limit`. Either name is taken in either version.
    limit: _Count | None = None
    message_count_limit: _Count | None = None
    # An addition: only mail behind this id comes, so a wallet can read on without acknowledging.
    after: str | None = None


class _Received(msgspec.Struct):
    message_id_list: list[str]


class _LiveChange(msgspec.Struct):
    live_delivery: bool


def _status(
    protocol: str, request: V2Request, account: AccountView, count: int, details: dict[str, Any]
) -> Message:
    socket, record = request.peer.socket, account.record
    body = {
        "message_count": count,
        "live_delivery": socket is not None and socket.is_live(account.mailbox.id),
    }
    return request.reply(f"{protocol}/status", body | _missed(record.expired, record.lost) | details)


def _missed(expired: int, lost: int) -> dict[str, int]:
    return {field: count for field, count in (("expired_count", expired), ("lost_count", lost)) if count}


async def _full_status(protocol: str, request: V2Request, account: AccountView, scope: _Scope) -> Message:
    waiting = await account.mailbox.summary(await scope.name(request))
    details = scope.echo | {"total_bytes": waiting.bytes} | _missed(waiting.expired, waiting.lost)
    if waiting.oldest and waiting.newest:
        unit = 1 if protocol == V3 else 1000
        details["oldest_received_time"] = int(waiting.oldest * unit)
        details["newest_received_time"] = int(waiting.newest * unit)
        if protocol == V3:
            details["longest_waited_seconds"] = max(0, int(request.services.accounts.now() - waiting.oldest))
    return _status(protocol, request, account, waiting.count, details)


async def status_request(protocol: str, request: V2Request) -> Message:
    return await _full_status(protocol, request, await request.account(), request.body(_Scope))


def _attachments(batch: list[Mail]) -> list[Attachment]:
    return [Attachment.of_json(mail.entry.id, mail.payload) for mail in batch]


async def delivery_request(protocol: str, request: V2Request) -> Message:
    account, asked = await request.account(), request.body(_DeliveryRequest)
    limit = asked.limit if asked.message_count_limit is None else asked.message_count_limit
    if limit is None:
        raise problems.malformed(
            f"The body lacks the field `{'limit' if protocol == V3 else 'message_count_limit'}`."
        )
    mailbox, name = account.mailbox, await asked.name(request)
    batch = await request.fetch(account, limit, name, asked.after) if limit else []
    if batch or protocol == V4:
        return request.reply(f"{protocol}/delivery", asked.echo, attachments=_attachments(batch))
    if limit and asked.after is None:
        return _status(protocol, request, account, 0, asked.echo)
    if limit and name is None:
        return _status(protocol, request, account, await mailbox.count(), {})
    return await _full_status(protocol, request, account, asked)


async def messages_received(protocol: str, request: V2Request) -> Message | None:
    account = await request.account()
    await account.mailbox.acknowledge(request.body(_Received).message_id_list)
    if protocol == V4:
        return None
    # The count alone: the other fields would have every page of a drain list the whole mailbox.
    return _status(protocol, request, account, await account.mailbox.count(), {})


async def live_delivery_change(protocol: str, request: V2Request) -> Message:
    account, live = await request.account(), request.body(_LiveChange).live_delivery
    if (socket := request.peer.socket) is None:
        if live:
            if protocol == V4:
                request.report_type = V4_REPORT
            raise problems.live_unsupported()
    elif not live:
        socket.end_live(account.mailbox.id)
    elif not socket.is_live(account.mailbox.id):
        await socket.go_live(account.mailbox.id, _live_delivery(protocol, request, account))
    return await _full_status(protocol, request, account, _Scope())


@asynccontextmanager
async def _live_delivery(
    protocol: str, request: V2Request, account: AccountView
) -> AsyncIterator[Callable[[SendFrame], Coroutine[None, None, None]]]:
    """One message per frame, so that one which the wallet cannot open holds up no other."""
    bare = quirks.wants_bare_live_mail(request.opened)
    backlog = protocol == V3 and quirks.wants_backlog_live(account.record.dialect)

    def frame(mail: Mail) -> bytes:
        if bare:
            return mail.payload
        return request.pack(new_message(f"{protocol}/delivery", attachments=_attachments([mail])))

    async with account.mailbox.live(request.new_claim(), backlog=backlog, repeat=not bare) as live:

        async def deliver_all(send: SendFrame) -> None:
            async for mail in live:
                await live.deliver(mail, frame(mail), send)
                del mail  # Or an idle socket would keep its last message in memory.

        yield deliver_all


HANDLERS: dict[str, Handler] = {
    f"{protocol}/{name}": partial(handler, protocol)
    for protocol in PROTOCOLS
    for name, handler in (
        ("status-request", status_request),
        ("delivery-request", delivery_request),
        ("messages-received", messages_received),
        ("live-delivery-change", live_delivery_change),
    )
}
