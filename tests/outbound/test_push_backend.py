"""examples/push_backend.py, run as docs/push.md says."""

import os
import subprocess
import sys
from pathlib import Path

from bench.ports import free_port
from bridge.setup.embedded.server import stop_with_parent
from support.agent import Agent
from support.waiting import eventually

EXAMPLE = Path(__file__).parents[2] / "examples" / "push_backend.py"
SECRET = "whsec_" + "cHVzaGVz" * 4


def test_a_backend_turns_the_waiting_webhook_into_a_push_for_that_device(start_mediator, web_server, cleanup):
    gateway, port = web_server(), free_port()
    node = start_mediator(WEBHOOK_URL=f"http://127.0.0.1:{port}/", WEBHOOK_SECRET=SECRET)
    made = node.run("tokens", "create", "push", "--scope", "device")
    assert made.returncode == 0, made.stderr
    environment = {
        "DEVICE_LOOKUP_TOKEN": made.stdout.strip(),
        "WEBHOOK_SECRET": SECRET,
        "APP_BUNDLE_ID": "org.example.wallet",
        "OPERATOR_URL": node.operator_url,
        "GATEWAY_URL": gateway.url,
        "PORT": str(port),
    }
    backend = subprocess.Popen(
        [sys.executable, EXAMPLE], env=os.environ | environment, preexec_fn=stop_with_parent
    )
    cleanup.callback(backend.wait)
    cleanup.callback(backend.terminate)

    without_device, iphone = Agent.enrolled(node), Agent.enrolled(node)
    iphone.ask("push-notifications-apns/1.0/set-device-info", {"device_token": "0a1b2c"})
    for wallet in (without_device, iphone):
        wallet.receive_mail("one")
    (received,) = eventually(lambda: list(gateway.received), 60)
    (push,) = received.json["notifications"]
    assert (received.path, push["tokens"], push["topic"]) == ("/api/push", ["0a1b2c"], "org.example.wallet")
