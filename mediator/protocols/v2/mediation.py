"""Coordinate Mediation 2.0 and 3.0, which differ in their names and little else."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import msgspec

from mediator.didcomm.dids import canonical, did_of
from mediator.didcomm.errors import EnvelopeError
from mediator.didcomm.v2.message import Message
from mediator.outbound.parts import ENDPOINT, Endpoint
from mediator.protocols import admission, problems, quirks
from mediator.protocols.accounts import Change
from mediator.protocols.admission import MAX_PAGE, MAX_UPDATES
from mediator.protocols.v2 import posting
from mediator.protocols.v2.request import Handler, V2Request


@dataclass(frozen=True, slots=True)
class Version:
    number: str
    noun: str
    list_field: str

    @property
    def protocol(self) -> str:
        return f"https://didcomm.org/coordinate-mediation/{self.number}"


V2, V3 = VERSIONS = Version("2.0", "keylist", "keys"), Version("3.0", "recipient", "dids")
# The version that each kind of request for mediation enrols with.
DIALECTS = {f"{version.protocol}/mediate-request": version.number for version in VERSIONS}


class _Update(msgspec.Struct):
    action: str
    recipient_did: str | None = None
    # What Coordinate Mediation 1.0 and drafts of 2.0 call it.
    recipient_key: str | None = None

    @property
    def did(self) -> str:
        return self.recipient_did or self.recipient_key or ""


class _Updates(msgspec.Struct):
    updates: Annotated[list[_Update], msgspec.Meta(max_length=MAX_UPDATES)]


class _Page(msgspec.Struct):
    limit: Annotated[int, msgspec.Meta(ge=0)] = MAX_PAGE
    offset: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0


class _Query(msgspec.Struct):
    paginate: _Page | None = None


async def mediate_request(version: Version, request: V2Request) -> Message:
    url = await posting.endpoint_for_mail(request) if request.is_answered_by_post else None
    codes, parts = await _presented_codes(request), {ENDPOINT: Endpoint(url)} if url else {}
    if await admission.enrol(request, version.number, codes, parts=parts) is None:
        return request.reply(f"{version.protocol}/mediate-deny", {})
    did = request.addressed.did
    as_list = version is V3 or quirks.wants_routing_did_list(request.opened)
    return request.reply(f"{version.protocol}/mediate-grant", {"routing_did": [did] if as_list else did})


async def _presented_codes(request: V2Request) -> list[str]:
    """Most wallets take only a DID and send no `pthid`, so an invitation's DID has the code in its endpoint."""
    services, codes, did = request.services, [request.message.pthid or ""], request.addressed.did
    if services.settings.registration == "invitation" and services.identities.is_peer_did(did):
        codes += [url.rpartition("/")[2] for url in (await services.resolver.resolve(did)).endpoints[:1]]
    return codes


async def update(version: Version, request: V2Request) -> Message:
    asked = request.body(_Updates).updates
    if not all(item.recipient_did is not None or item.recipient_key is not None for item in asked):
        raise problems.malformed("An update lacks the field `recipient_did`.")
    changes = [_change(request, item) for item in asked]
    results = await admission.update_names(request, changes, request.message.created_at)
    updated = [
        {"recipient_did": item.did, "action": item.action, "result": result}
        for item, result in zip(asked, results, strict=True)
    ]
    return request.reply(f"{version.protocol}/{version.noun}-update-response", {"updated": updated})


def _change(request: V2Request, item: _Update) -> Change | None:
    did = did_of(item.did)
    if item.action not in ("add", "remove") or request.is_our_did(did):
        return None
    try:
        return Change(canonical(item.did), did, item.action == "add")
    except EnvelopeError:
        return None


async def query(version: Version, request: V2Request) -> Message:
    account, page = await request.account(), request.body(_Query).paginate or _Page()
    limit = min(page.limit, MAX_PAGE)
    dids, total = await account.names(page.offset, limit)
    body: dict[str, Any] = {version.list_field: [{"recipient_did": did} for did in dids]}
    remaining = max(0, total - page.offset - limit)
    if version is V3 or remaining or page.offset:
        body["pagination"] = {"count": len(dids), "offset": page.offset, "remaining": remaining}
    return request.reply(f"{version.protocol}/{version.noun}", body)


HANDLERS: dict[str, Handler] = {
    f"{version.protocol}/{name}": partial(handler, version)
    for version in VERSIONS
    for name, handler in (
        ("mediate-request", mediate_request),
        (f"{version.noun}-update", update),
        (f"{version.noun}-query", query),
    )
}
