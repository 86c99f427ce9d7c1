import pytest
from faults.system import Cluster

from bridge.link.starting import patiently
from support.site import fill, held, streams_of


@pytest.mark.cluster
async def test_a_store_with_one_copy_on_a_cluster_gets_three(site, tmp_path, cleanup):
    """Snapshots of a single server are restored so."""
    cluster = Cluster(tmp_path, cleanup)
    for server in cluster.servers:
        server.start()

    async def replicas(store):
        return {stream["config"]["num_replicas"] for stream in (await streams_of(store.link)).values()}

    async with site.store(cluster.url, nats_replicas=1) as store:
        mailbox = await fill(store, "did:example:bob", b"kept")
        assert await replicas(store) == {1}
    async with site.store(cluster.url) as store:
        assert await replicas(store) == {3}
        assert [payload for _, payload in await patiently(lambda: held(store, mailbox))] == [b"kept"]
