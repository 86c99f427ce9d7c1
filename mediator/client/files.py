"""Large files, sent by reference as Media Sharing 1.0 describes. The mediator never sees one.

A file is encrypted with AES-256-GCM under a key of its own. The message has that key, a link, and the SHA-256
multihash of the encrypted bytes.
"""

import hashlib
import mimetypes
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path, PureWindowsPath
from typing import IO, Any, Literal

import aiohttp
import anyio
import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from msgspec import Struct

from bridge.durable import sync
from mediator.client.errors import BadFile, Refused
from mediator.client.link import PROTOCOLS
from mediator.client.transport import REQUEST_TIMEOUT_SECONDS, no_answer
from mediator.didcomm.encoding import to_multihash
from mediator.didcomm.v2.message import Attachment, AttachmentData, Message
from mediator.net.backoff import retry_after
from mediator.net.http import cause_of

FilePath = str | PathLike[str]

SHARE_MEDIA = PROTOCOLS + "media-sharing/1.0/share-media"
MAX_DOWNLOAD_BYTES = 2**30
# A download may take as long as it would at this many bytes a second.
_SLOWEST_RATE = 32 * 1024
_CHUNK_BYTES = 2**20


class _Parameters(Struct):
    key: str
    iv: str
    tag: str


class _Ciphering(Struct):
    algorithm: Literal["aes-256-gcm"]
    parameters: _Parameters


class _Item(Struct):
    attachment_id: str
    ciphering: _Ciphering


class _Shared(Struct):
    items: list[_Item]


@dataclass(frozen=True)
class SharedFile:
    # In a file from a peer, a bare name of printable characters. It is still the peer's choice.
    filename: str
    media_type: str
    byte_count: int
    hash: str
    key: bytes = field(repr=False)
    iv: bytes = field(repr=False)
    tag: bytes = field(repr=False)
    links: tuple[str, ...] = ()

    def offer(self, link: str) -> dict[str, Any]:
        """The `body`, `type` and `attachments` for `send` or `reply`, once the encrypted file is at `link`."""
        id = str(uuid.uuid4())
        ciphering = _Ciphering("aes-256-gcm", _Parameters(self.key.hex(), self.iv.hex(), self.tag.hex()))
        attachment = Attachment(
            id,
            AttachmentData(links=[link], hash=self.hash),
            media_type=self.media_type,
            filename=self.filename,
            byte_count=self.byte_count,
        )
        item = {"@id": id, **msgspec.to_builtins(_Item(id, ciphering))}
        return {"body": {"items": [item]}, "type": SHARE_MEDIA, "attachments": [attachment]}


def encrypt_file(source: FilePath, target: FilePath) -> SharedFile:
    """Write `source`, encrypted, to `target`. Upload that, then send `offer(link)`."""
    key, iv, digest = os.urandom(32), os.urandom(12), hashlib.sha256()
    encryptor = Cipher(algorithms.AES(key), modes.GCM(iv)).encryptor()
    with _written_whole(target) as output:
        for chunk in map(encryptor.update, _chunks(source)):
            digest.update(chunk)
            output.write(chunk)
        encryptor.finalize()
        size = output.tell()
    name = Path(source).name
    media_type = mimetypes.guess_type(name)[0] or "application/octet-stream"
    return SharedFile(name, media_type, size, to_multihash(digest.digest()), key, iv, encryptor.tag)


def shared_files(message: Message) -> list[SharedFile]:
    """The files that a message offers. There are none in a message of another type."""
    if message.type != SHARE_MEDIA:
        return []
    attachments = {attachment.id: attachment for attachment in message.attachments}
    try:
        items = msgspec.convert(message.body, _Shared).items
        return [_described(item.ciphering.parameters, attachments[item.attachment_id]) for item in items]
    except (KeyError, ValueError):
        raise BadFile(
            "A shared file needs aes-256-gcm, an attachment, links, a hash and a byte_count."
        ) from None


def _described(parameters: _Parameters, attachment: Attachment) -> SharedFile:
    # A Windows path is split at both kinds of slash.
    name = PureWindowsPath("".join(filter(str.isprintable, attachment.filename or ""))).name.lstrip(".")
    file = SharedFile(
        name or "file",
        attachment.media_type or "application/octet-stream",
        msgspec.convert(attachment.byte_count, int, strict=False),
        msgspec.convert(attachment.data.hash, str),
        bytes.fromhex(parameters.key),
        bytes.fromhex(parameters.iv),
        bytes.fromhex(parameters.tag),
        msgspec.convert(attachment.data.links, tuple[str, ...]),
    )
    _decryptor(file)
    if not file.links or file.byte_count < 0:
        raise ValueError
    return file


def decrypt_file(file: SharedFile, source: FilePath, target: FilePath) -> None:
    """Check `source`, which was fetched from the file's link. `target` appears only if all of it is right."""
    decryptor, digest = _decryptor(file), hashlib.sha256()
    with _written_whole(target) as output:
        for chunk in _chunks(source):
            digest.update(chunk)
            output.write(decryptor.update(chunk))
        if to_multihash(digest.digest()) != file.hash:
            raise BadFile("The file does not have the hash that its message gives.")
        try:
            decryptor.finalize()
        except InvalidTag:
            raise BadFile("The file does not open with the key that its message gives.") from None


async def download(
    session: aiohttp.ClientSession, file: SharedFile, target: FilePath, max_bytes: int
) -> None:
    """One attempt, at the file's first link."""
    if file.byte_count > max_bytes:
        raise BadFile(f"The file is {file.byte_count} bytes, and max_bytes is {max_bytes}.")
    if not file.links:
        raise BadFile("The file has no link.")
    with tempfile.NamedTemporaryFile(dir=Path(target).parent) as fetched:
        await _fetch(session, file.links[0], fetched, file.byte_count)
        fetched.flush()
        await anyio.to_thread.run_sync(decrypt_file, file, fetched.name, target)


async def _fetch(session: aiohttp.ClientSession, url: str, output: IO[bytes], size: int) -> None:
    timeout = aiohttp.ClientTimeout(
        REQUEST_TIMEOUT_SECONDS + size / _SLOWEST_RATE, sock_read=REQUEST_TIMEOUT_SECONDS
    )
    try:
        # File hosts often redirect. The session's guard checks every address that this leads to.
        async with session.get(url, timeout=timeout) as response:
            if not response.ok:
                raise Refused(response.status, retry_after=retry_after(response.headers))
            async for chunk in response.content.iter_chunked(_CHUNK_BYTES):
                if output.tell() + len(chunk) > size:
                    raise BadFile("The file is larger than its message says.")
                output.write(chunk)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise no_answer(url, cause_of(error)) from None


def _decryptor(file: SharedFile) -> CipherContext:
    return Cipher(algorithms.AES256(file.key), modes.GCM(file.iv, file.tag)).decryptor()


def _chunks(path: FilePath) -> Iterator[bytes]:
    with Path(path).open("rb") as source:
        yield from iter(partial(source.read, _CHUNK_BYTES), b"")


@contextmanager
def _written_whole(path: FilePath) -> Iterator[IO[bytes]]:
    """The file takes its name once the block has succeeded and the bytes are on the disk."""
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as output:
            yield output
            sync(output)
        draft.replace(path)
