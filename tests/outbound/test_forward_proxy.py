"""HTTPS_PROXY, HTTP_PROXY and NO_PROXY. The proxy, the origins and every address that a name has are on loopback."""

import base64
import ssl
from contextlib import closing
from ipaddress import ip_network

import pytest
from yarl import URL

from bench.ports import free_port
from mediator.didcomm.errors import EnvelopeError, ResolutionBusy
from mediator.didcomm.web import WebFetcher
from mediator.net.addresses import is_public, public_or_in
from mediator.net.http import Cause, NoAnswer, open_session, request
from mediator.net.proxies import Proxies
from mediator.outbound.agents import open_agents
from support.agent import Agent
from support.certificates import write_certificate
from support.dns import Names
from support.forward_proxy import ForwardProxy
from support.waiting import eventually

# Nothing listens there, so only the proxy's table leads to an origin.
ALLOWED, INSIDE = "127.0.0.2", "127.0.0.3"
GUARD = public_or_in([ip_network(ALLOWED)])


@pytest.fixture
def proxy(cleanup, monkeypatch):
    proxy = cleanup.enter_context(closing(ForwardProxy()))
    for name in ("https_proxy", "http_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HTTPS_PROXY", "HTTP_PROXY"):
        monkeypatch.setenv(name, proxy.url.replace("//", "//user:p%40ss@"))
    return proxy


@pytest.fixture
def certificate(tmp_path):
    return write_certificate(tmp_path / "host.pem", "agent", "hooks.test", "google.test")


async def cause(awaitable):
    with pytest.raises(NoAnswer) as caught:
        await awaitable
    return caught.value.cause


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("", ["localhost", "a.localhost", "127.0.0.9", "[::1]"], ["a.test", "10.0.0.1"]),
        ("a.test", ["a.test", "B.A.test", "a.test."], ["ba.test", "a.test.b"]),
        (" .a.test , *.B.test;c.test:444", ["x.a.test", "x.b.test", "c.test:444"], ["c.test"]),
        ("10.0.0.0/8 fd00::/8,[fe80::1]", ["10.2.3.4", "[fd00::1]", "[fe80::1]"], ["11.0.0.1"]),
        ("*", ["a.test", "10.0.0.1"], []),
    ],
)
def test_no_proxy_as_people_type_it(proxy, monkeypatch, no_proxy, direct, proxied):
    monkeypatch.setenv("no_proxy", no_proxy)
    proxies = Proxies.from_environment()
    for scheme in ("https", "http", "wss"):
        assert [host for host in direct + proxied if proxies.for_url(URL(f"{scheme}://{host}"))] == proxied


@pytest.mark.parametrize("value", ["socks5://u:hunter2@a:1080", "http://u:hunter2/@a", "http://"])
def test_a_proxy_that_cannot_be_used_stops_the_start(make_mediator, value):
    done = make_mediator().run("serve", HTTPS_PROXY=value)
    assert done.returncode == 1 and "HTTPS_PROXY" in done.stderr and "hunter2" not in done.stderr


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_the_proxy_is_given_the_checked_address_and_the_origin_its_name(
    proxy, web_server, certificate, scheme
):
    origin = web_server(certificate=certificate if scheme == "https" else None)
    proxy.routes[f"{ALLOWED}:444"] = origin.port
    dns, tls = Names(agent=[INSIDE, ALLOWED]), ssl.create_default_context(cafile=certificate)
    async with open_session(GUARD, 30, dns=dns, tls=tls) as session:
        assert (await request(session, f"{scheme}://agent:444/in", b"{}")).ok
    assert proxy.asked == [f"{ALLOWED}:444"]
    assert proxy.credentials == {base64.b64encode(b"user:p@ss").decode()}
    (received,) = origin.received
    assert received.headers["host"] == "agent:444" and "proxy-authorization" not in received.headers


async def test_a_certificate_is_checked_for_each_name_at_one_address(proxy, web_server, certificate):
    proxy.routes[f"{ALLOWED}:443"] = web_server(certificate=certificate).port
    dns, tls = Names(agent=[ALLOWED], other=[ALLOWED]), ssl.create_default_context(cafile=certificate)
    async with open_session(GUARD, 30, dns=dns, tls=tls) as session:
        assert (await request(session, "https://agent/", max_bytes=10)).ok
        assert await cause(request(session, "https://other/")) is Cause.TLS


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_the_guard_holds_through_the_proxy_and_covers_the_proxy_itself(proxy, monkeypatch, scheme):
    monkeypatch.setenv("NO_PROXY", "direct")
    dns = Names(agent=[INSIDE], direct=["127.0.0.1"])
    async with open_session(GUARD, 30, dns=dns) as session:
        assert await cause(request(session, f"{scheme}://agent/")) is Cause.NOT_ALLOWED
        assert await cause(request(session, f"{scheme}://unknown/")) is Cause.NO_SUCH_HOST
        for host in ("direct", "127.0.0.1"):
            url = f"{scheme}://{host}:{proxy.server_address[1]}/"
            assert await cause(request(session, url)) is Cause.NOT_ALLOWED
        for host in ("127.1", "2130706433", "0x7f.1", "[::ffff:127.0.0.3]", "0.0.0.0"):
            refusals = Cause.NOT_ALLOWED, Cause.BAD_URL, Cause.NO_SUCH_HOST
            assert await cause(request(session, f"{scheme}://{host}:{proxy.server_address[1]}/")) in refusals
    assert proxy.asked == []


async def test_a_did_web_is_fetched_through_it_and_each_redirect_is_checked(proxy, web_server, certificate):
    origin = web_server(lambda _: (200, {}, {"id": "did:web:agent"}), certificate=certificate)
    proxy.routes[f"{ALLOWED}:443"] = origin.port
    dns, tls = Names(agent=[ALLOWED], inside=[INSIDE]), ssl.create_default_context(cafile=certificate)
    assert await WebFetcher(dns, tls, GUARD).fetch("did:web:agent")
    origin.answer = lambda _: (302, {"Location": "https://inside/did.json"})
    with pytest.raises(EnvelopeError, match="no public address"):
        await WebFetcher(dns, tls, GUARD).fetch("did:web:agent")
    with pytest.raises(EnvelopeError, match="no public address"):
        await WebFetcher(dns, tls, is_public).fetch("did:web:agent")
    assert set(proxy.asked) == {f"{ALLOWED}:443"}
    proxy.routes.clear()
    with pytest.raises(ResolutionBusy, match="the proxy"):
        await WebFetcher(dns, tls, GUARD).fetch("did:web:agent")


async def test_an_agent_is_posted_to_through_it(proxy, web_server, monkeypatch):
    origin = web_server()
    proxy.routes[f"{ALLOWED}:444"] = origin.port
    async with open_agents(GUARD, Names(agent=[ALLOWED])) as agents:
        to = await agents.locate("http://agent:444/")
        await agents.knock(to)
        assert (await agents.post(to, b"{}", "application/json")).ok
    assert [received.body for received in origin.received] == [b"{}"]
    for gone in (f"127.0.0.1:{free_port()}", "unknown:3128"):
        monkeypatch.setenv("HTTP_PROXY", gone)
        async with open_agents(GUARD, Names(agent=[ALLOWED])) as agents:
            assert await cause(agents.post(to, b"{}", "application/json")) is Cause.PROXY


def test_behind_a_proxy_a_node_wakes_phones_and_posts_webhooks(
    proxy, start_mediator, web_server, certificate, fcm
):
    hook = web_server(certificate=certificate)
    proxy.routes = {"hooks.test:443": hook.port, "google.test:80": fcm.server.port}
    fcm.write_credentials(token_uri="http://google.test/token")
    node = start_mediator(
        **fcm.settings | {"PUSH_FCM_URL": "http://google.test"},
        HTTPS_PROXY=proxy.url,
        HTTP_PROXY=proxy.url,
        SSL_CERT_FILE=certificate,
        WEBHOOK_URL="https://hooks.test/in",
        WEBHOOK_SECRET="a" * 32,
    )
    wallet = Agent.enrolled(node)
    wallet.ask(
        "push-notifications-fcm/1.0/set-device-info", {"device_token": "t", "device_platform": "android"}
    )
    wallet.receive_mail("one")
    eventually(lambda: fcm.to("t") and hook.received)
    assert set(proxy.asked) == set(proxy.routes)
