"""Credo wallets that enrol by a DID alone, after a removal, and after the mediator's keys have changed."""

import asyncio
import json
import ssl
import threading
from contextlib import closing, contextmanager, suppress

import pytest
from interop.interop_wallets import ClientError, Driver, eventually
from interop.v1.v1_clients import CREDO_VERSIONS, HERE, Credo

from bench.ports import free_port
from support.jetstream import stored_mail
from support.nats_secrets import Authority
from support.v1_agent import v1_links
from support.waiting import eventually as until

pytestmark = pytest.mark.interop
pytest_plugins = ["interop.v1.v1_clients"]

each_version = pytest.mark.parametrize("version", CREDO_VERSIONS)


@contextmanager
def tls_in_front_of(port, certificate):
    """Gives the URL of a proxy that ends TLS."""

    async def copy(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def relay(reader, writer):
        from_node, to_node = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, to_node), copy(from_node, writer))

    async def serve():
        with closing(await asyncio.start_server(relay, "127.0.0.1", own_port, ssl=tls)):
            listening.set()
            await asyncio.to_thread(done.wait)

    tls, own_port = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), free_port()
    tls.load_cert_chain(*certificate)
    listening, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=[serve()])
    thread.start()
    try:
        assert listening.wait(30)
        yield f"https://127.0.0.1:{own_port}"
    finally:
        done.set()
        thread.join()


def succeeds(node, *command):
    result = node.run(*command)
    assert result.returncode == 0, result.stderr
    return result.stdout


@each_version
def test_a_wallet_that_knows_only_the_did_web_enrols(make_mediator, tmp_path, cleanup, version):
    node, authority = make_mediator(), Authority(tmp_path, "private")
    node.env["PUBLIC_URL"] = cleanup.enter_context(tls_in_front_of(node.port, authority.issue("edge")))
    command = ["env", f"NODE_EXTRA_CA_CERTS={authority.file}", "node", HERE / "credo.mjs", version]
    driver = Driver(command, tmp_path / "driver.log")
    cleanup.callback(driver.stop)
    wallet, contact = (Credo(driver, path=str(tmp_path / name), strategy="Implicit").start() for name in "ab")
    did = node.start().about["web_did"]
    for one in (wallet, contact):
        one.enrolByDid(did=did)
    contact.meet(wallet)("over TLS")
    eventually(wallet.received, ["over TLS"])


@each_version
def test_a_removed_wallet_enrols_again_on_its_connection(credo, mediator, start_mediator, version):
    node = start_mediator(LABEL="Zoë & Co")
    wallet = credo(version, v1_links(node)[0])
    assert wallet.mediatorLabel() == "Zoë & Co"
    [account] = until(lambda: json.loads(succeeds(node, "mailbox", "list", "--json"))["mailboxes"])
    succeeds(node, "mailbox", "remove", account["id"], "--yes")
    wallet.enrolAgain()
    credo(version, mediator.about["v1_invitation_url"]).meet(wallet)("welcome back")
    eventually(wallet.received, ["welcome back"])


def test_wallets_move_before_the_old_keys_are_retired_and_return_after(credo, mediator, start_mediator):
    node = start_mediator()
    built_in, elsewhere = node.about["v1_invitation_url"], mediator.about["v1_invitation_url"]
    early, late = ([credo(version, built_in) for version in CREDO_VERSIONS] for _ in range(2))
    contact = credo("0.6", elsewhere)
    send = {wallet: contact.meet(wallet) for wallet in early + late}
    until(lambda: stored_mail(node.nats_url) == 0)
    for wallet in early + late:
        wallet.close()
    succeeds(node, "keys", "rotate", "--yes")
    public, _, moving = until(lambda: len(links := v1_links(node)) == 3 and links)

    for wallet in early:
        send[wallet]("to the old account")
        wallet.start(invitation=moving)
        with pytest.raises(ClientError, match="already been received"):
            wallet.accept(invitation=public)
        wallet.collectFromEarlierGrants()
        eventually(wallet.received, ["to the old account"])
        wallet.rotateDids()
        until(lambda: stored_mail(node.nats_url) == 0)
        wallet.close()

    succeeds(node, "keys", "retire", "--yes")
    for wallet in late:
        # A contact acknowledges a rotation to the old DID, which no mail reaches any more.
        send[wallet] = contact.meet(wallet.start(invitation=moving))
    for wallet in early:
        wallet.start()
    for wallet in early + late:
        send[wallet]("under the new keys")
        eventually(wallet.received, ["under the new keys"])
