"""The memory that large envelopes take while they arrive."""

from mediator.protocols.shares import SMALL_BYTES, Share

BUDGET_BYTES = 256 * 2**20


class Budget:
    def __init__(self, *, limited: bool) -> None:
        self._used = 0
        self._per_client = BUDGET_BYTES // 2 if limited else BUDGET_BYTES

    def resize(self, share: Share, before: int, after: int) -> bool:
        """Notes that an envelope has grown or gone. Returns whether it may be kept."""
        change = after * (after > SMALL_BYTES) - before * (before > SMALL_BYTES)
        self._used += change
        share.held_bytes += change
        return after <= SMALL_BYTES or (self._used <= BUDGET_BYTES and share.held_bytes <= self._per_client)
