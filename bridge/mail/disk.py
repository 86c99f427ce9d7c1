"""Refusing mail before it fills the embedded server's disk. Acks, the log and compaction all have to write."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from bridge.errors import StoreFull

_WORKING_BYTES = 128 * 1024 * 1024
_READING_SECONDS = 0.1


def working_room(disk_bytes: int) -> int:
    """How much of a disk of this size mail must leave free."""
    return min(_WORKING_BYTES, disk_bytes // 8)


class Disk:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._under_way = 0
        # What this process may still write before it asks the disk again, and until when.
        self._allowance, self._allowed_until = 0, 0.0

    def claim(self, size: int) -> None:
        """Raises StoreFull unless the working room is left after this write and all that are under way."""
        if self._folder and (size > self._allowance or time.monotonic() > self._allowed_until):
            # If the disk cannot be asked, the write itself will show what is wrong.
            with suppress(OSError):
                disk = shutil.disk_usage(self._folder)
                room = disk.free - self._under_way - working_room(disk.total)
                # Only a part of the free room is used before the disk is asked again, since other workers write too.
                self._allowance, self._allowed_until = room // 16, time.monotonic() + _READING_SECONDS
                if size > room:
                    raise StoreFull("the disk of DATA_DIR is full")
        self._allowance -= size
        self._under_way += size

    def release(self, size: int) -> None:
        """Ends a claim, once the write is on the disk or has failed."""
        self._under_way -= size
