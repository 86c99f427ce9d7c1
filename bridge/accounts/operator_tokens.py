"""The operator's named tokens, and the console sessions that were signed out of. Both hold on every node."""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from bridge.accounts.cache import RegistryCache
from bridge.errors import StoreError
from bridge.records import StoreKeys, Unknown

TOKENS_MAX = 100
SIGN_OUTS_MAX = 200
_TOKENS = "operator.tokens"


class NamedToken(msgspec.Struct, frozen=True):
    name: str
    # A hash of the token, which is stored nowhere.
    digest: str
    # Plain strings, because a later version may have more scopes.
    scopes: list[str]
    created: float
    created_by: str


class _Tokens(msgspec.Struct, frozen=True):
    # Kept as they were stored, so that changing one token drops nothing of another.
    tokens: dict[str, Unknown] = {}
    unknown: Unknown = {}


class _SignOuts(msgspec.Struct, frozen=True):
    """Of one token's sessions. Each is known by its id, and kept with the time at which it began."""

    sessions: dict[str, float] = {}
    # Sessions that began up to this time have all ended.
    through: float = 0.0
    unknown: Unknown = {}


class NameTaken(StoreError):
    """Another token has this name."""


class TooManyTokens(StoreError):
    """There are `TOKENS_MAX` already."""


class OperatorTokens:
    def __init__(self, records: RegistryCache, keys: StoreKeys) -> None:
        self._records = records
        self._keys = keys

    async def all(self) -> list[NamedToken]:
        record = await self._records.cached(_TOKENS, _Tokens) or _Tokens()
        return msgspec.convert(list(record.tokens.values()), list[NamedToken])

    async def add(self, token: NamedToken) -> None:
        def added(stored: _Tokens | None) -> _Tokens:
            record = stored or _Tokens()
            if token.name in record.tokens:
                raise NameTaken
            if len(record.tokens) >= TOKENS_MAX:
                raise TooManyTokens
            return replace(record, tokens=record.tokens | {token.name: msgspec.to_builtins(token)})

        await self._records.change(_TOKENS, _Tokens, added)
        await self._records.spread()

    async def revoke(self, name: str, only_if: Callable[[NamedToken], bool] = lambda _: True) -> bool:
        """Returns false if there is no such token."""

        def without(record: _Tokens | None) -> _Tokens | None:
            if record is None or name not in record.tokens:
                return None
            if not only_if(msgspec.convert(record.tokens[name], NamedToken)):
                return None
            return replace(record, tokens={key: kept for key, kept in record.tokens.items() if key != name})

        if await self._records.change(_TOKENS, _Tokens, without) is None:
            return False
        await self._records.spread()
        await self._records.delete(self._sign_outs(name))
        return True

    def _sign_outs(self, name: str) -> str:
        return f"operator.sign-outs.{self._keys.digest(b'token-name', name.encode(), 8)}"

    async def signed_out(self, name: str, session: str, began: float) -> bool:
        record = await self._records.cached(self._sign_outs(name), _SignOuts) or _SignOuts()
        return session in record.sessions or began <= record.through

    async def rewind(self, name: str) -> None:
        """A time in the future would end every new session. Moved to now, it still ends all earlier ones."""
        clock, key = self._records.link.clock, self._sign_outs(name)

        def rewound(record: _SignOuts | None) -> _SignOuts | None:
            return (
                replace(record, through=clock.now()) if record and clock.is_future(record.through) else None
            )

        # An outage must not keep the operator from signing in.
        with self._records.link.faults.reported("checking the time of sign-outs"):
            if await self._records.change(key, _SignOuts, rewound):
                await self._records.spread()

    async def sign_out(self, name: str, session: str, began: float, *, expired_before: float) -> None:
        """To stay within `SIGN_OUTS_MAX`, this may also end the token's oldest sessions. It never revives one."""

        def ended(stored: _SignOuts | None) -> _SignOuts:
            record = stored or _SignOuts()
            sessions = record.sessions | {session: began}
            newest_first = sorted(sessions.values(), reverse=True)
            through = max([record.through, expired_before, *newest_first[SIGN_OUTS_MAX:]])
            return replace(
                record, sessions={s: t for s, t in sessions.items() if t > through}, through=through
            )

        await self._records.change(self._sign_outs(name), _SignOuts, ended)
        await self._records.spread()
