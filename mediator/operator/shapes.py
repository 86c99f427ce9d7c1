"""What the API takes and gives, beside the questions and answers of the books."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from bridge.accounts.records import InvitationState
from bridge.books.questions import (
    PAGE_MAX,
    Bookmark,
    Limit,
    MailboxId,
    MailboxSummary,
    MessageId,
    Overview,
    OwnLimits,
    Position,
    Question,
    Timeline,
    published_as,
)
from bridge.limits import MOST_MAILBOX_MESSAGES
from bridge.link.troubles import Trouble
from bridge.webhooks.attempts import Attempt

API = "/api/v1"
# On each answer: the store's time, in seconds since the epoch.
TIME_HEADER = "Mediator-Time"
# What the log calls OPERATOR_TOKEN.
OWNER = "operator"
# A value of `through` that is older than any message.
NO_MESSAGE = "0" * 32
# About a minute and a half.
FEWEST_INVITATION_DAYS = 0.001
MOST_INVITATION_USES = 10**9

# `administer` includes the others.
Scope = Literal["read", "device", "invite", "administer"]
Action = Literal[
    "purge",
    "remove",
    "block",
    "unblock",
    "set_limits",
    "free_name",
    "replay",
    "invite",
    "revoke_invitation",
    "create_token",
    "revoke_token",
    "rotate_keys",
    "retire_keys",
    "look_up_device",
    "sign_in",
    "sign_out",
]
Collecting = Literal["pickup", "implicit", "endpoint"]
TokenName = Annotated[
    str,
    Meta(
        pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$(?!\n)",
        max_length=40,
        description="Up to 40 letters, digits, dots, hyphens and underscores, with a letter or digit first.",
    ),
]
NameId = Annotated[
    str, Meta(pattern="^[0-9a-f]{32}$", max_length=32, description="A name's id: 32 hexadecimal digits.")
]
Days = Annotated[float, Meta(ge=1, le=3650)]
Moment = Annotated[datetime, Meta(tz=True)]


class Problem(Struct):
    """Problem details, as in RFC 9457."""

    status: int
    title: str
    detail: str


class Lookup(Struct, forbid_unknown_fields=True):
    did: Annotated[str, Meta(description="A DID, or a v1 key in base58.")]


class Holder(Struct):
    mailbox: str
    relation: Annotated[
        Literal["owner", "registered", "reserved"],
        Meta(description="The account signs in with the DID, has registered it, or has removed it."),
    ]
    routed: Annotated[
        bool, Meta(description="False once the wallet has unregistered it: its mail is refused.")
    ]
    name: Annotated[str, Meta(description="The id under which `/names` knows the DID or key.")] = ""


class Asked(Struct):
    mailbox: Annotated[str | None, Meta(description="Null for a wallet that tried to enrol with the name.")]
    first: datetime
    last: Annotated[datetime, Meta(description="To a minute.")]


class Name(Struct):
    """A DID or v1 key, which is not shown. `/lookup` gives the id of one that you know."""

    id: str
    holder: Annotated[str, Meta(description="The mailbox that has it.")]
    blocked: Annotated[bool, Meta(description="Whether the holder is.")]
    proven: Annotated[bool, Meta(description="The holder signs in with it, or once did. It cannot be freed.")]
    asked: Annotated[list[Asked], Meta(description="Who was refused it, the latest first.")]


class Names(Struct):
    names: list[Name]


class NameQuestion(Question, frozen=True):
    name: NameId


class FreeingQuestion(Question, frozen=True):
    name: NameId
    holder: Annotated[MailboxId, Meta(title="The `holder` that you saw")]


class Freed(Struct):
    name: str
    mailbox: Annotated[str, Meta(description="The one that held it.")]


class PostFailure(Struct):
    """Why posts to an agent's own endpoint fail. The URL is never shown."""

    failures: Annotated[int, Meta(description="In a row. 0 if it takes all but some refused messages.")]
    cause: str
    last_attempt: datetime
    next_attempt: datetime


class Pushing(Struct):
    registered: Annotated[
        bool, Meta(description="False once it is unregistered, or its token was found dead.")
    ]
    service: str | None
    last_push: datetime | None
    failure: Annotated[str | None, Meta(description="Why the last push failed, if it did.")]
    project: Annotated[str | None, Meta(description="Its Firebase project, if there are several.")] = None


class Finding(Struct):
    """One part of an account's condition."""

    state: Annotated[str, Meta(description="Later versions add more.")]
    needs_attention: bool
    name: str
    meaning: str
    advice: str


class Attention(Struct):
    """A finding, summed over all mailboxes."""

    state: str
    summary: str
    advice: str
    mailboxes: int


Condition = Annotated[list[Finding], Meta(description="The account's condition, the most urgent first.")]


class Mailbox(MailboxSummary, kw_only=True):
    condition: Condition


@published_as("MailboxPage")
class Mailboxes(Struct):
    mailboxes: list[Mailbox]
    next: str | None


@published_as("Timeline")
class Message(Timeline, kw_only=True):
    condition: Condition


@published_as("Account")
class AccountDetails(Mailbox, kw_only=True):
    """A mailbox, with what the registry knows of its account."""

    didcomm: Literal["v1", "v2"] | None
    collects: Annotated[
        Collecting | None,
        Meta(description="By asking, by keeping a socket open, or by being posted to."),
    ]
    post_failure: PostFailure | None
    pushing: Pushing | None
    key_generation: Annotated[
        int | None, Meta(description="Of the keys that it last wrote to. Null for imported ones.")
    ]


class Device(Struct):
    mailbox: str
    service: Annotated[str, Meta(description="`fcm` or `apns`.")]
    token: str
    platform: str | None


class Status(Overview, kw_only=True):
    failing_endpoints: Annotated[int, Meta(description="Accounts whose endpoints do not take their mail.")]
    contested_names: Annotated[int, Meta(description="Those of `/names` that are held without proof.")] = 0
    attention: Annotated[list[Attention], Meta(description="What needs it, the most urgent first.")]
    label: str
    firebase_projects: int
    backup_age_seconds: Annotated[float | None, Meta(description="Null before the first backup.")] = None
    follower_lag_seconds: Annotated[float | None, Meta(description="Null without a follower.")] = None


class DeletionQuestion(Question, frozen=True):
    mailbox: MailboxId
    through: Annotated[MessageId, Meta(title="The mailbox's `newest`")] | None = None


class Purged(Struct):
    mailbox: str
    purged: int
    kept: Annotated[int, Meta(description="Messages newer than `through`.")] = 0


class Blocking(Struct):
    mailbox: str
    blocked: bool


class NewLimits(Struct, forbid_unknown_fields=True):
    """Null stands for the store's limit. One that is left out stays as it is."""

    messages: Annotated[int, Meta(ge=1, le=MOST_MAILBOX_MESSAGES)] | UnsetType | None = UNSET
    bytes: Annotated[int, Meta(ge=1024, le=2**50)] | UnsetType | None = UNSET
    seen: Annotated[
        OwnLimits | None,
        Meta(description="The `own_limits` that you saw. If they have changed, nothing is set."),
    ] = None


class LimitsSet(Struct):
    mailbox: str
    max_messages: int
    max_bytes: int
    own_limits: OwnLimits


class UnheardQuestion(Question, frozen=True):
    days: Days
    as_of: Moment | None = None
    cursor: Bookmark | None = None
    limit: Limit = 50


class Unheard(Mailboxes):
    """The totals come with the first page only, and are those of the first 10,000 accounts."""

    as_of: Annotated[datetime, Meta(description="Pass it on for further pages.")]
    accounts: int | None
    depth: int | None
    warning: Annotated[str | None, Meta(description="Why so few days are a risk.")] = None


class UnheardRemoval(Struct, forbid_unknown_fields=True):
    """What the preview was asked, and the rows that it showed."""

    days: Days
    mailboxes: Annotated[
        dict[MailboxId, MessageId | None],
        Meta(
            max_length=PAGE_MAX,
            description=f"An object that gives the `newest` of up to {PAGE_MAX} mailboxes, each under its `id`.",
        ),
    ]


class UnheardRemoved(Struct):
    removed: int
    purged: int
    kept: Annotated[int, Meta(description="Accounts that are no longer as the preview showed them.")]

    def __add__(self, later: "UnheardRemoved") -> "UnheardRemoved":
        return UnheardRemoved(
            self.removed + later.removed, self.purged + later.purged, self.kept + later.kept
        )


class Health(Struct):
    """What the answering node knows without the bookkeeper."""

    writes_fail: Annotated[str | None, Meta(description="Why the store takes no writes, and the fix.")]
    troubles: Annotated[list[Trouble], Meta(description="Those of every node, the gravest first.")] = []


class AttemptsQuestion(Question, frozen=True):
    failed: Annotated[bool, Meta(description="Only final failures.")] = False
    before: Position | None = None
    limit: Limit = 50


class AttemptQuestion(Question, frozen=True):
    position: Position


class Webhooks(Struct):
    configured: Annotated[bool, Meta(description="Whether the answering node has a `WEBHOOK_URL`.")]
    stopped: Annotated[bool, Meta(description="The receiver answered 410. A replay resumes posting.")]
    unreplayed: Annotated[int, Meta(description="Final failures that have not been replayed.")]
    last_failure: Annotated[int | None, Meta(description="The position of the newest final failure.")]
    pending: int
    oldest_seconds: float
    attempts: list[Attempt]
    next: Annotated[int | None, Meta(description="Pass as `before`.")]


class Replaying(Struct):
    position: int
    queued: Annotated[bool, Meta(description="False if it had been replayed before.")]


class ReplayAllQuestion(Question, frozen=True):
    through: Annotated[Position, Meta(title="The `last_failure` that you saw")] | None = None


class ReplayingAll(Struct):
    queued: int


class Token(Struct):
    name: str
    scopes: list[str]
    created: datetime
    created_by: str


class Tokens(Struct):
    tokens: list[Token]


class NewToken(Struct, forbid_unknown_fields=True):
    name: TokenName
    scopes: Annotated[list[Scope], Meta(min_length=1)]


class CreatedToken(Struct):
    name: str
    scopes: list[str]
    token: str


class TokenQuestion(Question, frozen=True):
    name: TokenName
    created: (
        Annotated[Moment, Meta(title="The token's `created`, so that no later one of its name is revoked")]
        | None
    ) = None


class RevokedToken(Struct):
    name: str


class NewInvitation(Struct, forbid_unknown_fields=True):
    days: Annotated[float, Meta(ge=FEWEST_INVITATION_DAYS, le=3650)] = 7
    uses: Annotated[int, Meta(ge=1, le=MOST_INVITATION_USES, description="How many wallets it enrols.")] = 1
    name: TokenName | None = None


class Invitation(Struct):
    """Its forms share one code, and so one count of uses."""

    code: str
    expires: datetime
    did: str
    invitation_url: str
    v1_invitation_url: str
    v1_legacy_invitation_url: str
    needed: Annotated[bool, Meta(description="Whether the answering node has `REGISTRATION=invitation`.")]
    name: str | None = None
    uses: int = 1


class ListedInvitation(Struct):
    name: str
    state: InvitationState
    uses: int
    used: int
    expires: datetime
    created: datetime
    created_by: str


class Invitations(Struct):
    invitations: list[ListedInvitation]


class InvitationQuestion(Question, frozen=True):
    name: TokenName


class RevocationQuestion(Question, frozen=True):
    name: Annotated[
        str,
        Meta(
            pattern=r"^[a-z0-9][a-z0-9._-]*$(?!\n)",
            max_length=45,
            description="An invitation's name or code.",
        ),
    ]
    created: (
        Annotated[Moment, Meta(title="Its `created`, so that no later one of its name is revoked")] | None
    ) = None


class RevokedInvitation(Struct):
    name: str | None
    used: int


class KeyGeneration(Struct):
    number: int
    state: Annotated[
        Literal["current", "earlier", "pending"],
        Meta(description="A pending one is in this node's key file, and waits until every node has it."),
    ]
    accounts: Annotated[int, Meta(description="Those that last wrote to it, counted up to 10,000.")]
    last_used: Annotated[datetime | None, Meta(description="When an envelope last came for it, to a minute.")]


class KeyGenerations(Struct):
    generations: list[KeyGeneration]
    resealing: Annotated[bool, Meta(description="Accounts are still being sealed with the current one.")]
