"""Someone with no key, who has recorded every request and sends them again."""

import http.client
import random
import time
from contextlib import suppress

import nats.errors
from websockets.exceptions import WebSocketException

from support.agent import Agent
from support.jetstream import with_nats

from .history import HOARDER, addressee

# Mail that is handed to one address is kept from no other.
_ADDRESS = {"X-Forwarded-For": "192.0.2.1"}
_LISTENING_SECONDS = 0.5
# By default, a client tries a server that is down for two minutes.
_AT_ONCE = {"max_reconnect_attempts": 1, "reconnect_time_wait": 0}
_FAILURES = OSError, http.client.HTTPException, WebSocketException, nats.errors.Error


class Stranger:
    def __init__(self, name, system, history, seed):
        self.system, self.history = system, history
        self.random = random.Random(f"{seed} {name}")
        self._agents = [Agent(node, **_ADDRESS) for node in system.nodes]

    def _choose(self):
        """A client first, so that those which seldom ask count as much. Half of the time, a request that failed."""
        requests = self.random.choice(list(self.history.requests.values()))
        unanswered = [request for request in requests if not request.answered]
        return self.random.choice(unanswered if unanswered and self.random.random() < 0.5 else requests)

    def _would_spoil_the_run(self, label):
        """A second copy of undelivered mail would hide the loss of the first, and a hoarder's would fill the store."""
        undelivered = label in self.history.accepted and label not in self.history.delivered()
        return undelivered or addressee(label).startswith(HOARDER)

    def replay(self):
        request, send = (
            self._choose(),
            self.random.choice((self._over_http, self._on_socket, self._over_nats)),
        )
        if request.label:
            if self._would_spoil_the_run(request.label):
                return
            self.history.sent(request.label)
        kind = f"{send.__name__.rpartition('_')[2]}, {'answered' if request.answered else 'unanswered'}"
        with suppress(*_FAILURES):
            send(request)
            self.history.replays.append(kind)

    def _over_http(self, request):
        self.random.choice(self._agents).post(request.envelope)

    def _over_nats(self, request):
        url = self.random.choice(self.system.nats_urls)
        with_nats(
            url, lambda client: client.request("mediator.didcomm", request.envelope, timeout=2), **_AT_ONCE
        )

    def _on_socket(self, request):
        """It answers ping frames, as every WebSocket library does."""
        # Read before the replay, since the wallet's own copy may still be on its way.
        reader = None if request.answered else request.unconfirming_wallet
        options = {"additional_headers": _ADDRESS, "max_queue": None, "close_timeout": 2}
        with self.random.choice(self._agents).socket(**options) as socket:
            socket.send(request.envelope)
            time.sleep(_LISTENING_SECONDS)
        # A closed socket still gives what it had received. The run, not the stranger, has the wallet's key.
        for frame in socket if reader else ():
            if "label" in (message := reader.open(frame)):
                self.history.intercepted.add(message["label"])
