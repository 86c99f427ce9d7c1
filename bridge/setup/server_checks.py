"""What the store needs of a server and of an account."""

import secrets
from typing import Any

from bridge.errors import Rejected, SetupError
from bridge.limits import Limits
from bridge.link.connection import Link, NoResponders
from bridge.link.streams import Stream, call
from bridge.link.versions import objection, release_in

# A keylist, or a batch of events or notes, can be this large whatever the limit on envelopes.
_LEAST_PAYLOAD = 512 * 1024
# Per stream: the bookkeeper's, the webhooks', and those that a crashed node has left to time out.
_LEAST_CONSUMERS = 8
_LARGEST_BATCH = 1000
_NOT_ENABLED = (10039, 10076)


def in_cluster(link: Link) -> bool:
    """Whether the server names others of its cluster. A leaf node does not tell of the one behind it."""
    return bool(link.client.discovered_servers)


def check_version(link: Link, *, replicated: bool) -> None:
    if reason := objection(link.server_version, replicated=replicated):
        raise SetupError(reason)


async def check_holder(link: Link) -> None:
    """As `check_version`, for the server that leads the first stream. Behind a leaf node, that is another."""
    config = await Stream(link, link.names.stream("STATE")).config()
    # A server before 2.11 does not tell its release. It may hold a single copy, for all that is known of it.
    if config["num_replicas"] > 1 and (
        reason := objection(release_in(config.get("metadata", {})), replicated=True)
    ):
        raise SetupError(reason)


def check_payload(link: Link, limits: Limits) -> None:
    allowed, needed = link.client.max_payload, max(limits.record_bytes, _LEAST_PAYLOAD)
    if allowed < needed:
        raise SetupError(
            f"NATS allows a max_payload of {allowed} bytes, but records can be as large as {needed}. "
            f"Raise max_payload{', or lower ENVELOPE_MAX_BYTES' if allowed >= _LEAST_PAYLOAD else ''}."
        )


async def jetstream(link: Link, operation: str) -> dict[str, Any]:
    """A first question to JetStream, which may not be there."""
    try:
        return await call(link, operation)
    except (NoResponders, Rejected) as error:
        if isinstance(error, Rejected) and error.code not in _NOT_ENABLED:
            raise
        raise SetupError(
            "JetStream does not answer. Enable it on the server and for this account, or check NATS_DOMAIN."
        ) from error


async def account_tier(link: Link, replicas: int) -> dict[str, Any]:
    """The account's limits and usage, as they apply to streams with this many replicas."""
    account = await jetstream(link, "INFO")
    tiers = account.get("tiers", {})
    if tiers and f"R{replicas}" not in tiers:
        raise SetupError(
            f"The account has no tier R{replicas}, only {' and '.join(sorted(tiers))}. "
            "Set NATS_REPLICAS to the number of a tier that it has, or have that tier added."
        )
    tier: dict[str, Any] = tiers.get(f"R{replicas}", account)
    return tier


async def check_consumer_count(link: Link, replicas: int) -> None:
    allowed = (await account_tier(link, replicas))["limits"]["max_consumers"]
    if 0 < allowed < _LEAST_CONSUMERS:
        raise SetupError(
            f"The account's max_consumers is {allowed}, and expiry and the delivery log need {_LEAST_CONSUMERS} "
            "on each stream. Raise it."
        )


async def check_batch_size(link: Link) -> None:
    """The server shows this limit only in the consumers that it makes, so one is made and deleted."""
    stream, name = Stream(link, link.names.stream("JOURNAL")), secrets.token_hex(8)
    try:
        made = await stream.put_consumer({"name": name, "ack_policy": "none", "deliver_policy": "new"})
        await call(link, f"CONSUMER.DELETE.{stream.name}.{name}")
    except Rejected:
        return  # Nodes that start together can use up a small allowance of consumers, and the others have looked.
    if 0 < (allowed := made["config"].get("max_batch", 0)) < _LARGEST_BATCH:
        raise SetupError(
            f"The server's max_request_batch is {allowed}, but up to {_LARGEST_BATCH} messages are read at once. "
            "Raise it in jetstream.limits."
        )
