"""One timer for the time limits of many requests. `asyncio.timeout` would set and cancel one for each."""

import asyncio
import time
from typing import Any


class Deadline:
    """A block under it raises TimeoutError once it has taken `seconds`. A task enters only one such block at a time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        # Finding it for each request would take a system call.
        self._loop = asyncio.get_running_loop()
        # Oldest first, so the one timer waits for the first entry.
        self._due: dict[Any, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> None:
        self._due[asyncio.current_task(self._loop)] = time.monotonic() + self._seconds
        if self._timer is None:
            self._cancel_overdue()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        task: Any = asyncio.current_task(self._loop)
        overdue = self._due.pop(task, None) is None
        # If someone else has cancelled the task too, the cancellation goes on and is not turned into a timeout.
        if overdue and not task.uncancel() and kind is asyncio.CancelledError:
            raise TimeoutError from error

    def _cancel_overdue(self) -> None:
        self._timer, now = None, time.monotonic()
        for task, due in list(self._due.items()):
            if due > now:
                self._timer = self._loop.call_later(due - now, self._cancel_overdue)
                return
            del self._due[task]
            task.cancel()
