"""The changes to nats-py's client that reach into its private parts."""

import asyncio
from collections.abc import Callable
from typing import Any

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from bridge.link.headers import write_headers
from bridge.link.parser import MessageParser

# With more than this waiting to be sent, nats-py decides whether a publisher has to wait.
_QUICK_BYTES = 256 * 1024


class TunedClient(Client):
    _ps: MessageParser

    def __init__(self) -> None:
        super().__init__()
        self._ps = MessageParser(self)

    @property
    def server_id(self) -> str:
        return str(self._server_info["server_id"])

    def take_directly(self, subscription: Subscription, take: Callable[[Msg], None]) -> None:
        """Hands a subscription's messages over as they are parsed, without its queue and its task."""
        self._ps.takers[subscription._id] = take

    def publish_at_once(
        self, subject: str, payload: bytes, reply: str, headers: dict[str, str] | None
    ) -> bool:
        """The usual case of `publish`, for a third of its cost. False, with nothing sent, if this is another."""
        size, flushes = len(payload), self._flush_queue
        fits = self._pending_data_size + size <= _QUICK_BYTES and size <= self._max_payload
        if not (fits and flushes and self._status == Client.CONNECTED):
            return False
        if headers:
            if (block := write_headers(headers)) is None:
                return False
            line = f"HPUB {subject} {reply} {len(block)} {len(block) + size}\r\n"
        else:
            block, line = b"", f"PUB {subject} {reply} {size}\r\n"
        self._pending.append(command := b"".join((line.encode(), block, payload, b"\r\n")))
        self._pending_data_size += len(command)
        if flushes.empty():
            flushes.put_nowait(asyncio.Future())
        return True

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        # An account's own limit comes in a later INFO. Whoever exceeds it is disconnected.
        self._max_payload = info.get("max_payload", self._max_payload)
        await super()._process_info(info, initial_connection)

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        try:
            await super()._close(status, do_cbs)
        except (OSError, RuntimeError):
            # Its last write met a dead socket, so it stopped short of ending its tasks and telling us.
            self.forget_unsent()
            self._status = Client.DISCONNECTED
            await super()._close(status, do_cbs)

    def forget_unsent(self) -> None:
        """Closing would wait for it to be sent, and leave the socket and its tasks behind when that fails."""
        self._pending, self._pending_data_size = [], 0
