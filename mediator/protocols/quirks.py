"""Every answer that depends on which DIDComm v2 client is asking. docs/clients.md lists them.

What is merely read leniently, for everyone, is read so by its parser.
"""

from mediator.didcomm.v2.envelope import Opened

_INDICIO_AUTHCRYPT_TYPE = "application/didcomm+encrypted"
# An empty list of services, which Identus for TypeScript writes into the DID that it enrols.
_IDENTUS_ACCOUNT_ENDING = ".SW10"
# All three Identus SDKs enrol with this version of Coordinate Mediation. No other known client on a socket does.
_IDENTUS_DIALECT = "2.0"


def wants_reply_on_connection(opened: Opened) -> bool:
    """The DIF demo, Veramo and Identus for Kotlin set no `return_route`, yet wait on the same connection."""
    return opened.message.return_route != "none"


def wants_routing_did_list(opened: Opened) -> bool:
    """Veramo reads `routing_did` as a list in mediation 2.0 too, where Identus needs a string."""
    return opened.tagless


def wants_binary_frames(first: Opened, dialect: str | None) -> bool:
    """The DIF demo reads only binary frames, and Identus only text.

    Both send text, and Identus for Kotlin leaves out `return_route` as the demo does, so the version of
    mediation tells those two apart. Where that is not known, the demo's times in milliseconds do.
    """
    if first.message.return_route is not None:
        return False
    return dialect != _IDENTUS_DIALECT if dialect else first.message.is_timed_in_milliseconds


def wants_bare_live_mail(opened: Opened) -> bool:
    """Indicio's didcomm-messaging drops a live `delivery`, and takes only the envelope itself."""
    # Never for a request that could be forged: a bare envelope is not encrypted again to the wallet that asked.
    return opened.channel is not None and not opened.tagless and opened.channel.typ == _INDICIO_AUTHCRYPT_TYPE


def wants_backlog_live(dialect: str) -> bool:
    """Identus never asks for queued mail once it is live on Pickup 3.0."""
    return dialect == _IDENTUS_DIALECT


def wants_problem_as_success(opened: Opened, known_type: str | None) -> bool:
    """Identus for TypeScript stops polling for good at an HTTP error, but hands a report under 200 to its app."""
    identus = opened.sender is not None and opened.sender.endswith(_IDENTUS_ACCOUNT_ENDING)
    return identus and known_type is not None and known_type.endswith("/delivery-request")
