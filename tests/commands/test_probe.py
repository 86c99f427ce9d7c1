"""`mediator probe` against a real node, and against what can be wrong in front of one."""

import json
import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bench.ports import free_port
from support.jetstream import mail_streams
from support.node import Node
from support.waiting import eventually
from support.web_server import WebServer

V2 = ["v2 enrol", "v2 send", "v2 collect", "v2 acknowledge"]
V1 = ["v1 connect", "v1 enrol", "v1 open socket", "v1 send", "v1 collect", "v1 acknowledge"]


@pytest.fixture
def probe(tmp_path):
    """Runs in a folder of its own, with none of the node's settings or files."""

    def run(*arguments):
        done = Node(tmp_path / "outside").run("probe", *map(str, arguments), "--json")
        report = json.loads(done.stdout)
        assert done.returncode == (0 if report["ok"] else 1), done.stderr
        return report

    return run


def errors(report):
    return {step["name"]: step["error"] for step in report["steps"] if step["error"]}


def mailboxes(node):
    return json.loads(node.run("mailbox", "list", "--json").stdout)["mailboxes"]


def test_with_a_state_file_every_run_uses_the_same_two_accounts(start_mediator, probe, tmp_path):
    node, state = start_mediator(), tmp_path / "probe.json"
    for _ in range(3):
        report = probe(node.url, "--state", state)
        assert report["ok"] and [step["name"] for step in report["steps"]] == ["discover", *V2, *V1]
        assert all(step["milliseconds"] > 0 for step in report["steps"])
    assert state.stat().st_mode & 0o777 == 0o600 and json.loads(state.read_text())["version"] == 1
    assert sum(stream["state"]["messages"] for stream in mail_streams(node.nats_url)) == 0
    eventually(lambda: len(mailboxes(node)) == 2)
    assert node.run("keys", "rotate", "--yes").returncode == 0
    eventually(lambda: json.loads(node.get("/")[1])["did"] != node.did)
    assert probe(node.url, "--state", state)["ok"]
    assert len(mailboxes(node)) == 2


def test_the_table_ends_with_the_verdict(mediator):
    done = mediator.run("probe", mediator.url + "/")
    assert done.returncode == 0 and done.stdout.splitlines()[-1] == "Mail flows."


def test_it_dials_the_address_that_wallets_are_given(start_mediator, probe):
    node = start_mediator(PUBLIC_URL=f"http://127.0.0.1:{free_port()}")
    report = probe(node.url)
    assert report["failed"] == ["v2 enrol", "v1 connect"]
    assert all("could not connect" in error for error in errors(report).values())


class PlainHttpFront(BaseHTTPRequestHandler):
    """A reverse proxy that drops `Upgrade`, as nginx does unless it is told otherwise."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name: self.headers[name] for name in ("Accept", "Content-Type") if name in self.headers}
        with closing(HTTPConnection("127.0.0.1", self.port)) as node:
            node.request(self.command, self.path, body, headers)
            answer = node.getresponse()
            self.send_response(answer.status)
            self.end_headers()
            self.wfile.write(answer.read())

    do_GET = do_POST


def test_a_proxy_that_passes_no_websocket_fails_that_step_alone(make_mediator, probe, cleanup):
    node = make_mediator()
    front = ThreadingHTTPServer(("127.0.0.1", 0), type("Front", (PlainHttpFront,), {"port": node.port}))
    threading.Thread(target=front.serve_forever, daemon=True).start()
    cleanup.callback(front.server_close)
    cleanup.callback(front.shutdown)
    url = f"http://127.0.0.1:{front.server_port}"
    node.env["PUBLIC_URL"] = url
    node.start()
    assert list(errors(report := probe(url))) == ["v1 open socket"]
    assert "WebSockets" in errors(report)["v1 open socket"]


def test_something_else_at_the_address_is_named(probe, cleanup):
    server = cleanup.enter_context(closing(WebServer(lambda _: (200, {}, {"hello": 1}))))
    assert "is not a mediator" in errors(probe(server.url))["discover"]
    server.answer = lambda _: 502
    assert "HTTP 502" in errors(probe(server.url))["discover"]


def test_where_registration_is_closed_it_takes_an_invitation(start_mediator, probe, tmp_path):
    node, state = start_mediator(REGISTRATION="invitation"), tmp_path / "probe.json"
    refused = errors(probe(node.url, "--state", state))
    assert list(refused) == ["v2 enrol", "v1 enrol"]
    assert all("Give an invitation" in error for error in refused.values())
    for link in ("invitation_url", "v1_invitation_url"):
        report = probe(json.loads(node.run("invite", "--json").stdout)[link], "--state", state)
    assert report["ok"]
    assert probe(node.url, "--state", state)["ok"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["mediator.test"], "http://"),
        (["http://127.0.0.1:1/?oob=eyJ"], "cut short"),
        (["http://127.0.0.1:1", "--state", "."], "cannot be used"),
        (["http://127.0.0.1:1", "--state", __file__], "not a probe's state file"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, cause):
    done = Node(tmp_path).run("probe", *arguments)
    assert done.returncode == 1 and cause in done.stderr and "Traceback" not in done.stderr
