"""A cluster in which JetStream's answers overtake the news of who listens where."""

from functools import partial

import pytest
from faults.system import Cluster

from bridge.link.starting import patiently
from bridge.link.streams import Stream, call
from bridge.setup.rotation.resealing import dependants
from support.site import fill, held


@pytest.mark.cluster
async def test_the_whole_store_is_read_although_new_consumers_become_known_late(site, tmp_path, cleanup):
    cluster = Cluster(tmp_path, cleanup).start()
    lags = cluster.announce_late("$JS.API.CONSUMER.MSG.NEXT")
    async with site.store(cluster.url) as store:
        mailboxes = [await fill(store, f"did:example:{number}", b"mail") for number in range(24)]
        [generation] = (await dependants(store)).values()
        assert sorted(entry.mailbox for entry in generation.mail) == sorted(mailboxes)
        assert any(lag.held for lag in lags)
        assert [payload for _, payload in await held(store, mailboxes[0])] == [b"mail"]


@pytest.mark.cluster
async def test_a_write_waits_for_a_stream_to_become_known(site, tmp_path, cleanup, monkeypatch):
    monkeypatch.setattr("bridge.timing.NEW_LEADER_SECONDS", 30)
    cluster = Cluster(tmp_path, cleanup).start()
    lags = cluster.announce_late("late")
    async with site.link(cluster.servers[0].url) as link:
        # The cluster places a stream by the load, so some of them land on another server than ours.
        for name in (f"late{number}" for number in range(6)):
            await patiently(partial(call, link, f"STREAM.CREATE.{name}", {"name": name}))
            assert await Stream(link, name).append(name, b"once") == 1
    assert any(lag.held for lag in lags)
