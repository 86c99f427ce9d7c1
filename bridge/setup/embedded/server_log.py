"""The embedded server's log. It comes through a pipe, since a server on a full disk could not write it to a file."""

import os
import re
from contextlib import suppress
from pathlib import Path

_FILE_BYTES = 4 * 1024 * 1024
# How nats-server says that a stream, or all of JetStream, stays unusable until it restarts.
_STOPPED_WRITING = re.compile(
    rb"critical write error|will be DISABLED|no space left on device|quota exceeded", re.IGNORECASE
)


class ServerLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tells_of_failed_write = False
        self.reading_end, self.writing_end = os.pipe()
        os.set_blocking(self.reading_end, False)

    def read(self) -> None:
        """Takes what the server has written so far."""
        with suppress(BlockingIOError):
            lines = os.read(self.reading_end, 1024 * 1024)
            self.tells_of_failed_write |= _STOPPED_WRITING.search(lines) is not None
            with suppress(OSError), self.path.open("ab") as file:
                file.write(lines)
                if file.tell() > _FILE_BYTES:
                    self.path.replace(f"{self.path}.1")

    def close(self) -> None:
        self.read()
        os.close(self.reading_end)
        os.close(self.writing_end)
