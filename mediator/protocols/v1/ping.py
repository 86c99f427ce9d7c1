"""Trust Ping 1.0 (RFC 0048). On a socket, a ping also starts implicit delivery."""

import msgspec

from mediator.didcomm.v1.message import Outgoing
from mediator.protocols.v1 import batch_pickup, delivery_pings, implicit, replays
from mediator.protocols.v1.request import Handler, V1Request

PROTOCOL, PING = delivery_pings.PROTOCOL, delivery_pings.PING
RESPONSE = f"{PROTOCOL}/ping_response"


class _Ping(msgspec.Struct):
    response_requested: bool | None = True


async def ping(request: V1Request) -> Outgoing | None:
    asked, socket = request.fields(_Ping), request.peer.socket
    could_start = request.message.return_route == "all" and request.is_on_connection
    request.starts_delivery = could_start and socket is not None
    async with replays.used_up_if_blocked(request):
        account = await request.account_if_any()
    if could_start and account is None:
        # Such as the ping that ends a handshake. The account may have been opened while that was noted.
        await request.services.accounts.early_requests.add(request.sender_name, request.fingerprint)
        account = await request.account_if_any()
    if could_start and account and socket:
        await implicit.start(request, socket, account)
    elif could_start and account:
        await replays.use_up(account, request.fingerprint)
    return None if asked.response_requested is False else request.reply(RESPONSE)


async def ping_response(request: V1Request) -> Outgoing | None:
    account = await request.account_if_any()
    if not (account and (confirmed := delivery_pings.confirmed_by(request, account))):
        return None
    if confirmed.batch_size:
        return await batch_pickup.confirm(request, account, confirmed)
    await implicit.confirm(request, account, confirmed)
    return None


HANDLERS: dict[str, Handler] = {PING: ping, RESPONSE: ping_response}
