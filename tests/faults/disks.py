"""A small file system in a file, which can be filled or lose power, and ways to damage a stream's files."""

import fcntl
import os
import shutil
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

_EXT4_IOC_SHUTDOWN = 0x8004587D
_WITHOUT_FLUSHING = 2

# What a node logs while its disk is full.
FULL_DISK_ERRORS = "is full|takes no writes|no space left"


def can_mount():
    tools = shutil.which("mkfs.ext4") and Path("/dev/loop-control").exists()
    return sys.platform == "linux" and os.geteuid() == 0 and bool(tools)


needs_root = pytest.mark.skipif(not can_mount(), reason="needs root, loop devices and mkfs.ext4")


class Disk:
    def __init__(self, folder, cleanup, mebibytes=96):
        self._image, self.path = folder / "disk.img", folder / "disk"
        self.path.mkdir(parents=True)
        with self._image.open("wb") as image:
            image.truncate(mebibytes * 2**20)
        # No blocks are kept for root, so the disk is as full for this user as for any other.
        subprocess.run(["mkfs.ext4", "-q", "-m", "0", "-b", "4096", self._image], check=True)
        self._mount()
        cleanup.callback(self._unmount)

    def _mount(self):
        subprocess.run(["mount", "-o", "loop", self._image, self.path], check=True)

    def _unmount(self):
        if self.path.is_mount():
            # A process that was just killed may hold it a moment longer.
            subprocess.run(["umount", "--lazy", self.path], check=True)

    def _own_path(self):
        assert self.path.is_mount(), "this would hit the machine's own disk"
        return self.path

    @property
    def usage(self):
        return shutil.disk_usage(self._own_path())

    def fill(self, leaving=0):
        """Takes all but so many bytes, as another program might."""
        with (self._own_path() / "filler").open("ab", buffering=0) as filler:
            with suppress(OSError):
                size = max(1, self.usage.free - leaving)
                os.posix_fallocate(filler.fileno(), filler.tell(), size)
            with suppress(OSError):
                while not leaving:
                    filler.write(bytes(1024))

    def free(self):
        (self.path / "filler").unlink()

    def sync(self):
        subprocess.run(["sync", "--file-system", self._own_path()], check=True)

    def cut_power(self):
        """Nothing more reaches the disk, and what only the kernel's cache held is lost."""
        folder = os.open(self._own_path(), os.O_RDONLY)
        try:
            fcntl.ioctl(folder, _EXT4_IOC_SHUTDOWN, struct.pack("I", _WITHOUT_FLUSHING))
        finally:
            os.close(folder)

    def restore_power(self):
        """Once nothing uses the disk any more."""
        subprocess.run(["umount", self.path], check=True)
        self._mount()


def blocks(folder, stream):
    """The files that hold a stream's messages, oldest first."""
    return sorted(folder.glob(f"**/streams/{stream}/msgs/*.blk"), key=lambda block: int(block.stem))


def message_offsets(block):
    """Where each message begins. A record starts with its length, and one that notes a deletion has 30 bytes."""
    content, offset, found = block.read_bytes(), 0, []
    while offset < len(content):
        length = max(30, int.from_bytes(content[offset : offset + 3], "little"))
        found += [offset] * (length > 30)
        offset += length
    return found


def truncate(block, offset):
    os.truncate(block, offset)


def flip_bit(block, offset):
    content = bytearray(block.read_bytes())
    content[offset] ^= 0x10
    block.write_bytes(content)


def delete(block, offset):
    block.unlink()
