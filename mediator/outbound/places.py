"""Bounds on the posts that are under way, so that endpoints which hang hold up no others and hold little memory."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

_LARGE_BYTES = 16 * 1024
_LARGE_PLACES = 48
# Large posts to failing endpoints have places of their own, and are never cancelled to make room.
_LARGE_PLACES_FOR_FAILING = 16
_GIVE_WAY_SECONDS = 1.0


class Places:
    """A post needs a *place* while it runs. When those for large posts are all taken, the oldest post is cancelled."""

    def __init__(self, posts_at_once: int) -> None:
        self._for_failing = posts_at_once // 3
        self._failing = self._large_and_failing = 0
        # When each other large post began, oldest first.
        self._large: dict[anyio.CancelScope, float] = {}

    def has_one(self, size: int, *, failing: bool) -> bool:
        if failing:
            has_large = size <= _LARGE_BYTES or self._large_and_failing < _LARGE_PLACES_FOR_FAILING
            return has_large and self._failing < self._for_failing
        if size <= _LARGE_BYTES or len(self._large) < _LARGE_PLACES:
            return True
        return time.monotonic() - next(iter(self._large.values())) > _GIVE_WAY_SECONDS

    @contextmanager
    def taken(self, size: int, *, failing: bool) -> Iterator[None]:
        """Enter it only if `has_one`. The block is cancelled if it has to give way."""
        large = size > _LARGE_BYTES
        with anyio.CancelScope() as scope:
            if large and not failing:
                if len(self._large) >= _LARGE_PLACES:
                    oldest = next(iter(self._large))
                    del self._large[oldest]
                    oldest.cancel()
                self._large[scope] = time.monotonic()
            self._failing += failing
            self._large_and_failing += large and failing
            try:
                yield
            finally:
                self._failing -= failing
                self._large_and_failing -= large and failing
                self._large.pop(scope, None)
