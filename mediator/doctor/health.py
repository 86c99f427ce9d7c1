"""Checks of a store that is in use: its writes, its losses, its time and its replicas."""

from datetime import UTC, datetime
from itertools import groupby

from bridge.books.checkpoint import read_losses
from bridge.books.replica_health import unwell_replicas
from bridge.errors import Denied, Fault
from bridge.link.clock import SKEW_SECONDS
from bridge.link.connection import Link
from bridge.link.starting import patiently
from bridge.link.timekeeping import set_clock
from bridge.lookout import Lookout
from bridge.mail.writes import check_writes
from mediator.doctor.findings import Finding, refusal

# As long as the alert MediatorLostMail fires.
RECENT_LOSS_SECONDS = 86_400
_REPLICA_FIXES = {
    "offline": "Start the server that is offline, or mend its routes.",
    "behind": "If a server stays behind, look at its disk and its log.",
    "short": "Replace a short server's copies: see 'A replica is offline, behind or short' in the runbook.",
}


async def writes(link: Link) -> Finding:
    try:
        await check_writes(link)
    except Denied:
        return Finding("writes", "unknown", "This user may not ask.", "Mend the permissions.")
    except Fault as error:
        return refusal("writes", error, "Look at the NATS server's log.")
    return Finding("writes", "ok", "The streams take writes.")


async def clock(link: Link) -> Finding:
    await set_clock(link)
    if doubt := link.clock.doubt:
        detail, fix = (
            f"Expiry is paused: {doubt}.",
            "Correct that clock. If it is right, the nodes believe it within a day.",
        )
        if link.clock.far_behind:
            detail = f"Mail is refused, and expiry is paused: {doubt}."
            fix = "Correct that clock. If it is right, run `mediator provision` to accept its time."
        return Finding("clock", "failure", detail, fix)
    if abs(skew := link.clock.skew) <= SKEW_SECONDS:
        return Finding("clock", "ok", "This machine and the NATS server agree on the time.")
    detail = f"This machine is {abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} the NATS server."
    return Finding("clock", "warning", detail, "Correct the wrong clock. Mail expires by the server's.")


async def troubles(link: Link) -> list[Finding]:
    found = [
        Finding("troubles", "failure" if trouble.is_grave else "warning", trouble.detail, trouble.fix)
        for trouble in await Lookout(link).ask_all()
    ]
    return found or [Finding("troubles", "ok", "No store is filling, and no running node reports a trouble.")]


async def losses(link: Link) -> Finding:
    lost = await read_losses(link)
    if not lost.latest:
        return Finding("losses", "ok", "The nodes have found nothing missing.")
    detail = (
        f"Vanished from the store: {lost.messages} messages, {lost.registry_records} records of accounts. "
        f"Last found {datetime.fromtimestamp(lost.latest, UTC):%Y-%m-%d %H:%M} UTC."
    )
    if abs(link.clock.now() - lost.latest) > RECENT_LOSS_SECONDS:
        return Finding("losses", "ok", detail)
    fix = (
        "Check the NATS servers' disks and logs. The delivery log names the mailboxes. This fails for a day."
    )
    return Finding("losses", "failure", detail, fix)


async def copies(link: Link) -> Finding:
    if not (unwell := await patiently(lambda: unwell_replicas(link))):
        return Finding("copies", "ok", "No replica is offline, behind or short.")
    detail = " ".join(
        f"{server} is {trouble} in {', '.join(replica.stream for replica in replicas)}."
        for (server, trouble), replicas in groupby(unwell, lambda replica: (replica.server, replica.trouble))
    )
    troubles = sorted({replica.trouble for replica in unwell})
    fix = " ".join(_REPLICA_FIXES[trouble] for trouble in troubles)
    return Finding("copies", "failure" if "short" in troubles else "warning", detail, fix)
