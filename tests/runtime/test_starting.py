import json
import os
import shutil
import signal
import socket
import stat
from contextlib import ExitStack
from importlib.metadata import version

import nats.errors
import psutil
import pytest

from bridge.setup.embedded.server import find_server
from support.agent import Agent
from support.jetstream import api, mail_streams
from support.waiting import eventually


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def refusal(result):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr


def test_the_embedded_server_is_private_and_syncs_every_write(mediator):
    listening = [c.laddr.ip for c in mediator.embedded_process.net_connections() if c.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    with pytest.raises(nats.errors.Error, match="Authorization"):
        api("nats://" + mediator.nats_url.partition("@")[2], "INFO")
    config = mediator.data_dir / "nats" / "server.conf"
    assert json.loads(config.read_text())["jetstream"]["sync_interval"] == "always"
    assert {stat.S_IMODE(path.stat().st_mode) for path in (config, mediator.data_dir / "keys.json")} == {
        0o600
    }
    for stream in mail_streams(mediator.nats_url):
        assert stream["config"]["storage"] == "file"
        assert 14 < stream["config"]["max_age"] / 86_400e9 < 14.1
        assert 0 < stream["config"]["max_msg_size"] < 2**20


def test_a_second_serve_on_the_same_store_is_refused(mediator):
    assert "Another mediator is using the store" in refusal(mediator.run("serve"))
    assert mediator.is_ready()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_behind(start_mediator, how):
    node = start_mediator("--workers", "2")
    children = psutil.Process(node.process.pid).children(recursive=True)
    assert node.embedded_process in children
    assert node.stop(how) == (-how if how == signal.SIGKILL else 0)
    eventually(lambda: all(map(has_ended, children)))


@pytest.mark.slow
def test_workers_share_the_port_and_are_replaced(start_mediator):
    node = start_mediator("--workers", "3")
    parent = psutil.Process(node.process.pid)

    def workers():
        return [child for child in parent.children() if "spawn_main" in " ".join(child.cmdline())]

    def serves_a_socket(process):
        return any(c.laddr.port == node.port and c.raddr for c in process.net_connections())

    workers()[0].kill()
    bob = Agent.enrolled(node)
    with ExitStack() as stack:
        sockets = [stack.enter_context(bob.socket(open_timeout=60)) for _ in range(40)]
        for connection in sockets:
            bob.go_live(connection)
        assert [serves_a_socket(process) for process in (parent, *workers())] == [True] * 3
        bob.receive_mail("a")
        assert all(bob.next_message(connection).attachments for connection in sockets)


@pytest.mark.long
def test_keys_that_do_not_match_the_store_are_refused(start_mediator, tmp_path):
    node = start_mediator()
    node.stop()
    other, keys = tmp_path / "other.json", node.data_dir / "keys.json"
    assert "there is no" in refusal(node.run("serve", KEYS_FILE=other))
    assert not other.exists()
    assert node.run("keys", str(other)).returncode == 0
    assert "does not match the store" in refusal(node.run("serve", KEYS_FILE=other))
    other.write_text(keys.read_text()[:100])
    assert "is damaged" in refusal(node.run("serve", KEYS_FILE=other))
    other.write_text(json.dumps(json.loads(keys.read_text()) | {"version": 3}))
    assert "later version" in refusal(node.run("serve", KEYS_FILE=other))


@pytest.mark.long
def test_an_empty_store_never_takes_the_place_of_one_with_accounts(start_mediator, nats_server):
    node = start_mediator()
    Agent.enrolled(node)
    node.stop()
    assert "`mediator migrate`" in refusal(node.run("serve", NATS_URL=nats_server.url))
    assert not api(nats_server.url, "STREAM.NAMES")["streams"]

    shutil.rmtree(node.data_dir / "nats")
    assert "Restore that store" in refusal(node.run("serve"))
    assert "Nothing was changed" in node.run("provision").stderr
    assert node.run("provision", "--yes").returncode == 0
    assert node.start().is_ready()


def test_a_store_without_accounts_may_be_left_for_another(start_mediator, nats_server):
    assert start_mediator().restart(NATS_URL=nats_server.url).is_ready()


def test_the_version_is_printed(mediator):
    assert mediator.run("--version").stdout == f"mediator {version('didcomm-nats-mediator')}\n"


def test_a_port_in_use_is_named(make_mediator):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = make_mediator(LISTEN=f"127.0.0.1:{taken.getsockname()[1]}").run("serve")
    assert "LISTEN: cannot listen" in refusal(result)


def test_a_bad_setting_stops_the_start(make_mediator):
    node = make_mediator()
    (node.folder / ".env").write_text("RETENTION_DAYS=soon\n")
    assert "RETENTION_DAYS" in refusal(node.run("serve"))
    assert not node.data_dir.exists()


@pytest.mark.parametrize(("version", "chosen"), [("2.10.27", True), ("2.9.10", False)])
def test_a_server_on_the_path_is_used_if_it_is_supported(tmp_path, monkeypatch, version, chosen):
    on_path = tmp_path / "nats-server"
    on_path.write_text(f"#!/bin/sh\necho nats-server: v{version}\n")
    on_path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.defpath}")
    assert (find_server() == str(on_path)) is chosen


@pytest.mark.long
def test_the_demo_uses_a_running_mediator_or_a_temporary_one(mediator, make_mediator):
    against_running, alone = mediator.run("demo"), (idle := make_mediator()).run("demo")
    assert (against_running.returncode, alone.returncode) == (0, 0), against_running.stderr + alone.stderr
    assert ("temporary" in against_running.stdout, "temporary" in alone.stdout) == (False, True)
    assert list(idle.folder.iterdir()) == []


@pytest.mark.slow
def test_the_demo_says_why_it_cannot_run(start_mediator):
    closed = start_mediator(REGISTRATION="invitation")
    assert "The demo stopped" in refusal(closed.run("demo", closed.url + "/"))
    for wrong in (closed.operator_url, "nonsense"):
        assert "No mediator answers" in refusal(closed.run("demo", wrong))
