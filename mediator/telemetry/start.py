"""Turning telemetry on, if the environment asks for it."""

from contextlib import AbstractAsyncContextManager, nullcontext

from bridge.store import Store
from mediator.telemetry.environment import Plan
from mediator.telemetry.instruments import Instruments


def telemetry(plan: Plan | None, store: Store) -> AbstractAsyncContextManager[Instruments]:
    if plan is None:
        return nullcontext(Instruments())
    # Imported here, so that a mediator which exports nothing never loads the SDK.
    from mediator.telemetry.exporting import exporting

    return exporting(plan, store)
