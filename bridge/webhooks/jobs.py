"""Durable consumers that all nodes share. A message goes to one node, and to another if that one falls silent."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import anyio
import anyio.lowlevel
import msgspec

from bridge.errors import Rejected, Unavailable
from bridge.link.connection import Link, ack_tokens
from bridge.link.streams import Stream, api_subject, call

_ALREADY_EXISTS = 10148
_TOO_MANY_PENDING = 10121
_PULL = msgspec.json.encode({"batch": 1, "expires": 500 * 10**6})


@dataclass(frozen=True, slots=True)
class Job:
    subject: str
    data: bytes
    _link: Link
    _ack_subject: str

    @property
    def attempt(self) -> int:
        return int(ack_tokens(self._ack_subject)[1])

    async def finish(self) -> None:
        await self._link.request(self._ack_subject, b"+ACK")

    async def put_off(self, seconds: float) -> None:
        """If this is lost, the job comes back when the consumer's `ack_wait` is over."""
        with self._link.faults.reported("putting off a job"):
            await self._link.request(self._ack_subject, b'-NAK {"delay":%d}' % (seconds * 10**9))

    @asynccontextmanager
    async def returned_if_cancelled(self) -> AsyncIterator[None]:
        """Lets another node have the job at once when this one stops."""
        try:
            yield
        except anyio.get_cancelled_exc_class():
            with anyio.move_on_after(1, shield=True):
                await self.put_off(0)
            raise

    async def extend(self) -> None:
        await self._link.tell(self._ack_subject, b"+WPI")


class Durable:
    def __init__(self, stream: Stream, name: str) -> None:
        self._link = stream.link
        self._stream = stream.name
        self._name = name

    async def ensure(self, **config: Any) -> None:
        """Makes the consumer. One that exists stays as it is."""
        config |= {"durable_name": self._name, "ack_policy": "explicit"}
        request = {"stream_name": self._stream, "config": config, "action": "create"}
        try:
            await call(self._link, f"CONSUMER.CREATE.{self._stream}.{self._name}", request)
        except Rejected as error:
            if error.code == _TOO_MANY_PENDING and config.pop("max_ack_pending", None):
                await self.ensure(**config)  # With the server's default, which keeps to its limit.
            elif error.code != _ALREADY_EXISTS:
                raise

    async def next(self) -> Job:
        """Waits for a job. Only one call may wait at a time."""
        subject = api_subject(self._link, f"CONSUMER.MSG.NEXT.{self._stream}.{self._name}")
        while True:
            await anyio.lowlevel.checkpoint_if_cancelled()
            # The server would answer an abandoned pull too, and that job would lie idle for its `ack_wait`.
            with anyio.CancelScope(shield=True):
                msg = await self._link.pull(subject, _PULL, self._name, lambda _: True)
            if msg.reply:
                job = Job(msg.subject, msg.data, self._link, msg.reply)
                async with job.returned_if_cancelled():
                    await anyio.lowlevel.checkpoint_if_cancelled()
                return job
            if (msg.headers or {}).get("Status") != "408":
                raise Unavailable("the consumer has moved or is gone")
