"""A store that 0.1.0 wrote is migrated once, safely, whatever happens on the way."""

import json
import re
import signal
import tarfile

import anyio
import nats
import pytest
from faults.system import proxy
from msgspec.structs import replace

from bridge import records
from bridge.accounts.records import AccountRecord
from bridge.errors import Unreadable
from bridge.setup.manifest import FORMAT, change_manifest, read_manifest
from bridge.setup.old_nodes import any_node_runs
from mediator.didcomm.dids import alias
from mediator.didcomm.identity import Identity
from mediator.didcomm.keys import PrivateKey
from support.agent import Agent
from support.jetstream import api, mail_streams
from support.releases import source_of
from support.site import ROOT, fill, held
from support.waiting import eventually


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    return source_of("0.1.0", tmp_path_factory.mktemp("first-release"))


@pytest.fixture
def first_store(site):
    """The fixture's store on a server of its own: the settings of a node for it, and what it holds."""
    with tarfile.open(ROOT / "tests" / "fixtures" / "store-v1.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(site.folder)
    expected = json.loads((site.folder / "expected.json").read_text())
    server = site.server(jetstream={"store_dir": str(site.folder / "data" / "nats")})
    settings = expected["settings"] | {
        "NATS_URL": server.url,
        "KEYS_FILE": site.folder / "data" / "keys.json",
    }
    return server, settings, expected


def wallets_of(node, expected):
    for wallet in expected["wallets"]:
        keys = {kid: PrivateKey.from_jwk(jwk) for kid, jwk in wallet["keys"].items()}
        yield Agent(node, Identity(wallet["did"], keys)), wallet


def assert_whole(node, expected):
    for agent, wallet in wallets_of(node, expected):
        assert [item.id for item in agent.fetch()] == list(wallet["mail"])
    assert Agent.enrolled(node).update("did:example:given-up", "add") == "client_error"


def mail_states(url):
    return [(s["state"]["last_seq"], s["state"]["bytes"]) for s in mail_streams(url)]


def registry_subjects(url):
    state = api(url, "STREAM.INFO.mediator_REGISTRY", {"subjects_filter": ">"})["state"]
    return set(state.get("subjects", ()))


def test_two_nodes_migrate_together_and_rewrite_no_mail(first_store, make_mediator):
    server, settings, expected = first_store
    before, key_file = mail_states(server.url), settings["KEYS_FILE"].read_bytes()
    nodes = [make_mediator(**settings).launch() for _ in range(2)]
    for node in nodes:
        assert_whole(node.wait_until_serving(), expected)
        assert not re.search("error|has lost", node.log)
    assert (mail_states(server.url), settings["KEYS_FILE"].read_bytes()) == (before, key_file)

    # What format 2 adds holds for the old account too: an alias, and a removal that leaves no route behind.
    alice, wallet = next(wallets_of(nodes[0], expected))
    for did in (alice.did, wallet["keylist"][0]):
        assert alice.forward(alias(did), "by its alias").status == 200
    routes = {
        subject for subject in registry_subjects(server.url) if re.search(r"\.(route|alias)\.", subject)
    }
    assert nodes[0].run("mailbox", "remove", "--yes", alice.did).returncode == 0
    assert len(routes - registry_subjects(server.url)) == 4 + 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [
        "$JS.API.STREAM.CREATE.mediator_OUTBOUND",
        "mediator.state.manifest",
        "mediator.registry.route.*",
        "mediator.registry.alias.*",
        "mediator.registry.keylist.*",
    ],
)
def test_a_migration_that_is_killed_at_any_write_is_completed(first_store, make_mediator, cleanup, step):
    server, settings, expected = first_store
    link = proxy(server.port, cleanup, nats=True)
    write = link.drop(step)
    killed = make_mediator(**settings | {"NATS_URL": link.nats_url}).launch()
    eventually(lambda: write.dropped, 90)
    killed.kill()
    node = make_mediator(**settings).start()
    assert "migrating the store to format 2" in node.log
    assert_whole(node, expected)
    alice, wallet = next(wallets_of(node, expected))
    assert alice.forward(alias(wallet["keylist"][0]), "by its alias").status == 200


@pytest.mark.long
def test_a_running_first_release_keeps_the_migration_out_and_then_is_kept_out(
    first_release, nats_server, make_mediator, tmp_path
):
    shared = {
        "NATS_URL": nats_server.url,
        "KEYS_FILE": tmp_path / "keys.json",
        "PUBLIC_URL": "http://127.0.0.1:1",
    }
    old, new = make_mediator(**shared, PYTHONPATH=first_release).start(), make_mediator(**shared)
    bob = Agent.enrolled(old)
    bob.receive_mail("from before")
    streams = api(nats_server.url, "STREAM.NAMES")["streams"]
    old.process.send_signal(signal.SIGSTOP)
    assert "Stop every node of 0.1.0" in new.run("provision").stderr
    old.process.send_signal(signal.SIGCONT)
    assert "Stop every node of 0.1.0" in new.run("serve").stderr
    assert (api(nats_server.url, "STREAM.NAMES")["streams"], bob.count()) == (streams, 1)

    old.stop()
    assert bob.at(new.start()).drain() == ["from before"]
    assert "later version" in old.run("serve").stderr


@pytest.mark.slow
async def test_a_monitor_of_all_subjects_is_not_taken_for_a_node(site):
    url = site.server().url
    async with site.store(url):
        pass
    async with await nats.connect(url) as monitor, site.link(url) as link:
        await monitor.subscribe("mediator.>")
        await monitor.flush()
        assert not await any_node_runs(link)
        async with site.store(url, books=True):
            assert await any_node_runs(link)


async def test_an_old_account_gains_its_own_did_at_its_next_request(first_store, make_mediator, site):
    server, settings, expected = first_store
    node = make_mediator(**settings).start()
    alice, _ = next(wallets_of(node, expected))
    async with site.store(
        server.url, **{name.lower(): value for name, value in settings.items() if name != "NATS_URL"}
    ) as store:
        name_hash = store.registry.hash_name(alice.did)
        assert await store.registry.spelling(name_hash) is None
        await anyio.to_thread.run_sync(alice.count)
        assert await store.registry.spelling(name_hash) == alice.did


async def test_a_later_format_that_only_adds_is_served_and_keeps_its_fields(site):
    url, later = site.server().url, {"added": {"by": [1, b"a later version"], 3: None}}
    async with site.store(url) as store:
        mailbox = await fill(store, "did:example:bob", b"kept")
        await store.registry.change(mailbox, lambda account: replace(account, unknown=later))
        await change_manifest(
            store.link, lambda m: replace(m, format=FORMAT + 1, migrated=FORMAT + 1, unknown=later)
        )
    async with site.store(url) as store:
        await store.registry.set_blocked(mailbox, True)
        stored = await store.records.stream.last(f"{store.records.root}account.{mailbox}")
        assert store.records.open(stored, dict)["added"] == later["added"]
        assert store.records.open(stored, AccountRecord).blocked
        assert [payload for _, payload in await held(store, mailbox)] == [b"kept"]
        await change_manifest(store.link, lambda manifest: replace(manifest, resealed=0))
        manifest = await read_manifest(store.link)
        assert (manifest.format, manifest.unknown) == (FORMAT + 1, later)
        await change_manifest(store.link, lambda manifest: replace(manifest, oldest_reader=FORMAT + 1))
    assert "later version" in await site.refusal(url)


def test_a_sealed_record_names_its_key(site):
    one, both = (
        records.StoreKeys({1: b"1" * 32}, b"m" * 32),
        records.StoreKeys({1: b"1" * 32, 2: b"2" * 32}, b"m" * 32),
    )
    assert both.open(one.seal("old", "here"), "here", str) == "old"
    sealed = both.seal("new", "here")
    assert records.generation_of(sealed) == 2
    with pytest.raises(Unreadable, match="generation 2, which the key file lacks"):
        one.open(sealed, "here", str)
