"""Out-of-Band 2.0 invitations, and the codes of `REGISTRATION=invitation`."""

import hmac
import re
import secrets
from dataclasses import dataclass
from typing import Any

import msgspec

from bridge.accounts.invitations import STEM_CHARACTERS, Invitations
from bridge.accounts.records import InvitationState
from bridge.records import StoreKeys
from mediator.didcomm.encoding import to_base64url
from mediator.keys.identities import Identities

PROTOCOL = "https://didcomm.org/out-of-band/2.0"
# A nonce, the time of expiry, and a MAC over both. A named invitation has its stem and a secret for nonce and MAC.
CODE = re.compile(r"[0-9a-f]{45}")
_SIGNED_LENGTH = 21
_MAC_BYTES = 12


@dataclass(frozen=True, slots=True)
class Personal:
    """The forms of an invitation that has a code."""

    code: str
    did: str
    url: str


def invitation(did: str, invitation_id: str) -> dict[str, Any]:
    # Without the optional `goal`, to keep the QR code small.
    body = {"goal_code": "request-mediate", "accept": ["didcomm/v2"]}
    return {"type": f"{PROTOCOL}/invitation", "id": invitation_id, "from": did, "body": body}


def invitation_url(public_url: str, did: str, invitation_id: str) -> str:
    return f"{public_url}/?_oob={to_base64url(msgspec.json.encode(invitation(did, invitation_id)))}"


def public_invitation_id(keys: StoreKeys) -> str:
    return keys.digest(b"oob", b"")


def personal(identities: Identities, code: str) -> Personal:
    # Most wallets take only a DID, so the code is part of its endpoint.
    did = identities.peer(f"{identities.public_url}/invited/{code}").did
    return Personal(code, did, invitation_url(identities.public_url, did, code))


def new_code(keys: StoreKeys, expires: float) -> str:
    signed = f"{secrets.token_hex(6)}{int(expires):09x}"
    return signed + _mac(keys, keys.current, signed)


def new_named_code(stem: str, expires: float) -> str:
    """Its record proves it, and not a generation of keys, so an app that has it built in outlasts a rotation."""
    return f"{stem}{int(expires):09x}{secrets.token_hex(_MAC_BYTES)}"


def expiry(code: str) -> int:
    return int(code[STEM_CHARACTERS:_SIGNED_LENGTH], 16)


def is_single(keys: StoreKeys, code: str) -> bool:
    """Whether this is the code of a single-use invitation, from a generation of keys that is not retired."""
    signed, mac = code[:_SIGNED_LENGTH], code[_SIGNED_LENGTH:]
    return bool(CODE.fullmatch(code)) and any(
        hmac.compare_digest(mac, _mac(keys, number, signed)) for number in keys.storage
    )


async def state_of(keys: StoreKeys, stored: Invitations, code: str, now: float) -> InvitationState | None:
    """None for a code that is unknown."""
    if is_single(keys, code):
        state = await stored.state_of_single(code)
        return "expired" if state == "valid" and expiry(code) <= now else state
    named = await stored.with_code(code) if CODE.fullmatch(code) else None
    return named.state(now) if named else None


async def spend(keys: StoreKeys, stored: Invitations, code: str, name_hash: str, now: float) -> bool:
    if is_single(keys, code):
        return expiry(code) > now and await stored.spend_single(code, name_hash)
    return bool(CODE.fullmatch(code)) and await stored.spend_named(code, name_hash)


def _mac(keys: StoreKeys, generation: int, signed: str) -> str:
    return keys.sign(generation, b"invitation-code", signed.encode(), _MAC_BYTES)
