"""Who has used which invitation.

A single-use invitation is proven by its code alone, and is stored only once it is spent. A named one is a record that
counts its uses. Its code begins with the hash of its name, which is the record's key.
"""

import hmac

import anyio
import msgspec
from msgspec.structs import replace

from bridge.accounts.cache import RegistryCache
from bridge.accounts.records import InvitationState
from bridge.errors import StoreError
from bridge.records import StoreKeys, Unknown

NAMED_MAX = 1000
STEM_CHARACTERS = 12
# A wallet whose enrolment failed after it was counted tries again within this many others.
_RECENT_USERS = 32


class NamedInvitation(msgspec.Struct, frozen=True):
    name: str
    code: str
    uses: int
    expires: float
    created: float
    created_by: str
    used: int = 0
    revoked: bool = False
    recent_users: tuple[str, ...] = ()
    unknown: Unknown = {}

    def state(self, now: float) -> InvitationState:
        if self.revoked:
            return "revoked"
        return "used" if self.used >= self.uses else "valid" if self.expires > now else "expired"


class _Redemption(msgspec.Struct):
    # The hash of the name that spent it. Empty if an operator has revoked it.
    owner: str


class NameInUse(StoreError):
    """A valid invitation has this name."""


class TooManyInvitations(StoreError):
    """There are `NAMED_MAX` valid ones already."""


class Invitations:
    def __init__(self, records: RegistryCache, keys: StoreKeys) -> None:
        self._records = records
        self._keys = keys
        self._clock = records.link.clock
        # The wallets of one app all write one record. In turn, they do not fail each other's writes.
        self._counting = anyio.Lock()

    async def spend_single(self, code: str, name_hash: str) -> bool:
        """The name that spent it may present it again."""
        ours = _Redemption(name_hash)
        return await self._records.change(self._single_key(code), _Redemption, lambda r: r or ours) == ours

    async def revoke_single(self, code: str) -> bool:
        """False if a wallet has used it."""
        return await self.spend_single(code, "")

    async def state_of_single(self, code: str) -> InvitationState:
        spent, _ = await self._records.read(self._single_key(code), _Redemption)
        return "valid" if spent is None else "used" if spent.owner else "revoked"

    def _single_key(self, code: str) -> str:
        return f"invitation.{self._keys.digest(b'invitation', code.encode())}"

    def stem(self, name: str) -> str:
        """What the code of the invitation with this name begins with."""
        return self._keys.digest(b"invitation-name", name.encode(), STEM_CHARACTERS // 2)

    async def named(self, name: str) -> NamedInvitation | None:
        return (await self._records.read(_key(self.stem(name)), NamedInvitation))[0]

    async def with_code(self, code: str) -> NamedInvitation | None:
        """`code` must be hexadecimal, since it becomes part of a subject."""
        found, _ = await self._records.read(_key(code), NamedInvitation)
        return found if found and hmac.compare_digest(found.code, code) else None

    async def all(self) -> list[NamedInvitation]:
        pages = self._records.pages(_key("*"))
        found = {s.subject: self._records.open(s, NamedInvitation) async for page in pages for s in page}
        return sorted(found.values(), key=lambda invitation: invitation.created)

    async def add(self, new: NamedInvitation) -> None:
        """It replaces one of the same name that has ended. At the limit, the oldest that has ended gives way."""
        now = self._clock.now()
        others = [old for old in await self.all() if old.name != new.name]
        if len(others) >= NAMED_MAX:
            if not (ended := [old for old in others if old.state(now) != "valid"]):
                raise TooManyInvitations
            await self._records.delete(_key(ended[0].code))

        def added(old: NamedInvitation | None) -> NamedInvitation:
            if old and old.state(now) == "valid":
                raise NameInUse
            return new

        await self._records.change(_key(new.code), NamedInvitation, added)

    async def revoke(self, code: str) -> NamedInvitation | None:
        """By its code, so that a later one of the same name is left alone."""
        return await self._records.change(
            _key(code), NamedInvitation, lambda i: replace(i, revoked=True) if i and i.code == code else None
        )

    async def spend_named(self, code: str, name_hash: str) -> bool:
        user = self._keys.digest(b"invitation-user", f"{code}{name_hash}".encode(), 8)

        def counted(found: NamedInvitation | None) -> NamedInvitation | None:
            if found is None or found.code != code or found.revoked or found.expires <= self._clock.now():
                return None
            if user in found.recent_users:
                return found
            recent = (user, *found.recent_users)[:_RECENT_USERS]
            return (
                replace(found, used=found.used + 1, recent_users=recent) if found.used < found.uses else None
            )

        # A wrong code is turned away before the queue, so that a stranger cannot hold it up.
        if counted(await self.with_code(code)) is None:
            return False
        async with self._counting:
            return await self._records.change(_key(code), NamedInvitation, counted) is not None


def _key(code: str) -> str:
    return f"named-invitation.{code[:STEM_CHARACTERS]}"
