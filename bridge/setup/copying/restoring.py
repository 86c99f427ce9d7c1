"""Making a stream from the files of a stopped server, with every message under the sequence that it had.

JetStream restores a stream from a compressed tar archive of its folder. That archive is made here, because the
snapshots that nats-server 2.15 makes itself are in a new form, which no earlier server takes.
"""

import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cramjam
import msgspec
from nats.aio.msg import Msg

from bridge.errors import Rejected
from bridge.link.connection import Link, first_request
from bridge.link.streams import api_subject

# Half of the smallest `max_payload` that is supported.
_CHUNK_BYTES = 256 * 1024
_CHUNK_SECONDS = 60
# Before its last answer, the server unpacks the archive and indexes the messages.
_FINISH_SECONDS = 1800


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in _files(folder))


def _archive(folder: Path, advance: Callable[[int], None]) -> Iterator[bytes]:
    """In pieces, so that a stream of any size takes little memory and no disk."""
    for path in _files(folder):
        entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
        entry.size, entry.mode = path.stat().st_size, 0o600
        yield entry.tobuf()
        with path.open("rb") as file:
            while piece := file.read(_CHUNK_BYTES):
                yield piece
                advance(len(piece))
        yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _checked(reply: Msg) -> Any:
    answer = msgspec.json.decode(reply.data or b"{}")
    if error := answer.get("error"):
        raise Rejected(error.get("err_code", 0), error.get("description", ""))
    return answer


async def restore(
    link: Link, config: dict[str, Any], state: dict[str, int], folder: Path, advance: Callable[[int], None]
) -> None:
    """The stream appears whole or not at all. `advance` is told of the bytes that have been sent."""
    begin = api_subject(link, f"STREAM.RESTORE.{config['name']}")
    request = msgspec.json.encode({"config": config, "state": state})
    begun = _checked(await link.request(begin, request, seconds=_CHUNK_SECONDS))
    send = partial(link.request, begun["deliver_subject"], seconds=_CHUNK_SECONDS)
    # The server reads S2, of which Snappy's framed format is a part.
    chunks = (bytes(cramjam.snappy.compress(piece)) for piece in _archive(folder, advance) if piece)
    _checked(await first_request(partial(send, next(chunks))))
    for chunk in chunks:
        _checked(await send(chunk))
    _checked(await send(b"", seconds=_FINISH_SECONDS))
