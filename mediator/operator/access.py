"""Who may come in: the token for the API, and sessions with CSRF tokens for the console."""

import hmac
import secrets
import time

from cachetools import TTLCache
from starlette.exceptions import HTTPException
from starlette.requests import Request

from bridge.records import StoreKeys

SESSION_SECONDS = 12 * 3600
WRONG_TOKENS = 10
_LOCKOUT_SECONDS = 60
_REMEMBERED = 10_000


def _same(one: str, other: str) -> bool:
    return hmac.compare_digest(one.encode(), other.encode())


class Access:
    """A session is signed with the store's key and the token. It holds on every node, until the token changes."""

    def __init__(self, token: str, keys: StoreKeys) -> None:
        self._keys = keys
        self._token = self._digest(b"operator-token", token)
        self._guesses: TTLCache[str, set[str]] = TTLCache(_REMEMBERED, _LOCKOUT_SECONDS)
        self._ended: TTLCache[str, bool] = TTLCache(_REMEMBERED, SESSION_SECONDS)
        # Browsers share cookies between the ports of a host, where several mediators may run.
        self.cookie = f"mediator-{self._digest(b'operator-cookie', self._token)[:8]}"

    def _digest(self, purpose: bytes, text: str) -> str:
        return self._keys.digest(purpose, text.encode())

    def check_token(self, request: Request, offered: str) -> None:
        """Only different guesses count, so that a script with a stale token locks nobody out."""
        client = request.client.host if request.client else ""
        guesses, guess = self._guesses.get(client, set()), self._digest(b"operator-token", offered.strip())
        if len(guesses) >= WRONG_TOKENS:
            detail = "Too many wrong tokens came from this address. Try again in a minute."
            raise HTTPException(429, detail, {"Retry-After": str(_LOCKOUT_SECONDS)})
        if not _same(guess, self._token):
            if guess not in guesses:
                self._guesses[client] = guesses | {guess}
            raise HTTPException(401, "That is not the operator's token.", {"WWW-Authenticate": "Bearer"})

    def check_bearer(self, request: Request) -> None:
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            detail = "Send the operator's token as `Authorization: Bearer <token>`."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        self.check_token(request, offered)

    def _signature(self, claim: str) -> str:
        return self._digest(b"operator-session", self._token + claim)

    def begin_session(self) -> str:
        claim = f"{int(time.time()) + SESSION_SECONDS}.{secrets.token_hex(16)}"
        return f"{claim}.{self._signature(claim)}"

    def end_session(self, session: str) -> None:
        self._ended[session] = True

    def session(self, request: Request) -> str | None:
        session = request.cookies.get(self.cookie, "")
        claim, _, signature = session.rpartition(".")
        genuine = _same(signature, self._signature(claim)) and session not in self._ended
        return session if genuine and int(claim.partition(".")[0]) > time.time() else None

    def csrf_token(self, session: str) -> str:
        return self._digest(b"operator-csrf", session)

    def check_csrf(self, session: str, offered: str) -> None:
        if not _same(offered, self.csrf_token(session)):
            raise HTTPException(403, "This form is out of date. Load the page again, and repeat it.")


def check_origin(request: Request) -> None:
    """SameSite lets another port of the same host through. The browser's own word on the sender does not."""
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise HTTPException(403, "This form was sent from another site.")
