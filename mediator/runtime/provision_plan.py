"""Bringing the store in line with the settings, where that takes an operator's consent."""

import logging
from dataclasses import dataclass
from functools import partial

from bridge.errors import SetupError
from bridge.link.connection import Link
from bridge.link.starting import patiently
from bridge.link.timekeeping import accept_time, set_clock
from bridge.setup.formats import refuse_beside_old_nodes
from bridge.setup.manifest import check_keys
from bridge.setup.provisioning import lost_streams, tightenings
from bridge.setup.server_checks import check_payload, check_version
from bridge.setup.tightening import Excess, check_registry_fits, excess, intake_closed, purge_excess
from bridge.store import Store
from mediator.config.settings import Settings
from mediator.keys.key_file import Keys
from mediator.runtime.known_store import displaced_store, note_store
from mediator.runtime.store_setup import keys_for, open_store

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Plan:
    keys: Keys
    # Streams that would be made anew, and the settings that are below the store's limits.
    lost: list[str]
    lowered: list[str]
    excess: Excess
    # Why the store would be an empty one in the place of another, if it would.
    displaced: str | None
    # Whether the servers' time would replace a later one in the store's records.
    sets_time_back: bool

    @property
    def needs_consent(self) -> bool:
        return bool(self.lost or self.lowered or self.displaced or self.sets_time_back)


def _as_it_is(settings: Settings, link: Link, keys: Keys) -> Store:
    """For listing and purging only, which depend on neither the store's id nor the replicas."""
    return Store(link, keys.store, settings.limits, "", 1)


async def make_plan(settings: Settings, link: Link) -> Plan:
    limits = settings.limits
    check_version(link, replicated=False)
    check_payload(link, limits)
    displaced = await patiently(lambda: displaced_store(settings, link))
    keys = await keys_for(settings, link)
    manifest = await patiently(lambda: check_keys(link, keys.store))
    await patiently(lambda: refuse_beside_old_nodes(link, manifest))
    if manifest:
        await patiently(lambda: set_clock(link, "STATE"))
    lost = await patiently(lambda: lost_streams(link, limits))
    lowered = sorted({found.setting for found in await patiently(lambda: tightenings(link, limits))})
    if lowered and link.clock.doubt:
        raise SetupError(f"No limit is lowered while {link.clock.doubt}. See `mediator doctor`.")
    if link.clock.far_behind:
        log.warning("%s. Going ahead accepts that clock as right", link.clock.doubt)
    store = _as_it_is(settings, link, keys)
    if "REGISTRY_MAX_BYTES" in lowered:
        await check_registry_fits(store)
    return Plan(
        keys,
        lost,
        lowered,
        await patiently(lambda: excess(store)) if lowered else Excess([], [], 0),
        displaced,
        bool(link.clock.far_behind),
    )


async def apply_plan(settings: Settings, link: Link, plan: Plan, agreed: Excess | None) -> tuple[int, int]:
    """Without `agreed`, whatever exceeds the limits goes. Returns how many messages did, and the replicas."""
    removed, reopen = 0, partial(open_store, settings, link, plan.keys, replace_lost=bool(plan.lost))
    if plan.sets_time_back:
        await patiently(lambda: accept_time(link))
    if not plan.lowered:
        opened = await reopen()
    else:
        store = _as_it_is(settings, link, plan.keys)
        async with store.running(), intake_closed(store):
            if "REGISTRY_MAX_BYTES" in plan.lowered:
                await check_registry_fits(store)
            removed = await purge_excess(store, agreed)
            opened = await reopen(tighten=True)
    if plan.displaced:
        note_store(settings, opened.id)
    return removed, opened.replicas
