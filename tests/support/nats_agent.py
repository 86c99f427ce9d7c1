"""The bare test agent, over the NATS transport."""

from support.agent import Agent, Answer
from support.jetstream import with_nats


class NatsAgent(Agent):
    """`options` are those of its connection to NATS."""

    def __init__(self, node, identity=None, url=None, **options):
        super().__init__(node, identity)
        self._url, self._options = url or node.nats_url, options

    def post(self, body):
        reply = with_nats(
            self._url, lambda client: client.request("mediator.didcomm", body, timeout=30), **self._options
        )
        return Answer(int(reply.headers["Mediator-Status"]), reply.headers, reply.data, self)
