"""Plants a marker wherever a peer can write, then searches everything that the mediator writes."""

import base64
import hashlib
import json
import socket
import time
from contextlib import closing, contextmanager
from functools import partial

import nats
import pytest
from anyio.from_thread import start_blocking_portal
from websockets.exceptions import ConnectionClosed

from mediator.didcomm.encoding import to_base64url
from mediator.didcomm.identity import Identity
from mediator.didcomm.v1.keys import Keypair
from mediator.didcomm.v2.message import Attachment, AttachmentData
from mediator.didcomm.v2.rotation import make_from_prior
from support.agent import MEDIATION, PICKUP, Agent, letter, letters
from support.fcm import Fcm, error
from support.jetstream import events, mail_streams
from support.receivers import Collector, HttpReceiver
from support.v1_agent import V1Agent
from support.waiting import eventually
from support.web_server import WebServer

MARK = "peerwrotethis7x"
TRACE = "5eed" * 8
# Put where the operator's own text is allowed, to show that the search reads the real output.
PLANTED = "plantedonpurpose"
PEER_INBOX = "_PEER"
PUSH = "push-notifications-fcm/1.0/set-device-info"


def spellings(secret):
    yield from (secret, secret.upper(), secret.hex().encode(), secret.hex().upper().encode())
    yield hashlib.sha256(secret).hexdigest().encode()
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        # Inside a longer text it can begin at three offsets, and its neighbours colour both ends.
        for offset in range(3):
            yield encode(bytes(offset) + secret)[4:-4]


def found_in(data, secrets):
    """What surrounds each secret that is there."""
    hits = (data.find(spelling) for secret in secrets for spelling in spellings(secret))
    return [data[max(0, hit - 60) : hit + 60] for hit in hits if hit >= 0]


@pytest.mark.parametrize("encode", [bytes, base64.b64encode, base64.urlsafe_b64encode, base64.b16encode])
def test_the_search_finds_a_marker_in_any_spelling(encode):
    for offset in range(3):
        assert found_in(encode(b"\xff" * offset + MARK.encode() + b"\xff"), [MARK.encode()])
    assert not found_in(encode(b"nothing that a peer wrote"), [MARK.encode()])


def mark(field):
    return f"{MARK}-{field}"


def headers(**more):
    names = ("id", "thid", "pthid", "created_time", "expires_time", "typ")
    return {name: mark(name) for name in names} | {"ack": [mark("ack")]} | more


def http_headers():
    names = ("User-Agent", "Host", "Origin", "Referer", "Cookie", "Authorization", "Content-Type", "Accept")
    return {name: mark(name) for name in (*names, "X-Forwarded-For", "Forwarded", mark("name"))} | {
        "traceparent": f"00-{TRACE}-{TRACE[:16]}-01",
        "tracestate": f"k={mark('tracestate')}",
        "baggage": f"k={mark('baggage')}",
    }


class V1Peers:
    """A wallet on a socket with a phone, and an agent whose endpoint first refuses its mail."""

    def __init__(self, node, keys, endpoint):
        self.node, self.keys, self.endpoint = node, keys, endpoint
        self.alias = Keypair.generate().public
        own = {name: value for name, value in http_headers().items() if name != "Content-Type"}
        self.wallet = V1Agent(node, keys[0], **own)
        self.agent = V1Agent(node, keys[1], endpoint=f"{endpoint.url}/{mark('path')}?{mark('query')}", **own)

    def secrets(self):
        verkeys = [self.alias, *(key.public for key in self.keys)]
        texts = (text for key in verkeys for text in (key.base58, key.did.removeprefix("did:key:")))
        return [*(key.point for key in verkeys), *map(str.encode, texts), self.endpoint.url.encode()]

    def send(self, agent, name, fields=None):
        marked = {"comment": MARK, "label": MARK, mark("key"): MARK, "~l10n": {"locale": MARK}}
        return agent.request(name, marked | (fields or {}), thid=mark("thid"), pthid=mark("pthid")).status

    def enrol(self):
        wallet, agent = self.wallet, self.agent
        wallet.take_response(wallet.post(wallet.handshake_request()).message)
        agent.post(agent.handshake_request())
        agent.take_response(agent.open(eventually(lambda: self.endpoint.received)[0].body))
        for peer in (wallet, agent):
            assert self.send(peer, "coordinate-mediation/1.0/mediate-request") == 200
        assert wallet.update(self.alias.base58, "add") == "success"
        assert self.send(wallet, PUSH, {"device_token": mark("dead-token"), "device_platform": MARK}) == 200

    def send_and_collect(self):
        wallet = self.wallet
        assert wallet.forward(self.alias.did, mark("v1")).status == 200
        eventually(lambda: not wallet.ask(PUSH.replace("set-", "get-"))["device_token"])
        assert wallet.ack([*wallet.fetch(), mark("message-id")]) == 0
        with wallet.socket() as implicit:
            wallet.answers_pings = True
            wallet.go_implicit(implicit)
            assert wallet.forward(self.alias.base58, mark("implicit")).status == 200
            assert wallet.next_label(implicit) == mark("implicit")
            wallet.answer({"@id": mark("ping id")})
            wallet.answer(wallet.open(implicit.recv(30)))
            eventually(lambda: wallet.count() == 0)
        assert wallet.forward(self.agent.did, mark("posted")).status == 200
        eventually(
            lambda: (
                [post.status for post in self.endpoint.received if MARK.encode() in post.body][1:] == [200]
            )
        )

    def be_refused(self):
        wallet, stranger = self.wallet, V1Agent(self.node)
        assert wallet.forward(Keypair.generate().public.base58, mark("lost")).status == 404
        refused = [
            wallet.forward(mark("to"), mark("lost")).status,
            self.send(wallet, f"{mark('protocol')}/1.0/{mark('type')}"),
            self.send(wallet, "messagepickup/2.0/delivery-request", {"limit": mark("limit")}),
            self.send(wallet, PUSH, {"device_token": f"{MARK}\n"}),
            self.send(stranger, "didexchange/1.1/request", {"did": f"did:peer:4{MARK}"}),
            self.send(
                stranger, "connections/1.0/request", {"connection": {"DID": MARK, "DIDDoc": {"id": MARK}}}
            ),
        ]
        sound = json.loads(wallet.seal("trust_ping/1.0/ping"))
        refused += [wallet.post(json.dumps(sound | {name: mark(name)}).encode()).status for name in sound]
        assert set(refused) <= {400, 403, 404}, refused
        self.send(wallet, "notification/1.0/problem-report", {"description": {"code": MARK, "en": MARK}})


class Peers:
    def __init__(self, node, identities):
        self.node, self.identities = node, identities
        self.wallet, self.rival, self.stranger, self.successor = (
            Agent(node, identity, **http_headers()) for identity in identities
        )
        self.alias = f"did:example:{mark('alias')}"

    def secrets(self):
        keys = [key.public.multikey for identity in self.identities for key in identity.keys.values()]
        dids = [identity.did for identity in self.identities]
        return [bytes.fromhex(TRACE), *(text.encode() for text in (MARK, self.alias, *keys, *dids))]

    def expect(self, status, agent, name, body=None, **more):
        answer = agent.post(agent.seal(name, body, **headers(**more)), f"/?{mark('query')}")
        assert answer.status == status, (name, answer.problem)
        return answer

    def forward(self, to, label, size=0, **more):
        names = ("id", "media_type", "format", "filename", "description")
        data = AttachmentData(
            base64=to_base64url(letter(mark(label), size)), links=[mark("links")], hash=MARK
        )
        attachment = Attachment(data=data, **{name: mark(name) for name in names})
        envelope = self.stranger.seal(
            "routing/2.0/forward",
            {"next": to, mark("key"): MARK},
            attachments=[attachment],
            **headers(**more),
        )
        return self.stranger.post(envelope).status

    def enrol_and_register(self):
        for agent in (self.wallet, self.rival):
            self.expect(200, agent, MEDIATION + "mediate-request", {mark("key"): mark("value")})
        self.expect(200, self.stranger, MEDIATION + "mediate-request")  # Denied: it is not on the allow-list.
        assert self.wallet.update(self.alias, "add") == "success"
        assert self.rival.update(self.alias, "add") == "client_error"
        assert self.wallet.update(mark("not-a-did"), mark("action")) == "client_error"
        self.expect(200, self.wallet, MEDIATION + "recipient-query")
        self.expect(200, self.wallet, "trust-ping/2.0/ping", {"comment": MARK})
        self.expect(200, self.wallet, "report-problem/2.0/problem-report", {"code": MARK, "args": [MARK]})
        self.expect(200, self.wallet, PUSH, {"device_token": mark("token"), "device_platform": MARK})
        # Its endpoint is not in OUTBOUND_ALLOW, so the reply is not posted.
        self.wallet.request("trust-ping/2.0/ping", return_route="none")
        queries = {"queries": [{"feature-type": MARK, "match": MARK}]}
        self.expect(200, self.wallet, "discover-features/2.0/queries", queries, return_route=MARK)

    def send_and_collect(self):
        assert self.forward(f"{self.alias}#{MARK}", "collected") == 200
        for _ in range(6):
            batch = self.wallet.fetch(recipient_did=self.alias)
        assert self.wallet.ack([*batch, mark("message-id")]) == 0
        assert self.forward(self.rival.did, "expires", expires_time=time.time() + 3) == 200
        assert [self.forward(self.alias, f"kept-{n}") for n in range(3)] == [200, 200, 429]

    def be_refused(self, own_port):
        wallet = self.wallet
        assert self.forward(f"did:example:{mark('unknown')}", "lost") == 404
        assert self.forward(mark("next"), "lost") == 400
        assert self.forward(self.alias, "late", expires_time=1) == 400
        assert self.forward(self.alias, "large", 100_000) == 413
        self.expect(400, wallet, f"{mark('protocol')}/1.0/{mark('type')}")
        self.expect(400, wallet, PICKUP + "delivery-request", {"limit": mark("limit")})
        self.expect(400, wallet, PICKUP + "status-request", {"recipient_did": mark("scope")})
        self.expect(400, wallet, PICKUP + "status-request", from_prior=mark("from_prior"))
        self.expect(400, wallet, PICKUP + "status-request", from_=f"did:example:{mark('from')}")
        self.expect(403, self.stranger, PICKUP + "status-request")
        self.expect(403, wallet, PICKUP + "status-request", anonymous=True, to=[self.node.did, self.alias])

        sound = json.loads(wallet.seal(PICKUP + "status-request"))
        protected = json.loads(base64.urlsafe_b64decode(sound["protected"] + "=="))
        senders = [f"did:{method}:{MARK}#{MARK}" for method in ("key", "peer", "example")]
        senders.append(f"did:web:127.0.0.1%3A{own_port}:{MARK}#{MARK}")
        changes = [{name: mark(name)} for name in (*protected, "crit", "zip")]
        changes += [{"skid": did, "apu": to_base64url(did.encode())} for did in senders]
        envelopes = [
            *(sound | {"protected": to_base64url(json.dumps(protected | c).encode())} for c in changes),
            *(sound | {name: mark(name)} for name in sound),
            sound
            | {"recipients": [{"header": {"kid": f"did:example:{MARK}#{MARK}"}, "encrypted_key": MARK}]},
            {"id": MARK, "type": MARK, "body": {MARK: MARK}},
            {
                "payload": MARK,
                "signatures": [{"protected": MARK, "signature": MARK, "header": {"kid": MARK}}],
            },
        ]
        for body in (*(json.dumps(envelope).encode() for envelope in envelopes), b"\xff" + MARK.encode()):
            assert wallet.post(body).status == 400, body

    def misuse_http(self):
        assert self.node.get(f"/{mark('path')}", **http_headers())[0] == 404
        assert self.node.get(f"/?_oob={MARK}&_oobid={MARK}", **http_headers())[0] < 500
        for request in (
            f"{MARK} /{MARK} HTTP/1.1\r\n\r\n",
            f"POST / HTTP/1.1\r\nContent-Length: {MARK}\r\n\r\n",
            f"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{MARK}\r\n",
            f"GET /ws HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: {MARK}\r\n\r\n",
            f"POST / HTTP/1.1\r\nContent-Length: 1000\r\n\r\n{MARK}",
        ):
            with socket.create_connection(("127.0.0.1", self.node.port), 30) as connection:
                connection.sendall(request.encode())
                connection.shutdown(socket.SHUT_WR)
                connection.recv(1024)

    def use_sockets(self):
        extra = {name: value for name, value in http_headers().items() if name != "Host"}
        with self.rival.socket(additional_headers=extra, subprotocols=[MARK]) as live:
            self.rival.go_live(live)
            assert self.forward(self.rival.did, "sent-live") == 200
            eventually(
                lambda: mark("sent-live") in [item.label for item in letters(self.rival.next_message(live))]
            )
            live.ping(MARK).wait(30)
            live.send(mark("frame"))
            live.recv(30)
            live.close(4000, mark("close-reason"))
        with self.rival.socket() as failing:
            failing.close(1011, mark("error-reason"))
        for frame in (b"\xff" + MARK.encode(), MARK.encode() * 10_000):
            with self.rival.socket() as broken, pytest.raises(ConnectionClosed):
                broken.send(frame, text=True)
                for _ in range(2):
                    broken.recv(30)

    def use_nats(self, request):
        own = {"traceparent": http_headers()["traceparent"], "Nats-Msg-Id": MARK, MARK: MARK}
        envelope = self.stranger.wrap(self.alias, letter(mark("over-nats")), **headers())
        assert [request(body, own).headers["Mediator-Status"] for body in (envelope, MARK.encode())] == [
            "429",
            "400",
        ]
        self.wallet.ack(self.wallet.fetch(1))
        assert request(envelope, own).headers["Mediator-Status"] == "200"

    def rotate(self):
        from_prior = make_from_prior(self.wallet.identity, self.successor.did)
        self.expect(200, self.successor, PICKUP + "status-request", from_prior=from_prior)


@contextmanager
def nats_peer(url):
    """Gives all that passes through the server, bar the peer's own requests and answers, and a way to send one."""
    seen, edge = [], f"{PLANTED}.didcomm"

    async def note(msg):
        if msg.subject != edge and not msg.subject.startswith(PEER_INBOX):
            seen.append(f"{msg.subject} {msg.reply} {msg.headers} ".encode() + msg.data)

    with start_blocking_portal() as portal:
        client = portal.call(partial(nats.connect, url, inbox_prefix=f"{PEER_INBOX}.{MARK}"))
        try:
            portal.call(partial(client.subscribe, ">", cb=note))
            portal.call(client.flush)
            yield seen, lambda body, own: portal.call(partial(client.request, edge, body, 30, headers=own))
        finally:
            portal.call(client.close)


def files_under(*folders):
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return b"".join(bytes(path) + path.read_bytes() for path in paths)


@pytest.mark.parametrize(("protocol", "log_format"), [("http/protobuf", "text"), ("grpc", "json")])
def test_nothing_that_a_peer_wrote_comes_out(
    start_mediator, nats_server, cleanup, tmp_path, protocol, log_format
):
    sink = cleanup.enter_context(closing(Collector(protocol)))
    hook = cleanup.enter_context(
        closing(HttpReceiver(lambda post: 500 if "denied" in post.event["type"] else 200))
    )
    traffic, request = cleanup.enter_context(nats_peer(nats_server.url))
    fcm = cleanup.enter_context(closing(Fcm(tmp_path)))
    fcm.answers[mark("dead-token")] = [error(404, "UNREGISTERED", message=mark("dead-token"))]
    refusals = [(500, {mark("header"): MARK}, MARK)]

    def answer(post):
        return refusals.pop() if refusals and MARK.encode() in post.body else 200

    # On a host of its own. In base64, the search cannot tell a port from the mediator's neighbouring one.
    endpoint = cleanup.enter_context(closing(WebServer(answer, host="127.0.0.3")))
    inside = cleanup.enter_context(closing(WebServer(host="127.0.0.2")))
    identities = [Identity.generate([f"{inside.url}/{mark('endpoint')}"]) for _ in range(4)]
    v1_keys = [Keypair.generate() for _ in range(2)]
    allowed = [identities[0].did, identities[1].did, *(key.public.did for key in v1_keys)]
    node = start_mediator(
        **sink.settings | hook.settings | {"WEBHOOK_URL": f"{hook.url}/{PLANTED}"},
        **fcm.settings,
        OUTBOUND_ALLOW="127.0.0.1,127.0.0.3",
        NATS_URL=nats_server.url,
        NATS_PREFIX=PLANTED,
        DATA_DIR=PLANTED,
        OTEL_RESOURCE_ATTRIBUTES=f"deployment.environment.name={PLANTED}",
        OTEL_TRACES_SAMPLER="always_on",
        LOG_LEVEL="debug",
        LOG_FORMAT=log_format,
        WEBHOOK_EVENTS="*",
        WEBHOOK_RETRY_SECONDS=0,
        TRUSTED_PROXIES="127.0.0.1",
        MAILBOX_MAX_MESSAGES=2,
        ENVELOPE_MAX_BYTES="64KiB",
        REGISTRATION="allowlist",
        REGISTRATION_ALLOWLIST=",".join(allowed),
    )

    peers = Peers(node, identities)
    peers.enrol_and_register()
    peers.send_and_collect()
    peers.be_refused(hook.port)
    peers.misuse_http()
    peers.use_sockets()
    peers.use_nats(request)
    peers.rotate()
    v1_peers = V1Peers(node, v1_keys, endpoint)
    v1_peers.enrol()
    v1_peers.send_and_collect()
    v1_peers.be_refused()
    eventually(lambda: fcm.to(mark("token")) and "OUTBOUND_ALLOW" in node.log)

    def labels(found):
        kinds = (
            (event["type"].removeprefix("mediator.").removesuffix(".v1"), event["data"]) for event in found
        )
        return {data.get("reason") or kind.removeprefix("delivery.") for kind, data in kinds}

    expected = {
        "accepted",
        "waiting",
        "delivered",
        "acknowledged",
        "push.sent",
        "push.failed",
        "endpoint.failed",
    }
    expected |= {"mediation.granted", "mediation.denied", "registration.conflict"}
    expected |= {
        "expired",
        "already_expired",
        "mailbox_full",
        "too_large",
        "unknown_recipient",
        "unacknowledged",
    }
    eventually(lambda: labels(post.event for post in hook.posts) == expected)
    eventually(lambda: sink.value("webhooks.failed") and sink.value("sockets.closed") >= 4)
    eventually(lambda: all(map(sink.spans, ("send", "receive", "process", "ack"))))
    logged = events(nats_server.url, prefix=PLANTED)
    assert sum(stream["state"]["messages"] for stream in mail_streams(nats_server.url, PLANTED)) == 3

    nats_server.stop()
    assert peers.forward(peers.alias, "during-an-outage") == 503
    eventually(lambda: any("unavailable" in record.body.string_value for record in sink.logs()))
    assert node.stop() == 0
    if log_format == "json":
        assert all(json.loads(line).keys() >= {"time", "level", "message"} for line in node.log.splitlines())

    def exported(signal):
        return b"".join(f"{meta}".encode() + body for kind, meta, body in sink.exports if kind == signal)

    outputs = {
        **{f"OTLP {signal}": exported(signal) for signal in ("traces", "metrics", "logs")},
        "standard output and error": node.log.encode(),
        "webhooks": b"".join(f"{post.path} {post.headers}".encode() + post.body for post in hook.posts),
        "NATS subjects, headers and bodies": b"".join(traffic),
        "the store's files and the node's": files_under(nats_server.folder, node.folder / PLANTED),
    }
    assert [place for place, data in outputs.items() if not found_in(data, [PLANTED.encode()])] == []
    outputs["events"] = json.dumps(logged).encode()
    assert labels(logged) == expected and "refused a request: malformed" in node.log
    outputs["pushes"] = json.dumps([push.message | {"token": ""} for push in fcm.pushes]).encode()
    secrets = [
        *peers.secrets(),
        *v1_peers.secrets(),
        inside.url.encode(),
        *map(str.encode, fcm.access_tokens),
    ]
    assert {place: hits for place, data in outputs.items() if (hits := found_in(data, secrets))} == {}
