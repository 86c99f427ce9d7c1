"""The stacks as real versions of Compose read them, which takes no Docker engine."""

import json
import os
import shutil
import subprocess

import pytest

from support.programs import ROOT, needs

VERSIONS = ("compose-oldest", "compose-2.32.4", "compose-newest")
NATS_SERVERS = {"nats-1", "nats-2", "nats-3"}
COMMON = {"config": set(), "setup": {"config"}} | {
    name: {"config"} for name in ("collector", "jaeger", "prometheus", "grafana")
}
WAITS_FOR = {
    "compose.yaml": COMMON | {"nats": {"setup"}, "mediator": {"nats"}},
    "cluster.yaml": COMMON
    | {server: {"setup"} for server in NATS_SERVERS}
    | {"mediator-1": NATS_SERVERS, "mediator-2": NATS_SERVERS, "proxy": {"mediator-1", "mediator-2"}},
}


def as_read(program, path):
    command = [program, "--file", path, "--profile", "observability", "config", "--format", "json"]
    printed = subprocess.check_output(command, env={"PATH": os.environ["PATH"], "RATE_LIMIT": "7"})
    services = json.loads(printed)["services"]
    # The versions differ in whether they print a default, and a variable that is unset.
    for service in services.values():
        service["environment"] = {name: text for name, text in service.get("environment", {}).items() if text}
        for volume in service.get("volumes", []):
            volume.pop("bind", None)
    return services


@needs(*VERSIONS)
@pytest.mark.parametrize("file", WAITS_FOR)
def test_every_version_reads_the_same_stack(tmp_path, file):
    shutil.copytree(ROOT / "compose", tmp_path / "compose")
    (tmp_path / "compose" / ".env").write_text(
        "CONSOLE_PORT=9001\nRETENTION_DAYS=3\nOTEL_SERVICE_NAME=ours\n"
    )
    oldest, *later = (as_read(program, tmp_path / "compose" / file) for program in VERSIONS)
    assert later == [oldest, oldest]
    assert {name: set(service.get("depends_on", ())) for name, service in oldest.items()} == WAITS_FOR[file]

    nodes = [service for name, service in oldest.items() if name.startswith("mediator")]
    for node, console in zip(nodes, ("9001", "8082"), strict=False):
        given = node["environment"]
        assert (given["RETENTION_DAYS"], given["RATE_LIMIT"], given["OTEL_SERVICE_NAME"]) == (
            "3",
            "7",
            "ours",
        )
        assert given["OPERATOR_URL"] == f"http://127.0.0.1:{console}"
        edge = {8080: "8080"} if len(nodes) == 1 else {}
        assert {port["target"]: port["published"] for port in node["ports"]} == edge | {8081: console}


@needs("compose-oldest")
def test_the_oldest_version_is_the_one_promised():
    version = subprocess.check_output(["compose-oldest", "version", "--short"], text=True).strip()
    assert f"Compose {version} or later" in (ROOT / "docs" / "deployment.md").read_text()
