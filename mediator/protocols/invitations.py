"""Out-of-Band 2.0 invitations, and the single-use codes of `REGISTRATION=invitation`."""

import hmac
import re
import secrets
import time
from typing import Any

import msgspec

from bridge.records import StoreKeys
from mediator.didcomm.encoding import to_base64url

PROTOCOL = "https://didcomm.org/out-of-band/2.0"
# A nonce, the time of expiry, and a MAC over both.
CODE = re.compile(r"[0-9a-f]{12}([0-9a-f]{9})[0-9a-f]{24}")
_SIGNED_LENGTH = 21


def invitation(did: str, invitation_id: str) -> dict[str, Any]:
    body = {
        "goal_code": "request-mediate",
        "goal": "Hold my mail while I am offline",
        "accept": ["didcomm/v2"],
    }
    return {"type": f"{PROTOCOL}/invitation", "id": invitation_id, "from": did, "body": body}


def invitation_url(public_url: str, did: str, invitation_id: str) -> str:
    return f"{public_url}/?_oob={to_base64url(msgspec.json.encode(invitation(did, invitation_id)))}"


def public_invitation_id(keys: StoreKeys) -> str:
    return keys.digest(b"oob", b"")


def issue_code(keys: StoreKeys, seconds: float) -> str:
    signed = f"{secrets.token_hex(6)}{int(time.time() + seconds):09x}"
    return signed + _mac(keys, signed)


def is_valid(keys: StoreKeys, code: str) -> bool:
    parts = CODE.fullmatch(code)
    return (
        parts is not None
        and hmac.compare_digest(code[_SIGNED_LENGTH:], _mac(keys, code[:_SIGNED_LENGTH]))
        and int(parts[1], 16) > time.time()
    )


def _mac(keys: StoreKeys, signed: str) -> str:
    return keys.digest(b"invitation-code", signed.encode(), 12)
