"""The registry's records. A name is a DID or a key that mail is sent to, and is looked up by its keyed hash.

Each record has a short form, which is all that caches hold, because a name can be kilobytes long.
"""

from dataclasses import dataclass
from typing import Literal

import msgspec

from bridge.records import FIRST_GENERATION, Unknown

# A mailbox that no account has.
NOBODY = "0" * 16
# How long a freed name is kept from the account that lost it.
BARRED_SECONDS = 30 * 86_400

InvitationState = Literal["valid", "used", "expired", "revoked"]


class Account(msgspec.Struct, frozen=True, gc=False):
    # The hash of the name that signs in.
    owner: str
    # The protocol version that the account enrolled with.
    dialect: str = ""
    blocked: bool = False
    removed: bool = False
    # Until when the mailbox may hold a large message, and so needs its bytes added up.
    large_until: float = 0.0
    expired: int = 0
    lost: int = 0
    # The message of the event log, and the time, through which `expired` and `lost` have been counted.
    expired_through: int = 0
    expired_until: float = 0.0
    # The account's own limits, in place of the store's.
    max_messages: int | None = None
    max_bytes: int | None = None
    # The kinds of further record that the account has, such as "device".
    parts: tuple[str, ...] = ()
    # When it last made a request, to within a day. 0: not since the store was in format 1.
    heard: float = 0.0
    # The generation of the mediator's keys that it last wrote to.
    generation: int = FIRST_GENERATION
    # Its v1 wallet has answered a ping or acknowledged mail. From then on, mail is never deleted just because it was
    # written to the wallet's connection.
    confirms: bool = False
    # Set while the account is about to be removed, on condition that no mail comes. A forward clears it, which stops
    # the removal.
    notice: str = ""

    @property
    def is_being_removed(self) -> bool:
        """A removed account keeps its owner until all that it had is deleted."""
        return self.removed and bool(self.owner)


class AccountRecord(Account, frozen=True, gc=False):
    # The owner's name as it was spelled. An account from format 1 gains it at its next request.
    name: str = ""
    unknown: Unknown = {}


class Route(msgspec.Struct, frozen=True, gc=False):
    mailbox: str
    # An inactive route takes no mail, and keeps the name reserved for its account.
    active: bool = True
    # The account has rotated away from this name, whose keys prove nothing any more.
    retired: bool = False


class RouteRecord(Route, frozen=True, gc=False):
    # Only while the name is on the account's keylist.
    name: str = ""
    # The name signs in to the account. This restores an account whose own record was lost to damage.
    # None in a route from format 1.
    signs_in: bool | None = None
    # The hash of the name's alias, if it has one. The alias goes when the route does.
    alias: str = ""
    # In the route of a name that an operator has freed: the mailbox that lost it, and when. It leads to `NOBODY`.
    freed_from: str = ""
    freed_at: float = 0.0
    unknown: Unknown = {}

    @property
    def is_owners(self) -> bool:
        # In format 1, only the owner's route could be active, in force and without a name.
        return self.active and not (self.retired or self.name) if self.signs_in is None else self.signs_in


class Alias(msgspec.Struct, frozen=True, gc=False):
    """A short name that follows from a long one, such as the did:peer:3 of a did:peer:2."""

    name_hash: str


@dataclass(frozen=True, slots=True)
class Holding:
    """A name, and the account that has it in any way."""

    name_hash: str
    route: RouteRecord
    account: Account

    @property
    def is_proven(self) -> bool:
        """The account signs in with the name, or once did."""
        return self.account.owner == self.name_hash or self.route.is_owners or self.route.retired


@dataclass(slots=True)
class Recipient:
    mailbox: str
    name_hash: str
    account: Account
