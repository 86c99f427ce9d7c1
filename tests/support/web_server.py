"""An HTTP server on loopback, in a thread of its own, that can hold thousands of requests open."""

import asyncio
import json
import ssl
import threading
import time
from dataclasses import dataclass

from aiohttp import web

from bench.ports import free_port

HANG = object()


@dataclass
class Received:
    path: str
    headers: dict
    body: bytes
    # By the monotonic clock.
    time: float
    # 0 until it is answered.
    status: int = 0

    @property
    def json(self):
        return json.loads(self.body)


class WebServer:
    """`answer` gives a status, a tuple of status, headers and perhaps a JSON body, or HANG.

    With `listening=False` the port refuses connections until `start`.
    """

    def __init__(self, answer=lambda received: 200, listening=True, host="127.0.0.1", certificate=None):
        self.answer, self.received, self.connections = answer, [], 0
        self.host, self.port = host, free_port()
        self.url = f"{'https' if certificate else 'http'}://{host}:{self.port}"
        self._tls = certificate and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if certificate:
            self._tls.load_cert_chain(certificate)
        self._loop, self._listener = asyncio.new_event_loop(), None
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        if listening:
            self.start()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def start(self):
        async def listen():
            self._server = web.Server(self._handle, handler_cancellation=True, access_log=None)
            self._listener = await self._loop.create_server(
                self._accept, self.host, self.port, backlog=2048, ssl=self._tls
            )

        self._run(listen())

    def _accept(self):
        self.connections += 1
        return self._server()

    async def _handle(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        received = Received(request.path, headers, await request.content.read(), time.monotonic())
        self.received.append(received)
        if (answer := self.answer(received)) is HANG:
            await asyncio.Event().wait()
        status, headers, body = (*answer, None)[:3] if isinstance(answer, tuple) else (answer, {}, None)
        received.status = status
        return web.Response(status=status, headers=headers, text=body and json.dumps(body))

    def stop(self):
        async def hang_up():
            self._listener.close()
            self._server.pre_shutdown()
            await self._server.shutdown(0.01)

        if self._listener:
            self._run(hang_up())
            self._listener = None

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
