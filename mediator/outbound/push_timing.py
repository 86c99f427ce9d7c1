"""When a phone may be woken. Times are seconds since the epoch, by the NATS server's clock."""

from cachetools import TTLCache

from bridge import timing
from bridge.log.last_attempts import PushAttempt
from mediator.net.backoff import Backoff

# Mail that comes this soon after a push gets none of its own, unless the wallet has collected in between.
BURST_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 3600.0
# A wallet that polls counts as collecting until its next poll is this late. Slower polling than the longest
# interval does not count, since a push would be quicker.
_LATE_SECONDS = 0.6
_LONGEST_INTERVAL_SECONDS = 6.0
_REMEMBERED_WALLETS = 200_000


class Collectors:
    """The wallets that have made a pickup request lately."""

    def __init__(self) -> None:
        # The time of the last request, and the longest interval in the present run of requests.
        self._heard: TTLCache[str, tuple[float, float]] = TTLCache(
            _REMEMBERED_WALLETS, _LONGEST_INTERVAL_SECONDS + _LATE_SECONDS
        )

    def heard(self, mailbox: str, now: float) -> None:
        last, interval = self._heard.get(mailbox, (now, 0.0))
        self._heard[mailbox] = (now, min(max(interval, now - last), _LONGEST_INTERVAL_SECONDS))

    def forget(self, mailbox: str) -> None:
        self._heard.pop(mailbox, None)

    def away_at(self, mailbox: str, accepted: float, *, live: bool) -> float:
        """From when the wallet counts as away, if a message accepted at that time is still unconfirmed."""
        last, interval = self._heard.get(mailbox, (0.0, 0.0))
        if live:
            return max(accepted + timing.AWAY_SECONDS, last + _LATE_SECONDS)
        return last + interval + _LATE_SECONDS


def is_covered(accepted: float, last: PushAttempt, *, collected: bool) -> bool:
    """Whether the last push has told of a message accepted at that time."""
    return accepted <= last.pushed_at + (0 if collected else BURST_SECONDS)


def pause_ends(last: PushAttempt, least_pause: float, *, collected: bool) -> float:
    """The pause doubles while the wallet collects nothing, so that a stranger's mail rings ever more rarely."""
    pauses = Backoff(least_pause, max(least_pause, LONGEST_PAUSE_SECONDS))
    return last.pushed_at + pauses.usual(1 if collected else last.in_a_row)
