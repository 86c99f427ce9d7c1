"""What is said of contested names."""

from bridge.accounts.records import BARRED_SECONDS
from mediator.config.settings import DAY
from mediator.operator import shapes
from mediator.operator.wording.units import counted

ADVICE = (
    "Registering a DID or key needs no proof, so a stranger can be first. "
    "Find out whose it is, and free it if its holder is the stranger."
)
NONE = "No wallet has been refused a DID or key that another account holds."
NOT_ASKED = "No other wallet is known to have asked for it."
PROVEN = "Its holder has proven its keys, so it cannot be freed."
CONSEQUENCES = (
    "Mail to it is refused until another wallet registers it or enrols with it. Its holder keeps its other names "
    f"and all its waiting mail, and cannot register this one again for {BARRED_SECONDS // DAY} days."
)


def contested(names: int) -> str:
    return f"{counted(names, 'name')} {'is' if names == 1 else 'are'} contested"


def standing(name: shapes.Name) -> str:
    proof = "has proven its keys" if name.proven else "has given no proof"
    return f"is blocked, and {proof}" if name.blocked else proof


def asker(asked: shapes.Asked) -> str:
    return asked.mailbox or "a wallet that enrols with its keys"


def freed(result: shapes.Freed) -> str:
    return (
        f"Freed the name from mailbox {result.mailbox}. Another wallet can now register it or enrol with it."
    )
