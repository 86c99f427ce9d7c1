"""The permissions that `mediator provision --permissions` prints are enough, and give no more than they say."""

import asyncio
import json
import re
import time
import urllib.request
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import nats
import pytest
from typer import Typer
from typer.testing import CliRunner

from bench.ports import free_port
from bridge.errors import Denied
from bridge.link.streams import call
from bridge.names import Names
from bridge.setup.permission_audit import missing_permissions
from bridge.setup.permissions import for_node
from mediator.commands.provision import provision
from mediator.operator.api import ENDPOINTS
from mediator.operator.shapes import API
from support.agent import MEDIATION, Agent, labels, letters
from support.jetstream import events, with_nats
from support.nats_agent import NatsAgent
from support.nats_secrets import Operator
from support.posted_agent import Endpoints
from support.v1_agent import V1Agent
from support.waiting import eventually

TOKEN = "operator-token-for-tests"


def printed(*arguments, **env):
    command = Typer()
    command.command()(provision)
    return CliRunner().invoke(command, ["--permissions", *arguments], env=env, catch_exceptions=False).stdout


def users(**permissions):
    """An administrator, and a user for each printed block. Every password is `pw`."""
    limited = [{"user": name, "password": "pw", "verbatim": text} for name, text in permissions.items()]
    return {"authorization": {"users": [{"user": "admin", "password": "pw"}, *limited]}}


def url_of(server, user):
    return server.url.replace("://", f"://{user}:pw@")


@pytest.fixture
def receiver(cleanup):
    """Refuses the first two webhooks, which is an attempt and its retry."""
    posts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if len(posts) > 2 else 500)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    cleanup.callback(server.server_close)
    cleanup.callback(server.shutdown)
    return f"http://127.0.0.1:{server.server_port}", posts


@pytest.mark.long
def test_everything_runs_under_the_least_permissions(site, start_nodes, receiver, cleanup):
    server = site.server(
        **users(
            node=printed(),
            agent=printed("--role", "agent"),
            audit=printed("--role", "reader", "--name", "audit"),
        )
    )
    admin, (webhook_url, posts) = url_of(server, "admin"), receiver

    async def provision_as_administrator():
        async with site.store(admin):
            pass

    asyncio.run(provision_as_administrator())
    nodes = first, second = start_nodes(
        2,
        url_of(server, "node"),
        OPERATOR_TOKEN=TOKEN,
        WEBHOOK_URL=webhook_url,
        WEBHOOK_SECRET="whsec_" + "c2VjcmV0" * 4,
        WEBHOOK_EVENTS="delivery.failed",
        WEBHOOK_RETRY_SECONDS=0.1,
        OUTBOUND_ALLOW="127.0.0.1",
    )
    used = set()

    def operate(method, path, body=None, **values):
        """At both nodes, one of which has to ask the other."""
        used.add((method, path.partition("?")[0]))
        for node in nodes if method == "GET" else nodes[:1]:
            request = urllib.request.Request(
                node.operator_url + API + path.format(**values),
                body and json.dumps(body).encode(),
                {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"},
                method=method,
            )
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request, timeout=30
            ) as reply:
                answer = json.load(reply)
        return answer

    # Enough wallets to use the other mail streams too, whose permissions all come from one rule.
    bob, *others = [Agent.enrolled(first) for _ in range(6)]
    for wallet in (bob, *others):
        wallet.at(second).receive_mail(*"abcd")
        assert wallet.count() == 4
        wallet.ack(wallet.fetch()[1:2])
        assert wallet.drain() == list("acd")
    assert bob.update("did:example:alias", "add") == "success"
    assert bob.ask(MEDIATION + "recipient-query").body["dids"] == [{"recipient_did": "did:example:alias"}]

    with bob.socket() as socket:
        bob.go_live(socket)
        bob.at(second).receive_mail("live")
        sent_live = letters(bob.next_message(socket))
        assert (labels(sent_live), bob.at(second).ack(sent_live)) == (["live"], 0)

    older = V1Agent.enrolled(first)
    older.at(second).receive_mail("v1")
    assert older.drain() == ["v1"]
    # The first post fails, which is recorded until the second has been taken.
    answers = iter([503])
    posted = cleanup.enter_context(closing(Endpoints())).enrol(first, lambda _: next(answers, 200))
    posted.receive_mail("posted")
    eventually(lambda: posted.taken() == ["posted"])

    inside = NatsAgent.enrolled(first, url=url_of(server, "agent"), inbox_prefix="_INBOX_agent")
    inside.receive_mail("inside")
    assert inside.drain() == ["inside"]
    found = with_nats(
        url_of(server, "agent"),
        lambda c: c.request("$SRV.INFO.mediator", timeout=10),
        inbox_prefix="_INBOX_agent",
    )
    assert json.loads(found.data)["name"] == "mediator"

    assert bob.forward(bob.did, "brief", expires_time=int(time.time()) + 2).status == 200
    eventually(lambda: events(admin, "delivery.failed", reason="expired"))
    failures = eventually(
        lambda: [one for one in operate("GET", "/webhooks")["attempts"] if one["outcome"] == "failed"]
    )
    operate("POST", "/webhooks/{position}/replay", position=failures[0]["position"])
    eventually(lambda: len(posts) == 3 and not operate("GET", "/webhooks")["pending"])
    assert operate("POST", "/webhooks/replay") == {"queued": 0}

    bob.ask("push-notifications-apns/1.0/set-device-info", {"device_token": "a-device"})
    bob.receive_mail(*"xyz")
    mailbox = operate("POST", "/lookup", {"did": bob.did})["mailbox"]
    for path in (
        "/overview",
        "/mailboxes",
        "/mailboxes/{mailbox}",
        "/mailboxes/{mailbox}/messages",
        "/mailboxes/{mailbox}/device",
        *("/events", "/health", "/keys", "/tokens", "/unheard?days=1"),
    ):
        operate("GET", path, mailbox=mailbox)
    operate("GET", "/messages/{message}", message=sent_live[0].id)
    assert operate("POST", "/mailboxes/{mailbox}/purge", mailbox=mailbox)["purged"] == 3
    operate("POST", "/unheard/remove", {"days": 1, "mailboxes": {mailbox: None}})
    bob.update("did:example:wanted", "add")
    name = operate("POST", "/lookup", {"did": "did:example:wanted"})["name"]
    operate("GET", "/names")
    operate("GET", "/names/{name}", name=name)
    operate("POST", "/names/{name}/free?holder={mailbox}", name=name, mailbox=mailbox)
    operate("POST", "/invitations", {"name": "app"})
    operate("GET", "/invitations")
    operate("GET", "/invitations/{name}", name="app")
    operate("DELETE", "/invitations/{name}", name="app")
    operate("POST", "/tokens", {"name": "brief", "scopes": ["read"]})
    operate("DELETE", "/tokens/{name}", name="brief")
    operate("POST", "/mailboxes/{mailbox}/limits", {"messages": 50}, mailbox=mailbox)
    operate("POST", "/mailboxes/{mailbox}/block", mailbox=mailbox)
    operate("POST", "/mailboxes/{mailbox}/unblock", mailbox=mailbox)
    operate("DELETE", "/mailboxes/{mailbox}", mailbox=mailbox)
    assert used == {(endpoint.method, endpoint.path) for endpoint in ENDPOINTS}
    eventually(lambda: len(posts) == 6)

    async def read_events(client):
        reader = await client.jetstream().pull_subscribe("mediator.events.>", "audit", "mediator_EVENTS")
        (batch,) = await reader.fetch(1, timeout=10)
        await batch.ack_sync(10)
        return json.loads(batch.data)

    assert (
        with_nats(url_of(server, "audit"), read_events, inbox_prefix="_INBOX_audit")[0]["specversion"]
        == "1.0"
    )

    assert first.run("keys", "list").returncode == 0
    findings = json.loads(first.run("doctor", "--json").stdout)["findings"]
    statuses = {finding["check"]: finding["status"] for finding in findings}
    assert [statuses[check] for check in ("permissions", "streams", "storage")] == ["ok"] * 3
    assert [node.stop() for node in nodes] == [0, 0]
    assert "Violation" not in server.log


async def test_a_node_cannot_make_change_or_delete_streams(site):
    server = site.server(**users(node=printed()))
    async with site.link(url_of(server, "node")) as link:
        assert "may not create the stream" in await site.refusal(url_of(server, "node"))
        async with site.store(url_of(server, "admin")):
            pass
        for operation in ("CREATE.other", "UPDATE.mediator_MAIL_0", "DELETE.mediator_MAIL_0", "INFO.other"):
            with pytest.raises(Denied):
                await call(link, f"STREAM.{operation}")
    refusal = await site.refusal(url_of(server, "node"), retention_days=15)
    assert re.search("may not update the stream.*administrator.*mediator provision", refusal)
    assert "Publish Violation" in server.log


async def test_in_operator_mode_the_permissions_go_on_a_scoped_signing_key(site, tmp_path):
    least = for_node(Names("mediator"))
    claims = {
        "pub": {"allow": least.publish},
        "sub": {"allow": least.subscribe},
        "resp": {"max": 1, "ttl": 0},
    }
    operator = Operator(scope=claims)
    server = site.server(**operator.config)
    async with site.store(server.url, nats_creds_file=operator.creds(tmp_path / "admin")):
        pass
    scoped = {"nats_creds_file": operator.creds(tmp_path / "scoped", scoped=True)}
    await site.carries_mail(server.url, **scoped)
    assert "may not update" in await site.refusal(server.url, retention_days=15, **scoped)
    in_the_jwt = operator.creds(tmp_path / "long", claims)
    assert "max_control_line" in await site.refusal(server.url, nats_creds_file=in_the_jwt)


async def test_a_user_that_could_hear_no_reply_is_told_so(site):
    server = site.server(**users(node=printed(NATS_PREFIX="other")))
    refusal = await site.refusal(url_of(server, "node"))
    assert re.search("violation for subscription.*provision --permissions", refusal)


@pytest.mark.parametrize("through_leaf", [False, True])
async def test_permissions_with_a_domain_and_a_prefix(site, through_leaf):
    port, people = free_port(), users(node=printed(NATS_DOMAIN="hub", NATS_PREFIX="a-b"))
    server = site.server(jetstream={"domain": "hub"}, leafnodes={"listen": f"127.0.0.1:{port}"}, **people)
    if through_leaf:
        remotes = [{"url": f"nats://admin:pw@127.0.0.1:{port}"}]
        server = site.server(jetstream={"domain": "edge"}, leafnodes={"remotes": remotes}, **people)
        eventually(lambda: "JetStream using domains" in server.log)
    given = {"nats_domain": "hub", "nats_prefix": "a-b"}
    async with site.store(url_of(server, "admin"), **given):
        pass
    await site.carries_mail(url_of(server, "node"), **given)
    async with site.link(url_of(server, "node"), **given) as link:
        assert await missing_permissions(link) == []
    assert "Violation" not in server.log
    assert "may not update" in await site.refusal(url_of(server, "node"), retention_days=15, **given)


@pytest.mark.parametrize(
    ("role", "subjects"),
    [
        ("agent", ["mediator.mail.0.00", "mediator.books", "$JS.API.STREAM.INFO.mediator_MAIL_0"]),
        ("reader", ["mediator.events.x", "$JS.API.CONSUMER.DELETE.mediator_EVENTS.webhook-relay"]),
    ],
)
async def test_agents_and_readers_reach_no_further(site, role, subjects):
    server, refused = site.server(**users(user=printed("--role", role))), []

    async def note(error):
        refused.append(error)

    async with await nats.connect(url_of(server, "user"), error_cb=note) as client:
        for subject in subjects:
            await client.publish(subject)
        for subject in ("_INBOX.mediator.>", "mediator.didcomm"):
            await client.subscribe(subject)
        await client.flush()
        await client.flush()
    assert len(refused) == len(subjects) + 2
