"""Many connections from one address, which read only when they are told to."""

import socket
from contextlib import suppress

from websockets.frames import Frame, Opcode

from support.agent import Agent

HOG, OTHER = "192.0.2.1", "192.0.2.2"
_UPGRADE = (
    "upgrade: websocket\r\nconnection: upgrade\r\n"
    "sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
)


def at(address):
    """The headers of an agent at this address, for a node that trusts 127.0.0.1 as a proxy."""
    return {"X-Forwarded-For": address}


def wallet_with_mail(node, messages, size, kind=Agent):
    wallet = kind.enrolled(node, **at(HOG))
    wallet.receive_mail(*range(messages), size=size)
    return wallet


def frame(envelope):
    return Frame(Opcode.BINARY, envelope).serialize(mask=True)


def has_begun(connection, start=b""):
    """Whether an answer with this start has come. It stays unread."""
    connection.setblocking(False)
    try:
        return connection.recv(64, socket.MSG_PEEK).startswith(start)
    except BlockingIOError:
        return False
    except ConnectionError:
        return not start
    finally:
        connection.settimeout(60)


class Crowd:
    def __init__(self, node, address=HOG):
        self.node, self.address, self.connections = node, address, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connection in self.connections:
            connection.close()

    def _send(self, method, headers, body=b""):
        self.connections.append(connection := socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        # As on the Internet. With the large segments of loopback, the system would take megabytes unread.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.node.port))
        head = f"{method} / HTTP/1.1\r\nhost: x\r\nx-forwarded-for: {self.address}\r\n{headers}\r\n"
        with suppress(ConnectionError):
            connection.sendall(head.encode() + body)
        return connection

    def post(self, body, missing=0):
        """With `missing`, so many bytes of the body never come."""
        return self._send("POST", f"content-length: {len(body) + missing}\r\n", body)

    def socket(self, data=b""):
        connection, head = self._send("GET", _UPGRADE), b""
        while not head.endswith(b"\r\n\r\n"):
            head += (byte := connection.recv(1))
            assert byte, head
        assert head.startswith(b"HTTP/1.1 101"), head
        with suppress(ConnectionError):
            connection.sendall(data)
        return connection

    def answered(self, start=b""):
        return sum(has_begun(connection, start) for connection in self.connections)
