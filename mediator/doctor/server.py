"""Checks of the NATS server and of the user that signs in to it."""

from contextlib import suppress

from yarl import URL

from bridge.errors import Fault, SetupError, StoreError, Unavailable
from bridge.link.connection import Link
from bridge.link.options import without_credentials
from bridge.setup.permission_audit import missing_permissions
from bridge.setup.permissions import USER_INFO
from bridge.setup.probes import check_subscriptions
from bridge.setup.server_checks import check_holder, check_payload, check_version
from mediator.config.settings import Settings
from mediator.config.types import size
from mediator.doctor.documents import get_json
from mediator.doctor.findings import Finding, refusal
from mediator.net.http import NoAnswer
from mediator.runtime.store_setup import payload_for_replies

_GRANT = "Give the user what `mediator provision --permissions` prints."
_SHOWN = 4


async def connection(link: Link, settings: Settings) -> Finding:
    try:
        await check_subscriptions(link)
    except StoreError as error:
        return refusal("connection", error, "Allow the account more connections.")
    where = ", ".join(map(without_credentials, settings.nats_url)) or "the embedded server"
    return Finding("connection", "ok", f"Signed in to {where}.")


async def version(link: Link, replicas: int) -> Finding:
    try:
        check_version(link, replicated=replicas > 1)
        # Other checks tell of a store that is not made yet, or that does not answer.
        with suppress(Fault, Unavailable):
            await check_holder(link)
    except SetupError as error:
        return refusal("version", error, "Upgrade nats-server.")
    return Finding("version", "ok", f"nats-server {'.'.join(map(str, link.server_version))}.")


async def permissions(link: Link) -> Finding:
    try:
        missing = await missing_permissions(link)
    except StoreError:
        return Finding(
            "permissions", "unknown", f"The server does not answer {USER_INFO} for this user.", _GRANT
        )
    if not missing:
        return Finding("permissions", "ok", "The user has all that a node needs.")
    more = f", and {len(missing) - _SHOWN} more" if len(missing) > _SHOWN else ""
    return Finding("permissions", "failure", f"The user lacks: {', '.join(missing[:_SHOWN])}{more}.", _GRANT)


def payload(link: Link, settings: Settings) -> Finding:
    try:
        check_payload(link, settings.limits)
    except SetupError as error:
        return refusal("max_payload", error, "Raise max_payload.")
    allowed, wanted = link.client.max_payload, payload_for_replies(settings)
    if allowed < wanted:
        return Finding(
            "max_payload",
            "warning",
            f"{size(allowed)} stores every message, but the NATS transport cannot deliver the largest.",
            f"If agents collect mail over NATS, raise max_payload to {wanted}.",
        )
    return Finding("max_payload", "ok", f"{size(allowed)}.")


async def fsync(settings: Settings, monitor: str | None) -> Finding:
    if not settings.nats_url:
        return Finding("fsync", "ok", "The embedded server syncs every write.")
    usual = URL.build(scheme="http", host=URL(settings.nats_url[0]).host or "", port=8222)
    fix = f"Pass the server's monitoring URL, as in `mediator doctor --monitor {usual}`."
    if monitor is None:
        return Finding("fsync", "unknown", "A client cannot see whether the server syncs every write.", fix)
    try:
        config = (await get_json(monitor.rstrip("/").removesuffix("/varz") + "/varz"))["jetstream"]["config"]
        always, seconds = config.get("sync_always"), config["sync_interval"] / 1e9
    except (NoAnswer, ValueError, KeyError, TypeError):
        return Finding("fsync", "unknown", "The monitoring URL does not show JetStream's settings.", fix)
    if always:
        return Finding("fsync", "ok", "The server syncs every write.")
    return Finding(
        "fsync",
        "warning",
        f"The server syncs every {seconds:g} s, and a power failure can lose mail accepted since.",
        "Set `sync_interval: always` in the jetstream block of every server.",
    )
