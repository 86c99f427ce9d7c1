"""Reading what the NATS server sends. nats-py's parser takes several steps and copies for each message."""

import re
from collections.abc import Callable

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.protocol.parser import Parser

from bridge.link.headers import read_headers

# Subject, subscription id, reply subject if any, size of the headers (in HMSG only), and whole size.
_MESSAGE = re.compile(rb"(H)?MSG[ \t]+(\S+)[ \t]+(\d+)[ \t]+(?:(\S+)[ \t]+)?(?(1)(\d+)[ \t]+)(\d+)\r\n")


class MessageParser(Parser):
    """Cuts out the messages, and leaves every other line to nats-py."""

    nc: Client

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        # By subscription id: who takes its messages as they are parsed, without its queue and its task.
        self.takers: dict[int, Callable[[Msg], None]] = {}

    def reset(self) -> None:
        super().reset()
        self._unparsed: list[bytes] = []
        # How many bytes the unfinished message lacks. Until they come, its pieces are not joined.
        self._missing = 0

    async def parse(self, data: bytes = b"") -> None:
        self._unparsed.append(data)
        self._missing -= len(data)
        if self._missing > 0:
            return
        data, start, self._missing = b"".join(self._unparsed), 0, 0
        while start < len(data):
            if line := _MESSAGE.match(data, start):
                _, subject, sid, reply, header_size, size = line.groups(b"")
                head, end = line.end(), line.end() + int(size)
                if end + 2 > len(data):
                    self._missing = end + 2 - len(data)
                    break
                body, start = head + int(header_size or 0), end + 2
                if take := self.takers.get(int(sid)):
                    headers = read_headers(data[head:body]) if header_size else None
                    take(Msg(self.nc, subject.decode(), reply.decode(), data[body:end], headers))
                else:
                    await self.nc._process_msg(int(sid), subject, reply, data[body:end], data[head:body])
            elif (end := data.find(b"\r\n", start)) >= 0:
                await super().parse(data[start : end + 2])
                start = end + 2
            else:
                break
        self._unparsed = [data[start:]] if start < len(data) else []
