"""Making the streams, and keeping their limits in step with the settings without destroying mail."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

from bridge.errors import Conflict, Rejected, SetupError, StoreError
from bridge.limits import Limits, retention_of
from bridge.link.connection import Link
from bridge.link.streams import NO_PEERS, NO_TIER, STREAM_NOT_FOUND, Stream, call
from bridge.link.timekeeping import set_clock
from bridge.names import SHARDS
from bridge.records import StoreKeys
from bridge.setup.formats import refuse_beside_old_nodes
from bridge.setup.manifest import FORMAT, Manifest, check_keys, read_manifest, write_first_manifest
from bridge.setup.server_checks import (
    account_tier,
    check_batch_size,
    check_consumer_count,
    check_holder,
    check_payload,
    check_version,
    in_cluster,
)
from bridge.setup.stream_admin import NOT_CLUSTERED, current_config, write_stream
from bridge.setup.stream_plan import Config, Wanted, check_stream, lower_limits, state_stream, wanted_streams

log = logging.getLogger(__name__)

CLUSTER_REPLICAS = 3


@dataclass(frozen=True, slots=True)
class Tightening:
    stream: str
    setting: str


@dataclass(frozen=True, slots=True)
class Provisioned:
    manifest: Manifest
    replicas: int
    # The settings' limits, but the store's own wherever those are higher.
    limits: Limits


async def stands_on_cluster(link: Link) -> bool:
    """Whether the store's server is one of several. A lone leaf node names a cluster too, after itself."""
    cluster = (await call(link, f"STREAM.INFO.{link.names.stream('STATE')}")).get("cluster") or {}
    return cluster.get("name", "") not in ("", cluster.get("leader"))


async def _replicas(link: Link) -> int:
    """Makes the first stream if need be, and so learns whether this is a cluster."""
    config, asked = state_stream(link.names).config, link.options.replicas
    if (current := await current_config(link, config["name"])) is None:
        await _write_with_replicas(link, "CREATE", config)
    elif not asked and current["num_replicas"] == 1 and await stands_on_cluster(link):
        # It was restored from a single server's snapshot.
        check_version(link, replicated=True)
        await _write_with_replicas(link, "UPDATE", current)
    existing: int = (await Stream(link, config["name"]).config())["num_replicas"]
    return max(existing, asked or 1)


async def _write_with_replicas(link: Link, verb: str, config: Config) -> None:
    asked = link.options.replicas
    try:
        await write_stream(link, verb, config | {"num_replicas": asked or CLUSTER_REPLICAS})
    except Rejected as error:
        if error.code == NO_PEERS:
            # Only a cluster says so. If it is too old, waiting for its peers is of no use.
            check_version(link, replicated=asked != 1)
        single = error.code == NOT_CLUSTERED or (error.code == NO_TIER and not in_cluster(link))
        if asked or not single:
            if error.code == NO_TIER:
                await account_tier(link, asked or CLUSTER_REPLICAS)  # Its refusal names the tiers.
            raise
        return await write_stream(link, verb, config | {"num_replicas": 1})
    try:
        check_version(link, replicated=asked != 1)
        return await check_holder(link)
    except SetupError:
        # Left behind, it would fix the number of replicas of a store that was never made.
        if verb == "CREATE":
            with suppress(StoreError):
                await call(link, f"STREAM.DELETE.{config['name']}")
        raise


async def tightenings(link: Link, limits: Limits) -> list[Tightening]:
    """The limits that the settings would lower. Raises if a stream is unsafe."""
    found = []
    for wanted in wanted_streams(link.names, limits):
        if current := await current_config(link, wanted.config["name"]):
            check_stream(wanted, current)
            found += [
                Tightening(current["name"], wanted.settings[key]) for key in lower_limits(wanted, current)
            ]
    return found


async def lost_streams(link: Link, limits: Limits) -> list[str]:
    """The streams that are missing from a store which has been in use, and that its format has."""
    if not await _has_been_used(link):
        return []
    manifest = await read_manifest(link)
    had = manifest.format if manifest else FORMAT
    names = [
        wanted.config["name"] for wanted in wanted_streams(link.names, limits) if wanted.since_format <= had
    ]
    return [name for name in names if await current_config(link, name) is None]


async def _holds(link: Link, role: str, subject: str) -> bool:
    stream = Stream(link, link.names.stream(role))
    return bool(await current_config(link, stream.name) and await stream.next(link.names.subject(subject), 1))


async def has_accounts(link: Link) -> bool:
    return await _holds(link, "REGISTRY", "registry.account.*")


async def _has_been_used(link: Link) -> bool:
    # Neither record is written before every stream has been made.
    return await _holds(link, "STATE", "state.books") or await _holds(link, "REGISTRY", "registry.>")


async def provision(
    link: Link, keys: StoreKeys, limits: Limits, *, tighten: bool = False, replace_lost: bool = False
) -> Provisioned:
    """Makes what is missing and raises limits. Only with `tighten` does it lower any."""
    check_version(link, replicated=False)
    check_payload(link, limits)
    manifest = await check_keys(link, keys)
    await refuse_beside_old_nodes(link, manifest)
    if not replace_lost and (lost := await lost_streams(link, limits)):
        # Worth waiting for: a restore may be under way, or a server still loading.
        raise Rejected(
            STREAM_NOT_FOUND,
            f"the store has lost {', '.join(lost)}. Restore it, or run `mediator provision` to go on without",
        )
    lowered = await tightenings(link, limits)
    replicas = await _replicas(link)
    check_version(link, replicated=replicas > 1)
    await check_consumer_count(link, replicas)
    await set_clock(link, "STATE")
    manifest = manifest or await _claim(link, keys)
    # Lower limits go first, since the others may need the storage that they release.
    shrinking = {tightening.stream for tightening in lowered}
    streams = sorted(wanted_streams(link.names, limits), key=lambda one: one.config["name"] not in shrinking)
    configs = {one.config["name"]: await _ensure(link, one, replicas, tighten=tighten) for one in streams}
    most = max(config["num_replicas"] for config in configs.values())
    check_version(link, replicated=most > 1)
    await check_holder(link)
    await check_batch_size(link)
    if lowered and not tighten:
        log.warning(
            "%s: lower than the limit that the store has, which stays in force. To lower it, run `mediator provision`",
            ", ".join(sorted({tightening.setting for tightening in lowered})),
        )
        limits = _at_least(
            limits, *(configs[link.names.stream(role)] for role in ("MAIL_0", "REGISTRY", "EVENTS"))
        )
    return Provisioned(manifest, most, limits)


def _at_least(limits: Limits, mail: Config, registry: Config, events: Config) -> Limits:
    retention = retention_of(mail)
    return replace(
        limits,
        retention_seconds=max(limits.retention_seconds, 0 if retention == float("inf") else retention),
        store_bytes=max(limits.store_bytes, mail["max_bytes"] * SHARDS),
        registry_bytes=max(limits.registry_bytes, registry["max_bytes"]),
        events_bytes=max(limits.events_bytes, events["max_bytes"]),
        events_seconds=max(limits.events_seconds, events["max_age"] / 10**9),
    )


async def _claim(link: Link, keys: StoreKeys) -> Manifest:
    try:
        return await write_first_manifest(link, keys, is_empty=not await has_accounts(link))
    except Conflict:
        if theirs := await check_keys(link, keys):
            return theirs
        raise


async def _ensure(link: Link, wanted: Wanted, replicas: int, *, tighten: bool) -> Config:
    name = wanted.config["name"]
    if (current := await current_config(link, name)) is None:
        await write_stream(link, "CREATE", wanted.config | {"num_replicas": replicas})
        current = await Stream(link, name).config()
    kept = [] if tighten else lower_limits(wanted, current)
    changes = {
        key: wanted.config[key]
        for key in wanted.settings
        if key not in kept and wanted.config[key] != current[key]
    }
    if "max_age" in changes:
        changes["duplicate_window"] = wanted.config["duplicate_window"]
        changes["metadata"] = current.get("metadata", {}) | wanted.config.get("metadata", {})
    if 0 < current["max_msg_size"] < wanted.config.get("max_msg_size", 0):
        changes["max_msg_size"] = wanted.config["max_msg_size"]
    if current["num_replicas"] < replicas:
        changes["num_replicas"] = replicas
    if changes:
        await write_stream(link, "UPDATE", current | changes)
    return current | changes
