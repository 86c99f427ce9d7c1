"""Every use of nats-py's private names, each with its measured gain or the fault that it prevents.

Gains are this process's CPU time with nats-py 2.17, for messages of 2 kB with three headers.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

# With more than this waiting to be sent, nats-py decides whether a publisher has to wait.
_QUICK_BYTES = 256 * 1024


def read_headers(block: bytes) -> dict[str, str]:
    """A status from the server, as in `NATS/1.0 404 No Messages`, comes under `Status`."""
    first, *lines = block.decode(errors="replace").split("\r\n")
    headers = {}
    for line in lines[:-2]:
        name, _, value = line.partition(":")
        headers[name] = value.strip()
    if status := first.partition(" ")[2][:3]:
        headers["Status"] = status
    return headers


def _write_headers(headers: dict[str, str]) -> bytes | None:
    """None if one holds a line break, which would begin another header."""
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    if not lines.count("\r") == lines.count("\n") == len(headers):
        return None
    return f"NATS/1.0\r\n{lines}\r\n".encode()


class TunedClient(Client):
    def __init__(self) -> None:
        super().__init__()
        # By subscription id.
        self._takers: dict[int, Callable[[Msg], None]] = {}

    # For speed.

    def take_directly(self, subscription: Subscription, take: Callable[[Msg], None]) -> None:
        """Hands a subscription's messages over as they are parsed, without its queue and its task.

        A pulled message then costs 5.5 µs in place of 9.1, and a lone request 23 in place of 28.
        """
        self._takers[subscription._id] = take

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if take := self._takers.get(sid):
            take(
                Msg(self, subject.decode(), reply.decode(), data, read_headers(headers) if headers else None)
            )
        else:
            await super()._process_msg(sid, subject, reply, data, headers)

    def publish_at_once(
        self, subject: str, payload: bytes, reply: str, headers: dict[str, str] | None
    ) -> bool:
        """The usual case of `publish`. Returns false, with nothing sent, in any other.

        Among 32 at once, a request and its reply then cost 6.1 µs in place of 8.0.
        """
        size, flushes = len(payload), self._flush_queue
        fits = self._pending_data_size + size <= _QUICK_BYTES and size <= self._max_payload
        if not (fits and flushes and self._status == Client.CONNECTED):
            return False
        if headers:
            if (block := _write_headers(headers)) is None:
                return False
            line = f"HPUB {subject} {reply} {len(block)} {len(block) + size}\r\n"
        else:
            block, line = b"", f"PUB {subject} {reply} {size}\r\n"
        self._pending.append(command := b"".join((line.encode(), block, payload, b"\r\n")))
        self._pending_data_size += len(command)
        if flushes.empty():
            flushes.put_nowait(asyncio.Future())
        return True

    # For correctness.

    @property
    def server_id(self) -> str:
        """The permission audit tells by it which answer is from this server. nats-py has no public name for it."""
        return str(self._server_info["server_id"])

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        # An account's own limit comes in a later INFO, which nats-py ignores. Exceeding it ends the connection.
        self._max_payload = info.get("max_payload", self._max_payload)
        await super()._process_info(info, initial_connection)

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        try:
            await super()._close(status, do_cbs)
        except (OSError, RuntimeError):
            # nats-py's last write met a dead socket, so it neither ended its tasks nor called `closed_cb`.
            self.forget_unsent()
            self._status = Client.DISCONNECTED
            await super()._close(status, do_cbs)

    def forget_unsent(self) -> None:
        """Drops what waits to be sent. Closing would try to send it, and leave tasks behind when that fails."""
        self._pending, self._pending_data_size = [], 0
