"""otel-config.yaml, unedited, in a real collector."""

import json
import re
import subprocess
from contextlib import closing
from types import SimpleNamespace

import pytest

from bench.ports import free_port
from support.agent import Agent
from support.backups import Follower
from support.programs import ROOT, listening, needs, request
from support.receivers import Collector, attributes_of
from support.waiting import eventually

SHIPPED = f"--config={ROOT / 'otel-config.yaml'}"
MARKER = "PLANTED-7f3a"


@pytest.fixture
def collector(tmp_path, cleanup):
    """A second file, merged as the stacks merge theirs, moves the ports and adds a backend for traces and logs."""
    backend = cleanup.enter_context(closing(Collector()))
    ports = SimpleNamespace(**{name: free_port() for name in ("grpc", "http", "prometheus", "health")})
    at = {name: {"endpoint": f"127.0.0.1:{port}"} for name, port in vars(ports).items()}
    overlay = {
        "receivers": {"otlp": {"protocols": {"grpc": at["grpc"], "http": at["http"]}}},
        "exporters": {"prometheus": at["prometheus"], "otlp_http": {"endpoint": backend.url}},
        "extensions": {"health_check": at["health"]},
        "service": {
            "pipelines": {signal: {"exporters": ["debug", "otlp_http"]} for signal in ("traces", "logs")},
            "telemetry": {"metrics": {"level": "none"}},
        },
    }
    (tmp_path / "overlay.yaml").write_text(json.dumps(overlay))
    cleanup.enter_context(listening(ports.http, "otelcol", SHIPPED, f"--config={tmp_path / 'overlay.yaml'}"))
    eventually(lambda: request(ports.health, "/").status == 200)

    def scraped():
        return request(ports.prometheus, "/metrics").text

    def everything():
        return scraped().encode() + b"".join(body for _, _, body in backend.exports)

    return SimpleNamespace(ports=ports, backend=backend, scraped=scraped, everything=everything)


@needs("otelcol")
def test_the_stacks_configuration_is_valid():
    overlay = f"--config={ROOT / 'compose' / 'telemetry' / 'to-jaeger.yaml'}"
    subprocess.run(["otelcol", "validate", SHIPPED, overlay], check=True)


@needs("otelcol")
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_mediators_traces_metrics_and_logs_come_out(collector, start_mediator, cleanup, protocol):
    backend, port = collector.backend, getattr(collector.ports, protocol.partition("/")[0])
    destination = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
    }
    node = start_mediator(
        **backend.settings | destination, OTEL_TRACES_SAMPLER="always_on", LOG_LEVEL="debug"
    )
    bob = Agent.enrolled(node)
    bob.receive_mail(MARKER)
    assert bob.forward(f"did:example:{MARKER}", MARKER).status == 404
    with bob.socket():
        assert bob.drain() == [MARKER]

    (ack,) = eventually(lambda: backend.spans("ack"))
    assert attributes_of(ack)["messaging.system"] == "nats" and len(ack.links) == 1
    eventually(lambda: any("unknown_recipient" in record.body.string_value for record in backend.logs()))
    Follower(node, node.folder / "backup", cleanup).start().catch_up()
    page = (ROOT / "docs" / "telemetry.md").read_text()
    documented = set(re.findall(r"^\| `mediator\.\S+` \| `(mediator_\w+)`", page, re.MULTILINE))
    eventually(
        lambda: set(re.findall(r"^# TYPE (mediator_\w+)", collector.scraped(), re.MULTILINE)) == documented
    )
    eventually(
        lambda: re.search(r"^mediator_messages_acknowledged_total\{.*\} 1$", collector.scraped(), re.M)
    )
    assert MARKER.encode() not in collector.everything() and bob.did.encode() not in collector.everything()


@needs("otelcol")
def test_attributes_that_are_not_allowed_are_removed(collector):
    """The mediator sends none, so this is sent in its place."""
    given = {"mediator.mailbox.id": "kept", "did": MARKER}
    attributes = [{"key": key, "value": {"stringValue": text}} for key, text in given.items()]
    span = {"traceId": "1" * 32, "spanId": "2" * 16, "name": "send", "attributes": attributes}
    span["events"] = [{"name": "exception", "attributes": attributes}]
    metric = {"name": "planted", "gauge": {"dataPoints": [{"asInt": 1, "attributes": attributes}]}}
    for signal, export in {
        "traces": {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]},
        "metrics": {"resourceMetrics": [{"scopeMetrics": [{"metrics": [metric]}]}]},
        "logs": {"resourceLogs": [{"scopeLogs": [{"logRecords": [{"attributes": attributes}]}]}]},
    }.items():
        path, body = f"/v1/{signal}", json.dumps(export)
        assert (
            request(collector.ports.http, path, "POST", body, Content_Type="application/json").status == 200
        )

    for (item,) in (eventually(collector.backend.spans), eventually(collector.backend.logs)):
        assert attributes_of(item) == {"mediator.mailbox.id": "kept"}
    eventually(lambda: 'mediator_mailbox_id="kept"' in collector.scraped())
    assert MARKER.encode() not in collector.everything()
