"""Taking a forward's messages into their mailbox. Every refusal here is also in the delivery log."""

from collections.abc import Sequence

from bridge.errors import MailboxFull, StoreFull
from mediator.protocols import problems, rates
from mediator.protocols.accounts import AccountView
from mediator.protocols.problems import Problem
from mediator.protocols.request import Request


async def forward(
    request: Request, name: str, payloads: Sequence[bytes], expires: float | None = None
) -> None:
    """Returns once every payload is stored. `name` is the recipient's, in canonical form."""
    accounts = request.services.accounts
    account = await accounts.receiving_for(name)
    try:
        _charge(request, account, len(payloads))
    except Problem:
        accounts.log_refusal("rate_limited", account)
        raise
    if expires is not None and expires <= accounts.now():
        accounts.log_refusal("already_expired", account)
        raise problems.already_expired()
    if account is None or account.record.blocked:
        # A blocked recipient gets the same refusal as an unknown one, so that senders do not learn of the block.
        accounts.log_refusal("blocked" if account else "unknown_recipient", account)
        raise problems.unknown_recipient()
    largest = account.record.max_bytes or request.services.settings.mailbox_max_bytes
    if max(map(len, payloads)) > largest:
        accounts.log_refusal("too_large", account)
        raise problems.too_large(largest)
    # If only some payloads fit, the refusal stands: a retry stores the rest, and those once only.
    try:
        for payload in payloads:
            if receipt := await account.mailbox.accept(payload, expires):
                request.receipts.append(receipt)
    except MailboxFull:
        accounts.log_refusal("mailbox_full", account)
        raise problems.mailbox_full() from None
    except StoreFull:
        accounts.log_refusal("store_full", account)
        raise


def _charge(request: Request, account: AccountView | None, messages: int) -> None:
    limits, client = request.services.rates, request.peer.client
    limits.charge(rates.REQUESTS, client, messages)
    limits.charge(rates.FORWARD_BYTES, client, request.size)
    # Not by `client`, which is None for the NATS transport as it is for an exempt address.
    if account and request.peer.share.limited:
        # By client too, so that one sender cannot use up what the recipient's other senders may send.
        limits.charge(rates.PER_RECIPIENT, f"{client} {account.mailbox.id}", messages)
