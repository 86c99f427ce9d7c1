"""Prometheus answers a misspelt name with silence, so every name in a query is checked here."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from mediator.telemetry.attributes import ALLOWED
from mediator.telemetry.counts import POST_OUTCOMES, PUSH_OUTCOMES, REFUSALS
from support.programs import needs

ROOT = Path(__file__).parents[2]
TELEMETRY = ROOT / "compose" / "telemetry"
(GROUP,) = yaml.safe_load((TELEMETRY / "alerts.yaml").read_text())["groups"]
PANELS = json.loads((TELEMETRY / "dashboard.json").read_text())["panels"]


def emitted():
    """From the reference, which the telemetry tests hold equal to what a real node exports."""
    rows = re.findall(
        r"^\| `mediator\.\S+` \| `(\w+)`( \(histogram\))?",
        (ROOT / "docs" / "telemetry.md").read_text(),
        re.MULTILINE,
    )
    return {name + ("_bucket" if histogram else "") for name, histogram in rows}


@pytest.mark.parametrize("file", ["alerts.yaml", "dashboard.json"])
def test_queries_name_only_what_the_mediator_emits(file):
    named = set(re.findall(r"\bmediator_\w+", (TELEMETRY / file).read_text()))
    labels = {attribute.replace(".", "_") for attribute in ALLOWED}
    assert named and named - emitted() - labels == set()


@pytest.mark.parametrize(
    ("metric", "values"),
    [("refusals", REFUSALS), ("pushes", PUSH_OUTCOMES), ("endpoint_posts", POST_OUTCOMES)],
)
def test_alerts_name_only_real_values_of_a_label(metric, values):
    queries = " ".join(rule["expr"] for rule in GROUP["rules"])
    choices = re.findall(rf'mediator_{metric}_total{{\w+=~?"(.*?)"', queries)
    assert choices and set("|".join(choices).split("|")) <= set(values)


def test_panels_use_the_provisioned_data_source():
    (source,) = yaml.safe_load((TELEMETRY / "grafana/datasources/mediator.yaml").read_text())["datasources"]
    assert {panel["datasource"]["uid"] for panel in PANELS} == {source["uid"]}


def test_every_alert_is_documented():
    page = (ROOT / "docs" / "telemetry.md").read_text()
    critical, warnings = re.search(r"- Critical:(.*)- Warnings:(.*)", page, re.DOTALL).groups()
    for severity, text in (("critical", critical), ("warning", warnings)):
        rules = [rule["alert"] for rule in GROUP["rules"] if rule["labels"]["severity"] == severity]
        assert re.findall(r"`(Mediator\w+)`", text) == rules


@needs("promtool")
def test_alerts_fire_on_faults_and_not_on_waiting_mail():
    subprocess.run(["promtool", "test", "rules", Path(__file__).with_name("alert_cases.yaml")], check=True)
