"""The WebSocket protocol on a wire: messages, pings, and closes that give a reason."""

import asyncio

import anyio
from websockets.datastructures import Headers
from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import SEND_EOF, State
from websockets.server import ServerProtocol

from mediator.edge.clients import Budget
from mediator.edge.wire import Wire
from mediator.protocols.dispatch import Dispatcher
from mediator.protocols.request import Peer

PING_SECONDS = 20
PONG_SECONDS = 40
# How long a client may refuse to take a frame.
STALLED_SECONDS = 60
# How long it has to read a close frame and to answer it.
_CLOSING_SECONDS = 5
_PING_BYTES = 8

# The label in metrics of each close that the mediator begins, with its code and reason. The other labels are
# "closed" (by the client), "cut" (with no close frame) and "error".
CLOSES = {
    "idle": (1000, "Idle. Turn on live delivery to keep a socket open."),
    "stalled": (1008, "Frames were not being read."),
    "revoked": (1008, "Live delivery for this account has ended. Connect again."),
    "too_large": (1009, "The envelope is too large. Send a reference, and move the bulk out of band."),
    "unresponsive": (1011, "Pings went unanswered."),
    "shutdown": (1012, "This node is stopping. Connect again."),
    "over_limit": (1013, "This node has too many sockets. Try again later."),
    "refused": (1013, "The request could not be served. Connect again."),
    "busy": (1013, "This node is receiving too many large frames. Try again later."),
}


class Frames:
    def __init__(self, wire: Wire, peer: Peer, budget: Budget, dispatcher: Dispatcher) -> None:
        max_size = dispatcher.services.settings.envelope_max_bytes
        # The label of the first reason to end. Messages that came before it are still answered.
        self.ending: str | None = None
        self._wire = wire
        self._protocol = ServerProtocol(state=State.OPEN, max_size=max_size)
        self._peer = peer
        self._budget = budget
        self._dispatcher = dispatcher
        self._messages: list[bytes] = []
        self._arrival: asyncio.Future[None] | None = None
        # Of an unfinished message: its kind, its whole frames, and at most how much has come of its next frame.
        self._is_text = False
        self._fragments = bytearray()
        self._partial_bytes = 0
        # Of the whole messages that are not answered yet, and of the one among them that is being answered.
        self._whole_bytes = self._taken_bytes = 0
        self._held_bytes = 0
        # Pings are numbered, and a pong answers all up to its number.
        self._pings = 0
        self._unanswered_keepalive: int | None = None
        self._round_trips: list[tuple[int, asyncio.Future[None]]] = []

    def shake_hands(self, url: bytes, headers: dict[bytes, bytes]) -> bool:
        """Answers the request for an upgrade. If it is sound, this takes the wire over and returns true."""
        fields = Headers((name.decode(), value.decode("ascii", "ignore")) for name, value in headers.items())
        answer = self._protocol.accept(Request(url.decode("latin-1"), fields))
        self._wire.write(answer.serialize())
        if answer.status_code != 101 or self._wire.is_closing():
            self._wire.close(_CLOSING_SECONDS)
            return False
        self._wire.hand_to(self, self._peer.share)
        self._wire.allow(PING_SECONDS)
        return True

    # Called by the wire.

    def received(self, data: bytes) -> None:
        protocol = self._protocol
        if protocol.state is State.CLOSED:
            return
        protocol.receive_data(data)
        events = protocol.events_received()
        for frame in events:
            assert isinstance(frame, Frame)
            if frame.opcode is Opcode.PONG:
                self._take_pong(frame)
            elif frame.opcode is not Opcode.PING and frame.opcode is not Opcode.CLOSE:
                self._take_data(frame)
        replies = protocol.data_to_send()
        if SEND_EOF in replies:
            self._closed_by_protocol(b"".join(replies))
            return
        # The replies are pongs. They are dropped if the client is not reading, or they would pile up without end.
        if replies and not self._wire.behind:
            self._wire.write(b"".join(replies))
        self._partial_bytes = len(data) if events else self._partial_bytes + len(data)
        if not self._hold():
            self._dispatcher.services.instruments.refused("busy")
            self._give_up("busy")

    def overdue(self) -> None:
        if not self._is_open:
            self._wire.abort()
        elif self._unanswered_keepalive:
            self._give_up("unresponsive")
            self._wire.abort()
        else:
            self._unanswered_keepalive = self._ping()
            self._wire.allow(PONG_SECONDS)

    def stop(self) -> None:
        self.end("shutdown")

    def lost(self) -> None:
        self.end("cut")
        self._stop_parsing()

    # Called by the conversation.

    async def next_message(self) -> bytes | None:
        """None once there are no more."""
        self._whole_bytes, self._taken_bytes = self._whole_bytes - self._taken_bytes, 0
        self._hold()
        if not (self._messages or self.ending):
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        message = self._messages.pop(0) if self._messages else None
        self._taken_bytes = len(message or b"")
        if not self._messages:
            self._wire.resume()
        return message

    async def caught_up(self) -> None:
        """Waits until the client has read what was sent. Raises TimeoutError if it does not."""
        if self._wire.behind:
            with anyio.fail_after(STALLED_SECONDS):
                await self._wire.behind.wait()

    async def send(self, message: bytes, *, binary: bool) -> bool:
        """Returns false if the socket has gone. Raises TimeoutError if the client does not read."""
        await self.caught_up()
        if not self._is_open:
            return False
        (self._protocol.send_binary if binary else self._protocol.send_text)(message)
        self._flush()
        return True

    async def round_trip(self) -> None:
        answered: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._round_trips.append((self._ping(), answered))
        await answered

    def end(self, label: str) -> None:
        self.ending = self.ending or label
        self._wake()

    def close(self) -> None:
        self._messages.clear()
        self._whole_bytes = self._taken_bytes = 0
        self._hold()
        if not self._is_open:
            return
        if self.ending not in CLOSES:
            self._wire.close(_CLOSING_SECONDS)
            return
        self._protocol.send_close(*CLOSES[self.ending])
        self._flush()
        self._wire.allow(_CLOSING_SECONDS)
        self._wire.resume()  # For the client's own close frame.

    @property
    def _is_open(self) -> bool:
        return self._protocol.state is State.OPEN and not self._wire.is_closing()

    def _flush(self) -> None:
        self._wire.write(b"".join(self._protocol.data_to_send()))

    def _wake(self) -> bool:
        """Returns whether the conversation was waiting."""
        if self._arrival is None or self._arrival.done():
            return False
        self._arrival.set_result(None)
        return True

    def _take_data(self, frame: Frame) -> None:
        # The protocol keeps its last frame until the next one comes, which on an idle socket is long.
        data, frame.data = frame.data, b""
        if self.ending:
            return
        if frame.opcode is not Opcode.CONT:
            self._is_text = frame.opcode is Opcode.TEXT
        if not frame.fin:
            self._fragments += data
            return
        message = b"".join((self._fragments, data)) if self._fragments else bytes(data)
        self._fragments.clear()
        if self._is_text and not _is_utf8(message):
            self._protocol.fail(CloseCode.INVALID_DATA)
            self.end("error")
            return
        self._messages.append(message)
        self._whole_bytes += len(message)
        if not self._wake():
            self._wire.pause()

    def _hold(self) -> bool:
        size = len(self._fragments) + self._partial_bytes + self._whole_bytes
        before, self._held_bytes = self._held_bytes, size
        return self._budget.resize(self._peer.share, before, size)

    def _ping(self) -> int:
        self._pings += 1
        if self._is_open:
            self._protocol.send_ping(self._pings.to_bytes(_PING_BYTES))
            self._flush()
        return self._pings

    def _take_pong(self, frame: Frame) -> None:
        if len(frame.data) != _PING_BYTES or (number := int.from_bytes(frame.data)) > self._pings:
            return
        if self._unanswered_keepalive and number >= self._unanswered_keepalive and self._is_open:
            self._unanswered_keepalive = None
            self._wire.deadline += PING_SECONDS - PONG_SECONDS  # Both count from when the ping was sent.
        while self._round_trips and self._round_trips[0][0] <= number:
            if not (answered := self._round_trips.pop(0)[1]).done():
                answered.set_result(None)

    def _closed_by_protocol(self, last_words: bytes) -> None:
        """The client has sent a close frame, or a frame that is malformed or too large."""
        self._stop_parsing()
        theirs, ours = self._protocol.close_exc.rcvd, self._protocol.close_exc.sent
        if ours and not theirs and ours.code == CloseCode.MESSAGE_TOO_BIG:
            self._give_up("too_large", self._dispatcher.too_large(self._peer.conduct).body)
            return
        orderly = theirs and (theirs.code in (1000, 1001, 1005) or theirs.code >= 3000)
        self.end("closed" if orderly else "error")
        self._wire.write(last_words)
        self._wire.close(_CLOSING_SECONDS)

    def _give_up(self, label: str, report: bytes = b"") -> None:
        """Closes at once. What still arrives is read and dropped, or TCP would reset these last frames away."""
        already_closing = self._protocol.state is State.CLOSING
        self.end(label)
        self._stop_parsing()
        if not already_closing:
            # A protocol that has failed writes no more frames, so a new one does.
            farewell = ServerProtocol(state=State.OPEN)
            if report:
                farewell.send_text(report)
            farewell.send_close(*CLOSES[label])
            self._wire.write(b"".join(farewell.data_to_send()))
        self._wire.end_writing()
        self._wire.allow(_CLOSING_SECONDS)
        self._wire.resume()

    def _stop_parsing(self) -> None:
        """Frees what is held of an unfinished message."""
        if self._protocol.state is not State.CLOSED:
            self._protocol.receive_eof()
        self._fragments.clear()
        self._partial_bytes = 0
        self._hold()


def _is_utf8(message: bytes) -> bool:
    try:
        return message.isascii() or bool(message.decode())
    except UnicodeDecodeError:
        return False
