"""Affinidi's mediator 0.49, the fastest other one, fitted to the same load. It stores in fjall, and syncs."""

import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import psutil

from bench.connection import Connection, Routed
from bench.servers import scratch
from bench.target import Target
from bench.wallets import V2Wallet
from bridge.setup.embedded.server import stop_with_parent
from mediator.didcomm.encoding import from_base64, to_base64url
from mediator.didcomm.identity import Identity
from mediator.didcomm.v2.envelope import seal
from mediator.didcomm.v2.message import ENCRYPTED_TYPE, Message, new_message

# Its limits are off or out of reach, as ours are. So are the features that cost it reads and that ours lacks.
_SETTINGS = """
mediator_did = "did://{did}"
log_level = "error"
log_json = "false"
server = {{ listen_address = "127.0.0.1:{port}", api_prefix = "/", admin_did = "did://{admin}" }}
secrets.backend = "file://{folder}/secrets.json"
storage = {{ backend = "fjall", data_dir = "{folder}/data", fjall.durability = "sync" }}
database = {{ database_url = "", database_timeout = "2", functions_file = "" }}
streaming = {{ enabled = "true", uuid = "string://bench" }}
did_resolver = {{ cache_capacity = "10000", cache_ttl = "3600", network_limit = "1", network_timeout = "1000" }}
processors.message_expiry_cleanup.enabled = "true"
"""
_TABLES: dict[str, dict[object, str]] = {
    "processors.forwarding": {
        "false": "enabled external_forwarding report_errors",
        "[]": "blocked_forwarding_dids",
        86_400: "future_time_limit",
    },
    "security": {
        "explicit_deny": "mediator_acl_mode",
        "ALLOW_ALL": "global_acl_default",
        "true": "enable_inter_mediator_relay block_remote_admin_msgs",
        "false": "use_ssl block_anonymous_outer_envelope force_session_did_match local_direct_delivery_allowed "
        "local_direct_delivery_allow_anon",
        3600: "jwt_access_expiry",
        86_400: "jwt_refresh_expiry",
    },
    "limits": {
        "false": "pickup_round_robin",
        -1: "queued_send_messages_per_peer",
        0: "rate_limit_per_ip did_rate_limit_per_second",
        100: "attachments_max_count deleted_messages listed_messages to_keys_per_recipient to_recipients",
        1000: "access_list_limit crypto_operations_per_message local_max_acl",
        10**6: "forward_task_queue http_size message_size ws_size message_expiry_seconds oob_invite_ttl "
        "queued_receive_messages_hard queued_receive_messages_soft queued_send_messages_hard queued_send_messages_soft",
    },
}
# In PKCS #8, what stands before an Ed25519 key's private half, and before its public one.
_KEY_FRAMES = {"d": "3051020101300506032b657004220420", "x": "812100"}


def _secrets(identity: Identity) -> str:
    keys = [
        {"id": kid, "type": "JsonWebKey2020", "privateKeyJwk": key.to_jwk()}
        for kid, key in identity.keys.items()
    ]
    jwk = identity.signing_key[1].to_jwk()
    for_tokens = b"".join(
        bytes.fromhex(frame) + from_base64(jwk[half]) for half, frame in _KEY_FRAMES.items()
    )
    entries = {
        f"mediator_{kind.replace('-', '_')}": to_base64url(
            json.dumps({"version": 1, "kind": kind, "data": data}).encode()
        )
        for kind, data in (("operating-secrets", keys), ("jwt-secret", list(for_tokens)))
    }
    return json.dumps({"entries": entries})


class Affinidi(Target):
    def __init__(self, folder: Path, binary: Path) -> None:
        super().__init__(folder)
        self._binary = binary

    async def start(self) -> None:
        identity, folder = Identity.generate(), self._folder
        settings = _SETTINGS.format(
            did=identity.did, admin=Identity.generate().did, port=self.port, folder=folder
        ) + "".join(
            f'{table}.{name} = "{value}"\n'
            for table, names_by_value in _TABLES.items()
            for value, names in names_by_value.items()
            for name in names.split()
        )
        (folder / "mediator.toml").write_text(settings)
        (folder / "secrets.json").write_text(_secrets(identity))
        with (folder / "log").open("w") as log:
            command = [str(self._binary), "--config", "mediator.toml"]
            self.process = psutil.Popen(
                command, cwd=folder, env={"RUST_LOG": "error"}, stdout=log, preexec_fn=stop_with_parent
            )
        self.did = json.loads(await self.page("/.well-known/did"))["data"]

    async def overview(self) -> None:
        """It has no bookkeeper to wait for."""


@asynccontextmanager
async def affinidi(binary: Path) -> AsyncIterator[Target]:
    with scratch() as folder:
        async with Affinidi(folder, binary).running() as running:
            yield running


def _routed(body: bytes, path: str = "/inbound", token: str = "") -> Routed:
    kind = ENCRYPTED_TYPE if path == "/inbound" else "application/json"
    signed_in = f"authorization: Bearer {token}\r\n" if token else ""
    request = Routed(body)
    request.head = f"POST {path} HTTP/1.1\r\ncontent-type: {kind}\r\n{signed_in}".encode()
    return request


class AffinidiWallet(V2Wallet):
    """Signing in opens its account. Replies come inside an object of that mediator's own."""

    _token = ""

    async def enrol(self, connection: Connection, return_route: str = "all") -> None:
        async def ask(path: str, body: bytes) -> Any:
            return json.loads(await connection.post(_routed(body, path)))["data"]

        did = self._identity.did
        answer = new_message(
            "https://affinidi.com/atm/1.0/authenticate",
            await ask("/authenticate/challenge", json.dumps({"did": did}).encode()),
            from_=did,
            to=[self._mediator],
            expires_time=int(time.time()) + 300,
        )
        self._token = (await ask("/authenticate", seal(answer, self._channel)))["access_token"]

    def seal(self, name: str, body: dict[str, Any], return_route: str = "all") -> bytes:
        own = {"recipient_did": self._identity.did} if name.endswith("/delivery-request") else {}
        return _routed(super().seal(name, body | own, return_route), token=self._token)

    async def wrap(self, *payloads: bytes) -> bytes:
        return _routed(await super().wrap(*payloads))

    async def open(self, envelope: bytes) -> Message:
        return await super().open(json.loads(envelope)["data"]["Ephemeral"].encode())
