"""`GET /metrics` on the operator's port."""

import json
import re
import signal
from urllib.parse import quote, urlsplit

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from bench.ports import free_port
from support.agent import Agent
from support.backups import Follower
from support.programs import ROOT, listening, needs, request
from support.waiting import eventually

TOKEN = "a-token-for-this-test-only-0123456789"


def scrape(node):
    response = request(urlsplit(node.operator_url).port, "/metrics", Authorization=f"Bearer {TOKEN}")
    assert response.status == 200 and response.headers["Content-Type"].startswith("text/plain")
    return response.text


def by_worker(node, name):
    samples = (sample for family in text_string_to_metric_families(scrape(node)) for sample in family.samples)
    return {sample.labels.get("worker"): sample.value for sample in samples if sample.name == name}


@pytest.fixture
def busy_node(start_mediator, nats_server):
    """With a worker, a wallet and how much mail that was sent, some through each process."""
    node = start_mediator("--workers", "2", OPERATOR_TOKEN=TOKEN, NATS_URL=nats_server.url)
    eventually(lambda: len(by_worker(node, "mediator_nats_connected")) == 2, 90)
    bob = Agent.enrolled(node)
    bob.receive_mail(*map(str, range(30)))
    with bob.socket():
        bob.ack(bob.fetch(5))
    return node


def test_a_scrape_shows_every_process_and_goes_on_without_nats_or_a_worker(busy_node, nats_server, cleanup):
    node = busy_node
    assert request(urlsplit(node.operator_url).port, "/metrics").status == 401
    assert node.get("/metrics")[0] == 404
    stored = by_worker(node, "mediator_messages_stored_total")
    assert stored.keys() == {"0", "1"} and sum(stored.values()) == 30 and all(stored.values())
    eventually(lambda: by_worker(node, "mediator_mail_depth") == {None: 25})
    Follower(node, node.folder / "backup", cleanup).start().catch_up()
    page = (ROOT / "docs" / "telemetry.md").read_text()
    documented = set(re.findall(r"^\| `mediator\.\S+` \| `(mediator_\w+)`", page, re.MULTILINE))
    eventually(lambda: set(re.findall(r"^# TYPE (\w+)", scrape(node), re.MULTILINE)) == documented)

    (worker,) = (
        one for one in psutil.Process(node.process.pid).children() if "spawn_main" in str(one.cmdline())
    )
    worker.send_signal(signal.SIGKILL)
    eventually(lambda: by_worker(node, "mediator_messages_stored_total") == stored | {"1": 0}, 90, every=0.5)

    nats_server.kill()
    eventually(lambda: by_worker(node, "mediator_nats_connected") == {"0": 0, "1": 0})
    assert by_worker(node, "mediator_mail_depth") == {}


@needs("prometheus")
def test_prometheus_scrapes_it_and_answers_the_dashboard(busy_node, tmp_path, cleanup):
    port, telemetry = free_port(), ROOT / "compose" / "telemetry"
    target = {"targets": [urlsplit(busy_node.operator_url).netloc]}
    job = {"job_name": "mediator", "authorization": {"credentials": TOKEN}, "static_configs": [target]}
    config = {
        "global": {"scrape_interval": "1s"},
        "rule_files": [str(telemetry / "alerts.yaml")],
        "scrape_configs": [job],
    }
    (tmp_path / "prometheus.yaml").write_text(json.dumps(config))
    options = (
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=tsdb",
        f"--web.listen-address=127.0.0.1:{port}",
    )
    cleanup.enter_context(listening(port, "prometheus", *options, cwd=tmp_path))
    eventually(lambda: request(port, "/-/ready").status == 200)

    def query(expression):
        answer = json.loads(request(port, f"/api/v1/query?query={quote(expression)}").text)
        return [float(series["value"][1]) for series in answer["data"]["result"]]

    for expression, value in {
        "sum(mediator_messages_stored_total)": 30,
        "count(mediator_nats_connected == 1)": 2,
        "max(mediator_mail_depth)": 25,
        'sum(mediator_request_duration_seconds_bucket{mediator_request_type="forward", le="+Inf"})': 30,
        "sum(mediator_messages_time_to_ack_seconds_count)": 5,
    }.items():
        eventually(lambda: query(expression) == [value], 60, every=0.5)  # noqa: B023
    for panel in json.loads((telemetry / "dashboard.json").read_text())["panels"]:
        for expression in (target["expr"].replace("$__rate_interval", "1m") for target in panel["targets"]):
            eventually(lambda: query(expression) or print(expression), every=0.5)  # noqa: B023
