"""The cluster's Caddyfile, in a real Caddy."""

import os
from types import SimpleNamespace

from bench.ports import free_port
from support.agent import Agent
from support.programs import ROOT, listening, needs, request
from support.waiting import eventually

ORIGIN = "https://wallet.example"


@needs("caddy")
def test_a_browser_can_read_what_the_proxy_passes_on_and_what_it_refuses(tmp_path, start_mediator, cleanup):
    node, port = start_mediator(), free_port()
    config = (ROOT / "compose" / "Caddyfile").read_text()
    for shipped, here in {
        "\n:8080 {": f"\n:{port} {{\n\tbind 127.0.0.1",
        "mediator-1:8080": f"127.0.0.1:{free_port()}",
        "mediator-2:8080": f"127.0.0.1:{node.port}",
        "lb_try_duration 5s": "lb_try_duration 1s",
    }.items():
        assert shipped in config
        config = config.replace(shipped, here)
    (tmp_path / "Caddyfile").write_text(config)
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    cleanup.enter_context(listening(port, "caddy", "run", cwd=tmp_path, env=environment))

    def as_a_browser():
        asked = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "content-type"}
        preflight = request(port, "/", "OPTIONS", Origin=ORIGIN, **asked)
        assert preflight.status in (200, 204)
        assert "POST" in preflight.headers["Access-Control-Allow-Methods"]
        assert preflight.headers["Access-Control-Allow-Headers"] in ("content-type", "*")
        answer = request(port, "/", "POST", b"{}", Origin=ORIGIN)
        for response in (preflight, answer):
            # A browser rejects the header if it comes twice.
            assert response.headers.get_all("Access-Control-Allow-Origin") == ["*"]
        assert "retry-after" in answer.headers["Access-Control-Expose-Headers"].lower()
        return answer

    eventually(lambda: request(port, "/readyz").status == 200)
    bob = Agent.enrolled(SimpleNamespace(port=port, did=node.did))
    bob.receive_mail("one")
    assert bob.drain() == ["one"]
    assert as_a_browser().status == 400

    node.stop()
    refusal = as_a_browser()
    assert (refusal.status, refusal.headers["Retry-After"]) == (503, "5")
