"""Message Pickup 3.0, one request at a time."""

from collections.abc import Sequence
from typing import Any

from bridge.concurrency import each
from mediator.client.account import PICKUP, RemoteAccount
from mediator.client.correspondents import Correspondents
from mediator.client.key_store import Keys
from mediator.client.link import read_body
from mediator.client.mail import Letter, Status, Unreadable, open_mail
from mediator.didcomm.resolver import Resolver
from mediator.didcomm.v2.message import Attachment, Message

IDS_PER_ACK = 100


class RemoteMailbox:
    def __init__(
        self, account: RemoteAccount, keys: Keys, correspondents: Correspondents, resolver: Resolver
    ) -> None:
        self.account = account
        self._keys = keys
        self._correspondents = correspondents
        self._resolver = resolver

    async def status(self, recipient: str | None = None) -> Status:
        return read_body(await self.account.ask(PICKUP + "status-request", _narrowed(recipient)), Status)

    async def request(self, limit: int, *, recipient: str | None = None, after: str | None = None) -> Message:
        """A delivery, or a status if there is nothing to deliver.

        `after` is an addition to the protocol. It asks for the mail behind that id, or from the start if it is
        empty, strictly in order. Another mediator ignores it.
        """
        position = {} if after is None else {"after": after}
        return await self.account.ask(
            PICKUP + "delivery-request", {"limit": limit, **_narrowed(recipient), **position}
        )

    async def ack(self, ids: Sequence[str]) -> Status:
        for start in range(0, max(len(ids), 1), IDS_PER_ACK):
            body = {"message_id_list": list(ids[start : start + IDS_PER_ACK])}
            reply = await self.account.ask(PICKUP + "messages-received", body)
        return read_body(reply, Status)

    async def open(self, attachments: Sequence[Attachment]) -> list[Letter | Unreadable]:
        # Side by side, since each may wait for its sender's did:web.
        items = await each(lambda one: open_mail(one, self._keys.secrets, self._resolver), attachments)
        for item in items:
            if isinstance(item, Letter):
                self._correspondents.heard(item)
        return items


def _narrowed(recipient: str | None) -> dict[str, Any]:
    return {"recipient_did": recipient} if recipient else {}
