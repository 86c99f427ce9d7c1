"""One fault run, from an empty store to its summary."""

import logging
import random
import re
import statistics
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass

from support.jetstream import events, mail_streams
from support.waiting import eventually

from .history import History, check_log, check_losses, check_mail
from .kinds import KINDS, SCENES, stop_nats
from .traffic import Traffic
from .wallets import PATIENCE_SECONDS

log = logging.getLogger(__name__)

# The errors that a node should log in each scene.
DUE_ERRORS = {
    "cluster": "is short, and has stepped down",
    "disk": "is full|takes no writes|no space left|input/output error",
    "damage": "lost|damage",
}


@dataclass(frozen=True)
class Plan:
    seed: int
    seconds: float
    scene: str = "cluster"
    # None for all of the scene's.
    kinds: tuple | None = None
    # Every fault is held for its least time.
    brief: bool = False
    # Ends with one stop of all NATS servers that lasts this long.
    outage_seconds: float = 0
    # How many publishes each link acknowledges and loses, to show that the checks notice.
    dropped_publishes: int = 0


def _schedule(plan, chance):
    """Every kind once in each round. The first round is always finished."""
    deadline, first = time.monotonic() + plan.seconds, True
    kinds = SCENES[plan.scene][1] if plan.kinds is None else plan.kinds
    while kinds and (first or time.monotonic() < deadline):
        for kind in chance.sample(kinds, len(kinds)):
            if first or time.monotonic() < deadline:
                yield kind, KINDS[kind][0] if plan.brief else chance.uniform(*KINDS[kind])
        first = False
    time.sleep(max(0, deadline - time.monotonic()))
    if plan.outage_seconds:
        yield stop_nats, plan.outage_seconds


def _comes_true(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return result


def _serves(system, probe):
    """Whether each node is ready, accepts mail and delivers it."""
    return all(
        node.process.poll() is None
        and node.is_ready()
        and probe.send(probe, node=node, tries=1)
        and (batch := probe.fetch(50, node)) is not None
        and probe.ack(batch)
        for node in system.nodes
    )


def _inflict(plan, system, traffic):
    """Returns the seconds that service took to resume after each fault, and the fault after which it did not."""
    chance, resumed = random.Random(plan.seed), defaultdict(list)
    for kind, seconds in _schedule(plan, chance):
        log.info("%s for %.1f s", kind.__name__, seconds)
        with kind(system, traffic, chance):
            time.sleep(seconds)
        undone = time.monotonic()
        if not _comes_true(lambda: _serves(system, traffic.probe)):
            return resumed, [kind.__name__]
        resumed[kind.__name__].append(time.monotonic() - undone)
    return resumed, []


def _settle(plan, system, traffic, history):
    """Collects all mail but the dormant wallet's, and waits for the log to account for it."""
    # A wallet that sees no counts would wait in vain for mail that was lost on purpose.
    passive = (
        traffic.passive if plan.scene in ("cluster", "disk") and not plan.dropped_publishes else traffic.live
    )
    stalled = [wallet.name for wallet in passive if not _comes_true(wallet.has_all)]
    traffic.stop_collecting()
    for wallet in (*traffic.polling, *traffic.live, traffic.implicit, traffic.probe):
        wallet.drain()
    (batch,) = eventually(lambda: (found := traffic.dormant.fetch(1000)) is not None and [found], 90)
    url, waiting = system.nats_url, {item.id for item in batch}
    findings = check_mail(history) | {"stalled": stalled}

    def losses_are_logged():
        findings.update(found := check_losses(history, events(url), waiting))
        return not any(found.values())

    def log_adds_up():
        ever_stored = sum(stream["state"]["last_seq"] for stream in mail_streams(url))
        findings.update(found := check_log(history, events(url), waiting, ever_stored))
        return not any(found.values())

    if plan.scene == "damage":
        # A block holds deletions as well as mail, so damage takes some mail and brings other mail back.
        del findings["lost"], findings["returned_after_ack"]
        _comes_true(losses_are_logged)
    elif findings["lost"]:
        log_adds_up()  # It never will, so there is no use in waiting.
    else:
        _comes_true(log_adds_up)
    return findings


def run(plan, folder):
    with ExitStack() as cleanup:
        system, history = SCENES[plan.scene][0](folder, cleanup), History()
        for links in system.links.values():
            for link in links:
                link.drop("mediator.mail.*", limit=plan.dropped_publishes, acknowledge=True)
        traffic, began = Traffic(system, history, plan.seed, cleanup), time.monotonic()
        resumed, stuck = _inflict(plan, system, traffic)
        traffic.stop_sending()
        seconds = time.monotonic() - began
        findings = {"did_not_resume": stuck}
        if not stuck:
            findings |= _settle(plan, system, traffic, history)
        findings["node_errors"] = [
            line
            for node in system.nodes
            for line in node.log.splitlines()
            if "ERROR" in line.upper().split()[:4]
            if plan.scene not in DUE_ERRORS or not re.search(DUE_ERRORS[plan.scene], line)
        ]
    return _summary(plan, seconds, history, resumed, findings)


def _summary(plan, seconds, history, resumed, findings):
    ids, labels = ({getattr(r, name) for r in history.receipts} for name in ("id", "label"))
    return {
        "passed": not any(findings.values()),
        "scene": plan.scene,
        "seed": plan.seed,
        "seconds": round(seconds),
        "sent": len(history.sends),
        "accepted": len(history.accepted),
        "delivered": len(labels),
        "never_delivered": len(check_mail(history)["lost"]),
        "delivered_again": len(history.receipts) - len(ids),
        "retries_stored_twice": len(ids) - len(labels),
        "answers": dict(Counter(history.answers).most_common()),
        "replays": dict(sorted(Counter(history.replays).items())),
        "intercepted": len(history.intercepted),
        "faults": {
            name: {
                "count": len(times),
                "resumed_median_seconds": round(statistics.median(times), 1),
                "resumed_max_seconds": round(max(times), 1),
            }
            for name, times in sorted(resumed.items())
        },
        "violations": {name: len(found) for name, found in findings.items()},
        "examples": {name: found[:5] for name, found in findings.items() if found},
    }
