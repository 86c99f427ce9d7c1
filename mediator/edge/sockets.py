"""DIDComm over WebSocket: requests are answered in turn, and live deliveries go out between the answers."""

import asyncio
import logging

import anyio
from anyio.abc import TaskGroup, TaskStatus
from msgspec.structs import replace

from mediator.config import shared
from mediator.edge.clients import Budget, Places
from mediator.edge.frames import Frames
from mediator.edge.wire import Wire
from mediator.protocols import problems
from mediator.protocols.dispatch import Dispatcher
from mediator.protocols.request import LiveDelivery, Peer, Response

log = logging.getLogger(__name__)

# How long a socket may stay silent unless it is live.
IDLE_SECONDS = 300
LIVE_ACCOUNTS = 32
_HANG_UP_SECONDS = 5


class Sockets:
    """All the WebSockets of one process."""

    def __init__(self, dispatcher: Dispatcher, limit: int) -> None:
        self._dispatcher = dispatcher
        self._places = Places(shared.sockets(limit), limited=dispatcher.shares.limited)
        self._unfinished = Budget()

    def accept(self, wire: Wire, peer: Peer, url: bytes, headers: dict[bytes, bytes]) -> None:
        frames = Frames(wire, peer, self._unfinished, self._dispatcher)
        if frames.shake_hands(url, headers):
            wire.wires.start(self._serve(frames, peer))

    async def _serve(self, frames: Frames, peer: Peer) -> None:
        instruments = self._dispatcher.services.instruments
        admitted = self._places.take(peer.client)
        instruments.socket_opened()
        try:
            if admitted:
                await peer.share.timed(_Conversation(frames, peer, self._dispatcher).run())
            else:
                frames.end("over_limit")
        except Exception:
            log.exception("a socket could not be served")
        finally:
            if admitted:
                self._places.give_back(peer.client)
            instruments.socket_closed(frames.ending or "error")
            frames.close()


class _Conversation:
    """The requests and live deliveries of one socket. Handlers know it as a `Socket`."""

    _tasks: TaskGroup

    def __init__(self, frames: Frames, peer: Peer, dispatcher: Dispatcher) -> None:
        self.binary: bool | None = None
        self.memory: dict[str, object] = {}
        self._frames = frames
        self._peer = peer
        self._dispatcher = dispatcher
        self._sending = asyncio.Lock()
        self._live: dict[str, anyio.CancelScope] = {}

    async def run(self) -> None:
        peer = replace(self._peer, socket=self)
        async with anyio.create_task_group() as self._tasks:
            while await self._answer_next(peer):
                pass
            self._tasks.cancel_scope.cancel()

    async def _answer_next(self, peer: Peer) -> bool:
        """Returns whether the conversation goes on."""
        envelope = None
        with anyio.move_on_after(None if self._live else IDLE_SECONDS):
            envelope = await self._frames.next_message()
        if envelope is None:
            self._frames.end("idle")  # Unless the socket has ended for another reason.
            return False
        await peer.share.turn()
        async with self._sending:
            try:
                # First, or the answer would wait in memory that nothing counts.
                await self._frames.caught_up()
            except TimeoutError:
                self._break_off("stalled")
                return False
            response = await self._dispatcher.handle(envelope, peer)
            if response.body and await self.send(response.body) and response.after_written:
                self._tasks.start_soon(self._once_read, replace(response, body=b""))
        if response.hang_up:
            # Some wallets reconnect at once, and would do so many times a second through an outage.
            await anyio.sleep(min(response.retry_after or 0, _HANG_UP_SECONDS))
            self._frames.end("refused")
        return not response.hang_up

    async def _once_read(self, response: Response) -> None:
        await self.round_trip()
        with anyio.CancelScope(shield=True):
            await self._dispatcher.after_written(response)

    def _break_off(self, label: str) -> None:
        self._frames.end(label)
        self._tasks.cancel_scope.cancel()

    async def send(self, frame: bytes) -> bool:
        self.binary = bool(self.binary)  # The first frame settles their kind for the socket's life.
        try:
            return await self._frames.send(frame, binary=self.binary)
        except TimeoutError:
            self._break_off("stalled")
            return False

    async def _send_between_answers(self, frame: bytes) -> bool:
        async with self._sending:
            return await self.send(frame)

    async def round_trip(self) -> None:
        await self._frames.round_trip()

    def is_live(self, mailbox: str) -> bool:
        return mailbox in self._live

    async def go_live(self, mailbox: str, delivery: LiveDelivery) -> None:
        if len(self._live) >= LIVE_ACCOUNTS:
            raise problems.malformed(
                f"At most {LIVE_ACCOUNTS} accounts can be live on one socket.", "e.p.me.res"
            )
        await self._tasks.start(self._deliver_live, mailbox, delivery)

    def end_live(self, mailbox: str) -> None:
        if scope := self._live.pop(mailbox, None):
            scope.cancel()

    async def _deliver_live(
        self, mailbox: str, delivery: LiveDelivery, *, task_status: TaskStatus[None]
    ) -> None:
        with anyio.CancelScope() as scope:
            async with delivery as deliver_all:
                self._live[mailbox] = scope
                task_status.started()
                # The next message is not read until this one is sent, which bounds what a slow reader costs.
                await self._peer.share.timed(deliver_all(self._send_between_answers))
                self._break_off("revoked")
