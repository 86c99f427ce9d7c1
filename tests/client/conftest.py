from contextlib import AsyncExitStack

import pytest

from mediator.client import Wallet
from mediator.client.mailbox import RemoteMailbox


@pytest.fixture
async def wallet(mediator):
    """Makes wallets that stay open until the test ends."""
    async with AsyncExitStack() as stack:

        async def make(*args, at=mediator, enrol=True, **options):
            made = await stack.enter_async_context(Wallet(at.url, *args, **options))
            if enrol:
                await made.enrol()
            return made

        yield make


@pytest.fixture
def pickups(monkeypatch):
    """How many envelopes each delivery-request of the test has brought."""
    sizes, request = [], RemoteMailbox.request

    async def counted(*args, **options):
        reply = await request(*args, **options)
        sizes.append(len(reply.attachments))
        return reply

    monkeypatch.setattr(RemoteMailbox, "request", counted)
    return sizes
