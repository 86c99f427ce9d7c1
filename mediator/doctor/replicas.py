"""The check of each server's copies of the streams."""

from itertools import groupby

from bridge.books.replica_health import unwell_replicas
from bridge.link.connection import Link
from bridge.link.starting import patiently
from mediator.doctor.findings import Finding

_FIXES = {
    "offline": "Start the server that is offline, or mend its routes.",
    "behind": "If a server stays behind, look at its disk and its log.",
    "short": "Replace a short server's copies: see 'A replica is offline, behind or short' in the runbook.",
}


async def copies(link: Link) -> Finding:
    if not (unwell := await patiently(lambda: unwell_replicas(link))):
        return Finding("copies", "ok", "No replica is offline, behind or short.")
    detail = " ".join(
        f"{server} is {trouble} in {', '.join(replica.stream for replica in replicas)}."
        for (server, trouble), replicas in groupby(unwell, lambda replica: (replica.server, replica.trouble))
    )
    troubles = sorted({replica.trouble for replica in unwell})
    fix = " ".join(_FIXES[trouble] for trouble in troubles)
    return Finding("copies", "failure" if "short" in troubles else "warning", detail, fix)
