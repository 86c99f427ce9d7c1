"""A loopback TCP proxy that can be made to fail, and that can lose chosen NATS messages."""

import json
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from bench.ports import free_port

_WITH_PAYLOAD = (b"PUB", b"HPUB", b"MSG", b"HMSG")


@dataclass
class Drop:
    subject: str
    limit: float
    acknowledge: bool
    dropped: int = 0


@dataclass
class Lag:
    text: bytes
    seconds: float
    held: int = 0


class Proxy:
    """Passes connections on `port` to `target_port`. With `nats`, it reads the protocol, and `drop` works."""

    def __init__(self, target_port, *, nats=False):
        self.target_port, self.port = target_port, free_port()
        self.nats_url = f"nats://127.0.0.1:{self.port}"
        self._read = _nats_frames if nats else _chunks
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._lock = threading.Lock()
        self._flowing = threading.Event()
        self._flowing.set()
        self._refusing = False
        self._links, self._drops, self._lag = set(), [], None
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Ends every connection, and each new one at once."""
        with self._lock:
            self._refusing = True
            for link in self._links:
                link.end()
        self._flowing.set()

    def blackhole(self):
        """Passes nothing on, not even a close. As with TCP, what was sent meanwhile arrives after `heal`."""
        self._flowing.clear()

    def drop(self, subject, *, limit=float("inf"), acknowledge=False):
        """Loses what clients publish to subjects that match this shell pattern. The result counts `dropped`.

        With `acknowledge`, the client is told that JetStream has stored the message.
        """
        assert self._read is _nats_frames, "needs nats=True"
        drop = Drop(subject, limit, acknowledge)
        self._drops.append(drop)
        return drop

    def lag(self, text, seconds):
        """Holds a connection up whenever these bytes pass, so that other connections overtake it. Counts `held`."""
        self._lag = Lag(text, seconds)
        return self._lag

    def heal(self):
        self._refusing, self._drops, self._lag = False, [], None
        self._flowing.set()

    def close(self):
        self.cut()
        _shut(self._listener)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self.target_port)) as server:
            link = _Link(client, server)
            with self._lock:
                if self._refusing:
                    return
                self._links.add(link)
            answers = threading.Thread(target=self._pump, args=(link, server, link.to_client), daemon=True)
            answers.start()
            self._pump(link, client, lambda frame: self._lost(link, frame) or server.sendall(frame))
            answers.join()
            with self._lock:
                self._links.discard(link)

    def _pump(self, link, source, send):
        with suppress(OSError):
            for frame in self._read(source):
                self._flowing.wait()
                if (lag := self._lag) and lag.text in frame:
                    lag.held += 1
                    time.sleep(lag.seconds)
                send(frame)
        self._flowing.wait()
        link.end()

    def _lost(self, link, frame):
        if self._read is not _nats_frames:
            return False
        verb, *fields = frame[: frame.index(b"\n")].decode().split() or [""]
        if verb == "SUB":
            link.subscriptions[fields[0].replace(">", "*")] = fields[-1]
        if verb not in ("PUB", "HPUB"):
            return False
        with self._lock:
            drops = (d for d in self._drops if d.dropped < d.limit and fnmatchcase(fields[0], d.subject))
            if (drop := next(drops, None)) is None:
                return False
            drop.dropped += 1
        if drop.acknowledge:
            link.acknowledge(reply=fields[1])
        return True


class _Link:
    def __init__(self, client, server):
        self._client, self._server = client, server
        self._sending = threading.Lock()
        self.subscriptions = {}
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def to_client(self, frame):
        with self._sending:
            self._client.sendall(frame)

    def acknowledge(self, reply):
        sid = next(sid for subject, sid in self.subscriptions.items() if fnmatchcase(reply, subject))
        ack = json.dumps({"stream": "none", "seq": 1})
        self.to_client(f"MSG {reply} {sid} {len(ack)}\r\n{ack}\r\n".encode())

    def end(self):
        _shut(self._client)
        _shut(self._server)


def _shut(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


def _chunks(source):
    while chunk := source.recv(65536):
        yield chunk


def _nats_frames(source):
    """Whole operations, each with its payload."""
    with source.makefile("rb") as stream:
        while (line := stream.readline()).endswith(b"\n"):
            carries = line.split(b" ", 1)[0] in _WITH_PAYLOAD
            yield line + stream.read(int(line.split()[-1]) + 2) if carries else line
