"""Files that hold a piece of the embedded server's disk, and give it back when something else has filled the rest."""

import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from bridge.mail.disk import working_room

_PIECE_BYTES = 1024 * 1024
_LEAST_BYTES = 4 * _PIECE_BYTES
# With less than this free, the disk counts as full.
_FULL_BYTES = _PIECE_BYTES // 2
_MEASURE_SECONDS = 5.0
_LONGEST_PAUSE_SECONDS = 30.0


def _allocate(path: Path) -> None:
    with path.open("wb") as file:
        if sys.platform == "linux":
            os.posix_fallocate(file.fileno(), 0, _PIECE_BYTES)
        else:
            file.write(os.urandom(_PIECE_BYTES))


class SpareRoom:
    def __init__(self, store_folder: Path) -> None:
        self._store_folder = store_folder
        self._folder = store_folder / "spare"
        self._measured_at = self._released_at = float("-inf")
        self._pause = 0.0

    def _pieces(self) -> list[Path]:
        return list(self._folder.glob("*"))

    def is_disk_full(self) -> bool:
        with suppress(OSError):
            return shutil.disk_usage(self._store_folder).free < _FULL_BYTES
        return False

    def release(self) -> bool:
        """Frees a part, if any is left and its time has come.

        Whatever filled the disk may still be writing, and would take all that is freed. So each release frees a
        quarter of what is held, and the pauses between releases grow.
        """
        waited = time.monotonic() - self._released_at
        if waited < self._pause or not (pieces := self._pieces()):
            return False
        self._released_at = time.monotonic()
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS) if waited < self._pause + 1 else 1.0
        with suppress(OSError):
            for piece in pieces[: len(pieces) // 4 + 1]:
                piece.unlink()
        return True

    @property
    def needs_adjusting(self) -> bool:
        return time.monotonic() - self._measured_at >= _MEASURE_SECONDS

    def adjust(self) -> None:
        """Holds enough to log the collection of all mail, as far as that leaves mail its room. It blocks."""
        self._measured_at = time.monotonic()
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            disk, pieces = shutil.disk_usage(self._store_folder), self._pieces()
            room = working_room(disk.total)
            # The log of a small message takes a few times its size.
            wanted = min(room, _LEAST_BYTES + 4 * self._mail_bytes()) // _PIECE_BYTES
            for piece in pieces[2 * wanted :]:
                piece.unlink()
            for _ in range(min(wanted - len(pieces), (disk.free - room // 2) // _PIECE_BYTES)):
                _allocate(self._folder / os.urandom(8).hex())

    def _mail_bytes(self) -> int:
        blocks = self._store_folder.glob("jetstream/*/streams/*_MAIL_*/msgs/*.blk")
        return sum(block.stat().st_size for block in blocks)
