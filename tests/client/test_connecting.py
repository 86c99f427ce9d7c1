"""The ways in which a wallet names its mediator."""

import json

import pytest
from wallet_tools import Inbox, mail, receiving, run, take, until

from mediator.client import Nats, NoRoute, Refused, TooLarge, Wallet, WalletError, identity_from_jwks
from mediator.client.keyring import mediator_of
from mediator.commands.demo import temporary_mediator
from mediator.didcomm.identity import Identity, web_document
from mediator.didcomm.keys import PrivateKey
from mediator.net.http import Answer
from mediator.runtime.node import Stop
from support.nats_server import NatsServer
from support.node import Node

AGENT = {"publish": {"allow": ["mediator.didcomm"]}, "subscribe": {"allow": ["_INBOX_issuer.>"]}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    users = [{"user": "node", "password": "n"}, {"user": "issuer", "password": "i", "permissions": AGENT}]
    server = NatsServer(tmp_path_factory.mktemp("nats"), authorization={"users": users}).start()
    yield server
    server.kill()


@pytest.fixture(scope="module")
def node(server, tmp_path_factory):
    url = server.url.replace("//", "//node:n@")
    node = Node(tmp_path_factory.mktemp("node"), NATS_URL=url, ENVELOPE_MAX_BYTES=2**20).start()
    yield node
    node.stop()


@pytest.fixture
def inside(server):
    return Nats(server.url.replace("//", "//issuer:i@"), name="issuer")


@pytest.mark.parametrize("way", ["did", "nist_did", "invitation_url"])
async def test_by_did_or_invitation(wallet, mediator, way):
    alice = await wallet()
    async with Wallet(f" {mediator.about[way]}\n") as bob:
        assert mediator_of(await bob.enrol()) == mediator.did
        assert (await bob.info()).limits == mediator.about["limits"]
        await mail(alice, bob, [1])
        await bob.reply(await take(bob), {"n": 2})
    assert await alice.drain(Inbox()) == 1


async def test_a_did_is_not_given_up_for_what_its_url_says(mediator):
    async with Wallet(Identity.generate([mediator.url]).did) as bob:
        with pytest.raises(Refused, match=r"e\.p\.trust\.crypto"):
            await bob.enrol()


@pytest.mark.parametrize(
    ("where", "reason"),
    [
        ("did:example:m", "not supported"),
        ("{url}/?_oob=eyJ0eXBl", "cut short"),
        ("{url}/?oob=e30", "DIDComm v1"),
    ],
)
async def test_what_names_no_mediator(mediator, where, reason):
    with pytest.raises(NoRoute, match=reason):
        async with Wallet(where.format(url=mediator.url)) as bob:
            await bob.enrol()


@pytest.mark.long
async def test_a_single_use_invitation_in_each_form(start_mediator):
    node = start_mediator(REGISTRATION="invitation")
    for form in "Code", "DID", "Invitation":
        given = next(
            line.split()[1] for line in (await run(node, "invite")).splitlines() if line.startswith(form)
        )
        where, code = (node.url, given) if form == "Code" else (given, None)
        async with Wallet(where) as bob, Wallet(where) as late:
            assert mediator_of(await bob.enrol(code)) == node.did
            with pytest.raises(Refused, match="refused: 'mediate-deny'"):
                await late.enrol(code)


async def test_over_nats_with_an_agents_permissions(wallet, node, server, inside, monkeypatch):
    async with Wallet(inside, patience=90) as bob:
        with monkeypatch.context() as patch:
            patch.setattr("mediator.client.transport.request", None)
            await bob.enrol()
            inbox = Inbox()
            async with receiving(bob, inbox, interval=0.05):
                assert (await bob.send(bob.addresses[0], {"n": 1})).receipt
                await until(lambda: inbox == [1])
                server.kill()
                server.start()
                await mail(bob, bob, [2])
                await until(lambda: inbox == [1, 2])
            with pytest.raises(TooLarge):
                await mail(bob, bob, ["x" * 600_000])


async def test_an_envelope_that_nats_cannot_carry_is_fetched_over_http(wallet, node, inside):
    alice, inbox = await wallet(at=node, enrol=False), Inbox()
    async with Wallet(inside) as bob:
        await bob.enrol()
        with pytest.raises(TooLarge) as refusal:
            await mail(alice, bob, ["x" * 600_000])
        largest = "x" * (600_000 - (refusal.value.size - refusal.value.limit) * 9 // 16 - 64)
        await mail(alice, bob, [largest, "small"])
        await bob.drain(inbox)
    assert inbox == [largest, "small"]


async def test_nats_says_what_is_wrong(node, server, inside):
    for access, reason in (server.url, "credentials"), (Nats(inside.url), "Give the name"):
        async with Wallet(access) as bob:
            with pytest.raises(WalletError, match=reason) as error:
                await bob.enrol()
            assert not error.value.passing


async def test_a_did_web_of_the_callers(monkeypatch):
    """The mediator runs in this process, since it fetches a did:web from public addresses only."""
    own = Identity.web(
        "did:web:issuer.example", [PrivateKey.generate("X25519")], PrivateKey.generate("Ed25519")
    )
    identity = identity_from_jwks(own.did, {kid: key.to_jwk() for kid, key in own.keys.items()})
    async with temporary_mediator(Stop()) as running, Wallet(running.url) as holder:
        document = web_document(own, [(await holder.info()).did])

        async def published(_session, url, **_):
            assert str(url) == "https://issuer.example/.well-known/did.json"
            return Answer(200, {}, json.dumps(document).encode())

        monkeypatch.setattr("mediator.didcomm.web.request", published)
        async with Wallet(running.url, identity=identity) as issuer:
            assert await issuer.enrol() == own.did
            await holder.enrol()
            await holder.send(own.did, {"n": 1})
            await issuer.reply(await take(issuer), {"n": 2})
            assert (await take(holder)).sender == own.did
