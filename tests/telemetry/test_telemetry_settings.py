import ast
import json
import logging
import os
import re
from pathlib import Path

import pytest
import yaml

from bridge.errors import SetupError
from mediator.protocols import problems
from mediator.telemetry.attributes import ALLOWED, allowed
from mediator.telemetry.counts import REFUSALS
from mediator.telemetry.environment import SAMPLING_RATE, Destination, read_plan
from mediator.telemetry.logs import safe_message

ROOT = Path(__file__).parents[2]
ENDPOINT = "http://127.0.0.1:1"


@pytest.fixture
def plan(monkeypatch):
    def read(**variables):
        given = {"EXPORTER_OTLP_ENDPOINT": ENDPOINT} | variables
        monkeypatch.setattr(os, "environ", {f"OTEL_{name}": value for name, value in given.items()})
        return read_plan()

    return read


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("EXPORTER_OTLP_ENDPOINT", "collector:4318"),
        ("EXPORTER_OTLP_ENDPOINT", "http://collector:port"),
        ("EXPORTER_OTLP_LOGS_ENDPOINT", "https://user:s3cret@collector"),
        ("EXPORTER_OTLP_HEADERS", "Authorization: Bearer s3cret"),
        ("EXPORTER_OTLP_CERTIFICATE", "no/such/file.pem"),
    ],
)
def test_a_bad_destination_is_refused_by_name(plan, name, value):
    with pytest.raises(SetupError, match=f"^OTEL_{name}: expected") as refusal:
        plan(**{name: value})
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("EXPORTER_OTLP_LOGS_PROTOCOL", "http/json"),
        ("EXPORTER_OTLP_TIMEOUT", "10"),
        ("EXPORTER_OTLP_TRACES_TIMEOUT", "10s"),
        ("EXPORTER_OTLP_COMPRESSION", "zstd"),
        ("EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "deltas"),
        ("EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION", "base2_exponential_bucket_histogram"),
        ("METRICS_EXEMPLAR_FILTER", "trace_based"),
        ("METRICS_EXPORTER", "otlp, prometheus"),
        ("TRACES_EXPORTER", "zipkin"),
        ("LOGS_EXPORTER", "console,otlp"),
        ("TRACES_SAMPLER", "parentbased_jaeger_remote"),
        ("TRACES_SAMPLER_ARG", "5%"),
        ("TRACES_SAMPLER_ARG", "5"),
        ("TRACES_SAMPLER_ARG", "nan"),
        ("METRIC_EXPORT_INTERVAL", "15"),
        ("BSP_SCHEDULE_DELAY", "5s"),
        ("BSP_EXPORT_TIMEOUT", "0"),
        ("BSP_MAX_EXPORT_BATCH_SIZE", "4096"),
        ("SPAN_LINK_COUNT_LIMIT", "-1"),
        ("RESOURCE_ATTRIBUTES", "production"),
        ("SDK_DISABLED", "yes"),
        ("CONFIG_FILE", "otel-config.yaml"),
    ],
)
def test_any_other_value_that_cannot_be_used_gets_one_warning_and_counts_as_unset(plan, caplog, name, value):
    usual = plan()
    assert plan(**{name: value}) == usual
    assert os.environ.get(f"OTEL_{name}") != value
    # As a worker does, in the environment that it inherits.
    assert read_plan() == usual
    (warning,) = caplog.records
    assert warning.levelno == logging.WARNING and warning.getMessage().startswith(f"OTEL_{name}")


def test_values_at_the_edge_of_the_specification_are_used(plan, caplog):
    assert plan(EXPORTER_OTLP_TIMEOUT="0").destinations["LOGS"].timeout_seconds > 86_400
    plan(SPAN_LINK_COUNT_LIMIT="0", BSP_MAX_QUEUE_SIZE="100")
    assert os.environ["OTEL_SPAN_LINK_COUNT_LIMIT"] == "0"
    assert os.environ["OTEL_BSP_MAX_EXPORT_BATCH_SIZE"] == "100"
    assert caplog.records == []


def test_asking_for_prometheus_alone_sends_no_metrics_over_otlp(plan, caplog):
    assert set(plan(METRICS_EXPORTER="prometheus").destinations) == {"TRACES", "LOGS"}
    assert "scrape /metrics" in caplog.text


def test_a_bad_endpoint_stops_the_start(make_mediator):
    result = make_mediator(OTEL_EXPORTER_OTLP_ENDPOINT="localhost").run("serve")
    assert result.returncode == 1
    assert "OTEL_EXPORTER_OTLP_ENDPOINT: expected a URL" in result.stderr and "Traceback" not in result.stderr


def test_which_signals_are_exported(plan):
    assert plan(EXPORTER_OTLP_ENDPOINT=" ") is None
    assert plan(SDK_DISABLED="TRUE") is None
    assert set(plan(LOGS_EXPORTER="none", TRACES_SAMPLER="always_off").destinations) == {"METRICS"}
    assert set(plan(EXPORTER_OTLP_ENDPOINT="", EXPORTER_OTLP_LOGS_ENDPOINT=ENDPOINT).destinations) == {"LOGS"}
    mixed = plan(EXPORTER_OTLP_TRACES_PROTOCOL=" gRPC ", EXPORTER_OTLP_TIMEOUT="2500", BSP_MAX_QUEUE_SIZE="")
    assert mixed.destinations["TRACES"] == Destination(grpc=True, timeout_seconds=2.5, gzip=False)
    assert not mixed.destinations["LOGS"].grpc


def test_the_sampling_rate(plan):
    assert plan().sampling_rate == SAMPLING_RATE
    assert plan(TRACES_SAMPLER_ARG="0.5").sampling_rate == 0.5
    assert plan(TRACES_SAMPLER="parentbased_traceidratio", TRACES_SAMPLER_ARG="0.25").sampling_rate == 0.25
    assert plan(TRACES_SAMPLER="traceidratio").sampling_rate == 1
    assert plan(TRACES_SAMPLER="always_on", TRACES_SAMPLER_ARG="0.25").sampling_rate == 1


@pytest.mark.parametrize("endpoint", ["", ENDPOINT])
def test_a_serving_node_loads_the_sdk_only_to_export(start_mediator, endpoint):
    node = start_mediator(PYTHONPROFILEIMPORTTIME=1, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)
    packages = set(re.findall(r"^import time:.*\| +(\w+)", node.log, re.MULTILINE))
    assert "uvicorn" in packages
    assert packages & {"opentelemetry", "grpc"} == ({"opentelemetry"} if endpoint else set())


def test_the_collector_filters_every_signal_by_the_same_allow_list():
    assert allowed({"error.type": "Kept", "exception.message": "dropped"}) == {"error.type": "Kept"}
    config = yaml.safe_load((ROOT / "otel-config.yaml").read_text())
    transform = config["processors"]["transform/allow_list"]
    for signal, item in (("trace", "span"), ("metric", "datapoint"), ("log", "log")):
        statement = transform[f"{signal}_statements"][0]["statements"][0]
        keys = re.fullmatch(rf"keep_keys\({item}\.attributes, (\[.*\])\)", statement)[1]
        assert set(json.loads(keys)) == ALLOWED
        pipeline = config["service"]["pipelines"][f"{signal}s"]
        assert pipeline["processors"][:2] == ["memory_limiter", "transform/allow_list"]
        assert all(name in config[kind] for kind, names in pipeline.items() for name in names)


def test_every_refusal_has_a_series_and_every_attribute_is_documented():
    calls = (
        node
        for node in ast.walk(ast.parse(Path(problems.__file__).read_text()))
        if isinstance(node, ast.Call)
    )
    assert {call.args[0].value for call in calls if ast.unparse(call.func) == "Problem"} == set(REFUSALS)
    page = (ROOT / "docs" / "telemetry.md").read_text()
    assert [name for name in (*REFUSALS, *ALLOWED) if f"`{name}`" not in page] == []


@pytest.mark.parametrize(("message", "arguments"), [("got %r", ("PLANTED",)), ("got 'PLANTED'", ())])
def test_a_library_cannot_log_what_it_was_given(message, arguments):
    error = ValueError("PLANTED")
    record = logging.LogRecord(
        "asyncio", logging.ERROR, "x.py", 1, message, arguments, (ValueError, error, None)
    )
    assert "PLANTED" in record.getMessage()
    assert "PLANTED" not in safe_message(record) and "ValueError" in safe_message(record)
