"""A cluster in which JetStream's answers overtake the news of who listens where."""

import pytest
from faults.system import Cluster
from nats_site import fill, held

from bridge.setup.resealing import dependants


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
