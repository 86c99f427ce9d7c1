"""A NATS micro service whose requests are answered side by side."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

import anyio
import nats.errors
import nats.micro
from nats.aio.client import Client
from nats.micro.request import Request
from nats.micro.service import Service

from bridge.connection import Link

# Room for the reply's headers.
_HEADER_BYTES = 512


@dataclass(frozen=True, slots=True)
class Answer:
    data: bytes
    headers: dict[str, str]


class MicroService:
    """`answer` is given the request and the size of the largest reply that the server will carry."""

    def __init__(
        self, link: Link, endpoint: str, version: str, answer: Callable[[bytes, int], Awaitable[Answer]]
    ):
        self._link = link
        self._endpoint = endpoint
        self._version = version
        self._answer = answer
        self._service: Service | None = None
        self._stopped = False

    async def run(self) -> None:
        """Serves until `stop`, and is then left to be cancelled once its requests have finished."""
        async with anyio.create_task_group() as tasks:

            async def on_request(request: Request) -> None:
                tasks.start_soon(self._respond, request)

            async def register(client: Client) -> None:
                if not self._stopped:
                    prefix = self._link.names.prefix
                    self._service = await nats.micro.add_service(
                        client, name=prefix, version=self._version, queue_group=prefix
                    )
                    subject = self._link.names.subject(self._endpoint)
                    await self._service.add_endpoint(name=self._endpoint, subject=subject, handler=on_request)

            await self._link.on_every_connection(register)
            await anyio.sleep_forever()

    async def stop(self) -> None:
        self._stopped = True
        if self._service:
            with anyio.move_on_after(1), suppress(nats.errors.Error, OSError):
                await self._service.stop()

    async def _respond(self, request: Request) -> None:
        answer = await self._answer(request.data, self._link.client.max_payload - _HEADER_BYTES)
        # ValueError: the request named no subject to reply to.
        with suppress(nats.errors.Error, OSError, ValueError):
            await request.respond(answer.data, answer.headers)
