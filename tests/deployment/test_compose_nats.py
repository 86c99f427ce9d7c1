"""The compose stacks' NATS configuration and credentials, against a real server."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import nats.errors
import pytest
import yaml

from bench.ports import free_port
from bridge.setup.embedded.server import TIMER_SLACK_NANOSECONDS, find_server, stop_with_parent
from support.agent import Agent
from support.jetstream import api

SHIPPED = Path(__file__).parents[2] / "compose" / "nats"
make_credentials = runpy.run_path(str(SHIPPED / "prepare.py"))["make_credentials"]
ROUTES = ["nats-1:6222", "nats-2:6222", "nats-3:6222"]


@pytest.fixture
def volumes(tmp_path):
    """The shipped files and fresh credentials, laid out as in the container."""
    (tmp_path / "nats-auth").mkdir()
    shutil.copytree(SHIPPED, tmp_path / "mediator" / "nats")
    make_credentials(tmp_path, ROUTES)
    return tmp_path


@pytest.mark.parametrize("config", ["server.conf", "cluster.conf"])
def test_nats_accepts_the_configuration(volumes, config):
    command = [find_server(), "-t", "--config", volumes / "mediator" / "nats" / config]
    checked = subprocess.run(command, env=os.environ | {"HOSTNAME": "nats-1"}, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="timer slack is Linux's")
def test_the_server_gets_the_same_timer_slack_in_compose_as_when_embedded(tmp_path, start_mediator):
    noted, wrapper = tmp_path / "slack", tmp_path / "nats-server"
    wrapper.write_text(f'#!/bin/sh\ncat /proc/self/timerslack_ns > {noted}\nexec {find_server()} "$@"\n')
    wrapper.chmod(0o700)
    path = f"{tmp_path}:{os.environ['PATH']}"

    entrypoint = yaml.safe_load((SHIPPED.parent / "base.yaml").read_text())["services"]["nats"]["entrypoint"]
    command = [*(word.replace("$$", "$") for word in entrypoint), "--version"]
    assert "nats-server: v" in subprocess.check_output(command, env={"PATH": path}, text=True)
    assert int(noted.read_text()) == TIMER_SLACK_NANOSECONDS

    start_mediator(PATH=path)
    assert int(noted.read_text()) == TIMER_SLACK_NANOSECONDS


def test_credentials_are_private_kept_and_differ_between_installations(volumes, tmp_path_factory):
    def made(folder):
        make_credentials(folder, ROUTES)
        files = [*folder.glob("keys/*"), *folder.glob("nats-auth/*")]
        assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
        return {file.read_text() for file in files}

    other = tmp_path_factory.mktemp("other")
    (other / "nats-auth").mkdir()
    assert made(volumes) == made(volumes)
    assert made(volumes).isdisjoint(made(other))


def test_the_server_admits_only_the_mediator_and_syncs_every_write(volumes, cleanup, start_mediator):
    port, monitor = free_port(), free_port()
    url = f"nats://127.0.0.1:{port}"
    path = volumes / "mediator" / "nats" / "server.conf"
    config = path.read_text()
    for shipped, here in {
        "port: 4222": f"listen: 127.0.0.1:{port}",
        "0.0.0.0:8222": f"127.0.0.1:{monitor}",
        "store_dir: /data": f'store_dir: "{volumes}"',
    }.items():
        assert shipped in config
        config = config.replace(shipped, here)
    path.write_text(config)
    server = subprocess.Popen([find_server(), "--config", path], preexec_fn=stop_with_parent)
    cleanup.enter_context(server)
    cleanup.callback(server.terminate)

    node = start_mediator(
        NATS_URL=url, NATS_NKEY_FILE=volumes / "keys" / "nats.nk", ENVELOPE_MAX_BYTES="8MiB"
    )
    agent = Agent.enrolled(node)
    agent.receive_mail("one")
    assert agent.count() == 1
    with pytest.raises(nats.errors.Error, match="Authorization Violation"):
        api(url, "INFO")
    with urllib.request.urlopen(f"http://127.0.0.1:{monitor}/jsz") as response:
        jetstream = json.load(response)["config"]
    assert (jetstream["sync_always"], jetstream["max_storage"]) == (True, 2**50)
