"""The stream of v1 handshakes. Once full it drops its oldest, so no address may fill it."""

from bridge.limits import HANDSHAKES_BYTES
from bridge.link.connection import Link
from bridge.link.streams import Stream
from bridge.room import Room


class Handshakes(Stream):
    def __init__(self, link: Link) -> None:
        super().__init__(link, link.names.stream("HANDSHAKES"))
        self._room = Room(self, HANDSHAKES_BYTES, "store of handshakes", of_records=True)

    async def write(self, subject: str, data: bytes) -> None:
        async with self._room.for_record(subject, data):
            await self.append(subject, data)
