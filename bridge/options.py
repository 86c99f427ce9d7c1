"""How to reach and sign in to a NATS system."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit


@dataclass(frozen=True)
class NatsOptions:
    urls: tuple[str, ...] = field(repr=False)
    prefix: str = "mediator"
    domain: str | None = None
    replicas: int | None = None
    user: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    creds_file: Path | None = None
    nkey_file: Path | None = None
    tls: ssl.SSLContext | None = None
    tls_first: bool = False

    def for_server(self, url: str) -> dict[str, Any]:
        """Arguments for nats-py's `connect`."""
        parts = urlsplit(url)
        user, password, token = self.user, self.password, self.token
        if parts.password is not None:
            user, password = unquote(parts.username or ""), unquote(parts.password)
        elif parts.username:
            token = unquote(parts.username)
        return {
            "servers": [without_credentials(url)],
            "user": user,
            "password": password,
            "token": token,
            "user_credentials": self.creds_file and str(self.creds_file),
            "nkeys_seed_str": self.nkey_file and self.nkey_file.read_text().strip(),
            "tls": self.tls,
            "tls_handshake_first": self.tls_first,
        }


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    address = parts.netloc.rpartition("@")[2]
    return f"{parts.scheme}://{address}" + ("" if parts.port else ":4222")
