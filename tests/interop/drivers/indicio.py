"""A wallet made of the quickstart helpers in Indicio's didcomm-messaging."""

import asyncio
import urllib.request

from didcomm_messaging import quickstart
from serve import BASIC_MESSAGE, serve

PICKUP = "https://didcomm.org/messagepickup/3.0/"


class WithoutTls(urllib.request.BaseHandler):
    """The mediator under test serves its did:web over plain HTTP. The library fetches it with urllib."""

    def https_request(self, request):
        request.full_url = request.full_url.replace("https://", "http://")
        return request


urllib.request.install_opener(urllib.request.build_opener(WithoutTls))


class Indicio:
    def __init__(self):
        self._letters = []
        self._batches = []
        self._status_seen = asyncio.Event()
        self._socket_task = None

    def _observe(self):
        unpack = self.messaging.unpack

        async def observed(packed):
            result = await unpack(packed)
            if result.message["type"] == PICKUP + "delivery":
                self._batches.append([attachment["id"] for attachment in result.message["attachments"]])
            elif result.message["type"] == PICKUP + "status":
                self._status_seen.set()
            return result

        self.messaging.unpack = observed

    async def _keep(self, message):
        self._letters.append(message["body"]["content"])

    async def enrol(self, mediator, url):
        self.mediator = mediator
        self.account, keys = quickstart.generate_did()
        self.messaging = await quickstart.setup_default(self.account, keys)
        self._observe()
        self.did = await quickstart.setup_relay(self.messaging, self.account, mediator, *keys)
        return self.did

    async def send(self, to, content, anonymous=False):
        sender = None if anonymous else self.did
        message = {"type": BASIC_MESSAGE, "to": [to], "body": {"content": content}}
        if sender:
            message["from"] = sender
        await quickstart.send_http_message(self.messaging, sender, message, to)

    async def pickup(self):
        await quickstart.fetch_relayed_messages(self.messaging, self.account, self.mediator, self._keep)

    async def listen(self):
        self._status_seen.clear()
        self._socket_task = await quickstart.activate_websocket(
            self.messaging, self.account, self.mediator, self._keep, create_task=True
        )
        await self._status_seen.wait()

    async def queued(self):
        request = {"type": PICKUP + "status-request", "from": self.account, "to": [self.mediator], "body": {}}
        status = await quickstart.send_http_message(self.messaging, self.account, request, self.mediator)
        return status["body"]["message_count"]

    async def letters(self):
        return self._letters

    async def batches(self):
        return self._batches

    async def close(self):
        if self._socket_task:
            self._socket_task.cancel()
            await asyncio.wait([self._socket_task])


asyncio.run(serve(Indicio))
