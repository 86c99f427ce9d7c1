"""A device is dropped or replaced only on the wallet's present word."""

from concurrent.futures import ThreadPoolExecutor, wait

import anyio
import pytest

from mediator.outbound.parts import DEVICE, Device
from mediator.outbound.status import device_of
from support.agent import Agent
from support.site import Site, fill
from support.v1_agent import V1Agent

FCM = "push-notifications-fcm/1.0/"


def token_of(wallet):
    info = wallet.ask(FCM + "get-device-info")
    return (info if isinstance(wallet, V1Agent) else info.body)["device_token"]


async def test_a_token_that_is_set_while_the_old_one_is_being_dropped_stays(tmp_path, cleanup):
    site, new = Site(tmp_path, cleanup), Device("fcm", "new")
    async with site.store(site.server().url) as store:
        registry, mailbox = store.registry, await fill(store, "did:example:bob")
        # Each round lets the drop come one step further before the new token is written.
        for steps in range(8):
            await registry.set_part(mailbox, DEVICE, Device, lambda _: Device("fcm", "old"))
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(registry.drop_part, mailbox, DEVICE, Device, lambda found: found != new)
                for _ in range(steps):
                    await registry.part(mailbox, DEVICE, Device)
                await registry.set_part(mailbox, DEVICE, Device, lambda _: new)
            assert await device_of(store, mailbox) == new


def test_a_token_that_is_set_right_after_unregistering_stays(mediator):
    bob = Agent.enrolled(mediator)
    bob.ask(FCM + "set-device-info", {"device_token": "old"})
    with ThreadPoolExecutor() as pool:
        dropped = pool.submit(bob.ask, FCM + "set-device-info", {"device_token": None})
        wait([dropped], 0.1)
        bob.ask(FCM + "set-device-info", {"device_token": "new"})
    assert (dropped.result().body, token_of(bob)) == ({"status": "OK"}, "new")


@pytest.mark.parametrize("kind", [Agent, V1Agent])
def test_a_replayed_request_changes_no_device(mediator, kind):
    bob = kind.enrolled(mediator)
    recorded = [bob.seal(FCM + "set-device-info", {"device_token": token}) for token in (None, "old")]
    assert [bob.post(request).status for request in recorded] == [200, 200]
    assert bob.request(FCM + "set-device-info", {"device_token": "new"}).status == 200
    assert [bob.post(request).status for request in recorded] == [409, 409]
    assert token_of(bob) == "new"
