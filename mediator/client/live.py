"""A socket in live mode."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import aiohttp
import anyio

from mediator.client.account import PICKUP
from mediator.client.errors import Refused, Unreachable
from mediator.client.link import PROTOCOLS, Link
from mediator.client.transport import MAX_REPLY_BYTES, REQUEST_TIMEOUT_SECONDS, Http, no_answer
from mediator.didcomm.v2.message import Attachment
from mediator.net.backoff import retry_after
from mediator.net.http import cause_of

DELIVERY = PROTOCOLS + PICKUP + "delivery"
MAX_WAITING_FRAMES = 64
HEARTBEAT_SECONDS = 30.0
CLOSING_SECONDS = 2.0


class LiveFrames:
    """The frames that have come and are not yet opened."""

    def __init__(self, link: Link, socket: aiohttp.ClientWebSocketResponse, on_change: Callable[[], None]):
        # Set when a frame was dropped. Its mail is still queued, and a fetch brings it.
        self.overflowed = False
        self.has_begun = asyncio.Event()
        self._link = link
        self._socket = socket
        self._on_change = on_change
        self._frames: deque[bytes] = deque()
        self._closed = False

    @property
    def are_waiting(self) -> bool:
        return bool(self._frames) or self._closed

    async def take(self) -> list[Attachment]:
        if not self._frames:
            raise Unreachable(f"The socket was closed with code {self._socket.close_code}.")
        message = await self._link.open(self._frames.popleft())
        return message.attachments if message.type == DELIVERY else []

    async def read(self) -> None:
        """Runs all the time, so that pings are answered while a request is under way."""
        with suppress(aiohttp.ClientError, OSError):
            async for frame in self._socket:
                if frame.type not in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
                    break
                if len(self._frames) < MAX_WAITING_FRAMES:
                    self._frames.append(frame.data.encode() if isinstance(frame.data, str) else frame.data)
                else:
                    self.overflowed = True
                self.has_begun.set()
                self._on_change()
        self._closed = True
        self.has_begun.set()
        self._on_change()


@asynccontextmanager
async def live(link: Link, http: Http, on_change: Callable[[], None]) -> AsyncIterator[LiveFrames]:
    socket = await _open_socket(http)
    frames = LiveFrames(link, socket, on_change)
    reader = asyncio.create_task(frames.read())
    try:
        _, envelope = await link.seal(PICKUP + "live-delivery-change", {"live_delivery": True})
        try:
            with anyio.fail_after(REQUEST_TIMEOUT_SECONDS):
                await socket.send_str(envelope.decode())
                await frames.has_begun.wait()
        except (aiohttp.ClientError, OSError) as error:
            raise Unreachable("The mediator did not confirm live mode.") from error
        # The answer is a status, or a delivery that overtook it and that the first fetch brings again.
        await frames.take()
        yield frames
    finally:
        try:
            with anyio.move_on_after(CLOSING_SECONDS, shield=True):
                await socket.close()
        finally:
            reader.cancel()


async def _open_socket(http: Http) -> aiohttp.ClientWebSocketResponse:
    try:
        return await http.session.ws_connect(
            http.url, heartbeat=HEARTBEAT_SECONDS, max_msg_size=MAX_REPLY_BYTES
        )
    except aiohttp.WSServerHandshakeError as error:
        raise Refused(error.status, retry_after=retry_after(error.headers)) from None
    except (aiohttp.ClientError, OSError) as error:
        raise no_answer(http.url, cause_of(error)) from error
