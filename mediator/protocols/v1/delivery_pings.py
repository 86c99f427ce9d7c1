"""The trust pings (RFC 0048) that the mediator sends. Only the wallet can read one, so its answer is a real ack.

A ping's id says what the answer confirms. So any node can take the answer, and nothing is stored for it.
"""

import hmac
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import msgspec

from bridge.log.record import Entry
from mediator.didcomm.encoding import from_base64, to_base64url
from mediator.didcomm.errors import EnvelopeError
from mediator.didcomm.v1.message import PREFIX, new_message
from mediator.protocols.accounts import AccountView
from mediator.protocols.v1.request import V1Request

PROTOCOL = f"{PREFIX}trust_ping/1.0"
PING = f"{PROTOCOL}/ping"
# An id has at most 64 characters (RFC 0008), which hold 48 bytes.
_MAC_BYTES, _BODY_BYTES = 8, 40


class Confirmed(msgspec.Struct, array_like=True, frozen=True):
    # The socket's turn (see `replays.Sockets`), if the ping checks that the wallet itself reads that socket.
    turn: int = 0
    # The size that was asked for, if the ping ends a batch.
    batch_size: int = 0
    # All the messages were accepted by this time. It tells them from later mail to which a restored store gave the
    # same sequences.
    accepted_by: int = 0
    # The first message's sequence, and then the steps to each further one.
    steps: tuple[int, ...] = ()

    @property
    def sequences(self) -> list[int]:
        return list(accumulate(self.steps))


def _mac(request: V1Request, account: AccountView, body: bytes) -> bytes:
    return bytes.fromhex(
        request.services.keys.digest(b"ping-id", account.mailbox.id.encode() + body, _MAC_BYTES)
    )


def _ping(request: V1Request, account: AccountView, body: bytes) -> bytes:
    ping_id = to_base64url(_mac(request, account, body) + body)
    return request.pack(new_message(PING, {"@id": ping_id, "response_requested": True}))


def for_socket(request: V1Request, account: AccountView, turn: int) -> bytes:
    return _ping(request, account, msgspec.msgpack.encode(Confirmed(turn)))


def behind(
    request: V1Request, account: AccountView, mail: Sequence[Entry], batch_size: int = 0
) -> list[bytes]:
    """The pings to send after this mail, whose answers acknowledge it. One ping names about twenty messages."""
    accepted_by = math.ceil(max(entry.accepted for entry in mail))
    bodies, named = [b""], [0]
    for seq in sorted({entry.seq for entry in mail}):
        if len(body := _naming([*named, seq], batch_size, accepted_by)) > _BODY_BYTES:
            bodies.append(b"")
            body, named = _naming([0, seq], batch_size, accepted_by), [0]
        bodies[-1] = body
        named.append(seq)
    return [_ping(request, account, body) for body in bodies]


def _naming(from_zero: list[int], batch_size: int, accepted_by: int) -> bytes:
    steps = tuple(later - earlier for earlier, later in pairwise(from_zero))
    return msgspec.msgpack.encode(Confirmed(0, batch_size, accepted_by, steps))


def confirmed_by(answer: V1Request, account: AccountView) -> Confirmed | None:
    """None unless it answers a ping that the mediator has sent to this account."""
    try:
        ping_id = from_base64(answer.message.thid or "")
    except EnvelopeError:
        return None
    mac, body = ping_id[:_MAC_BYTES], ping_id[_MAC_BYTES:]
    if not hmac.compare_digest(mac, _mac(answer, account, body)):
        return None
    return msgspec.msgpack.decode(body, type=Confirmed)
