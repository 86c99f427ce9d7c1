"""Under load, requests are answered in *cohorts*: all of one are opened, then all are handled, then all are written.

The processor then still has each step's code at hand, and a cohort's requests to NATS leave in one write. A cohort
waits for no timer, but only while the event loop keeps bringing more requests.
"""

import asyncio

# With so many, a cohort waits no longer.
LARGEST = 16
# Rounds of the event loop that brought no request. One needs two to get here from its socket.
_QUIET_ROUNDS = 3


class Cohorts:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._forming: list[asyncio.Future[None]] = []

    def join(self) -> asyncio.Future[None]:
        """Done when the cohort sets out."""
        if not self._forming:
            self._loop.call_soon(self._set_out_if_complete, 0, 0)
        self._forming.append(member := self._loop.create_future())
        return member

    def _set_out_if_complete(self, size_before: int, quiet_rounds: int) -> None:
        size = len(self._forming)
        quiet_rounds = quiet_rounds + 1 if size == size_before else 0
        if size < LARGEST and quiet_rounds < _QUIET_ROUNDS:
            self._loop.call_soon(self._set_out_if_complete, size, quiet_rounds)
            return
        cohort, self._forming = self._forming, []
        for member in cohort:
            if not member.cancelled():
                member.set_result(None)
