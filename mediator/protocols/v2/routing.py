"""Routing 2.0."""

import msgspec

from mediator.didcomm.v2.envelope import unpack
from mediator.didcomm.v2.message import Message, comparable_type
from mediator.didcomm.v2.routes import FORWARD
from mediator.protocols import forwarding, problems
from mediator.protocols.v2.request import Handler, V2Request

PROTOCOL = FORWARD.removesuffix("/forward")
# A sender wraps once for a service's `uri` and once for each routing key, and all of them may be ours.
MAX_WRAPPINGS = 4


class _Forward(msgspec.Struct):
    next: str


async def forward(request: V2Request) -> None:
    message, expiries = request.message, []
    for _ in range(MAX_WRAPPINGS):
        name = request.name_in("next", request.body(_Forward, of=message).next)
        payloads = [attachment.json_bytes() for attachment in message.attachments]
        if not payloads:
            raise problems.malformed("A forward needs an attachment.")
        if expires := message.expires_at:
            expiries.append(expires)
        if not request.is_our_did(name):
            return await forwarding.forward(request, name, payloads, min(expiries, default=None))
        message = await _inner_forward(request, payloads)
    raise problems.malformed(f"A message may be wrapped for the mediator at most {MAX_WRAPPINGS} times.")


async def _inner_forward(request: V2Request, payloads: list[bytes]) -> Message:
    # One only, or a single request could buy any number of key agreements.
    if len(payloads) == 1:
        opened = await unpack(payloads[0], request.services.identities, request.services.resolver)
        if opened.encrypted and comparable_type(opened.message.type) == comparable_type(FORWARD):
            return opened.message
    raise problems.malformed("A forward whose `next` is the mediator must hold one encrypted forward.")


HANDLERS: dict[str, Handler] = {FORWARD: forward}
