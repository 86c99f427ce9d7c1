"""A real `mediator serve` process."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import closing

import psutil

from bench.ports import free_port
from bridge.setup.embedded.server import EmbeddedServer, stop_with_parent
from mediator.config.secret_files import SECRETS
from mediator.config.settings import Settings
from support.waiting import eventually

_SETTINGS = {*map(str.upper, Settings.model_fields), *SECRETS, *(f"{name}_FILE" for name in SECRETS)}
_ERROR_LINE = re.compile(
    r"^(?:\S+ \S+ (?:error|critical) |Traceback |.*\"level\": \"(?:error|critical)).*", re.MULTILINE
)
# The nodes whose logs may have lines that no test has answered for.
_unchecked = set()


def unexpected_errors(expected):
    """The error lines that any node has logged since the last call, but for those that match a pattern."""
    lines = [line for node in list(_unchecked) for line in node.new_error_lines()]
    return [line for line in lines if not any(re.search(pattern, line) for pattern in expected)]


def clean_environment():
    return {k: v for k, v in os.environ.items() if k.upper() not in _SETTINGS and not k.startswith("OTEL_")}


class Node:
    """Settings are given by their names in the environment, and can be changed in `env` before a restart."""

    def __init__(self, folder, args=(), **env):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.args, self.process = folder, args, None
        self.port, operator_port = free_port(), free_port()
        self.url, self.operator_url = f"http://127.0.0.1:{self.port}", f"http://127.0.0.1:{operator_port}"
        self.env = {"LISTEN": f"127.0.0.1:{self.port}", "OPERATOR_LISTEN": f"127.0.0.1:{operator_port}"} | env
        self.data_dir = folder / "data"
        self._checked_through = 0

    def environment(self, extra):
        return clean_environment() | {name: str(value) for name, value in (self.env | extra).items()}

    def launch(self):
        self._log_start = len(self.log)
        _unchecked.add(self)
        with (self.folder / "output.log").open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "mediator", "serve", *self.args],
                cwd=self.folder,
                env=self.environment({}),
                stdout=output,
                stderr=output,
                preexec_fn=stop_with_parent,
            )
        return self

    def wait_until_serving(self):
        eventually(lambda: "Ready at" in self.log[self._log_start :] or self.process.poll() is not None, 90)
        assert self.process.poll() is None, self.log
        self.about = json.loads(self.get("/")[1])
        self.did = self.about["did"]
        return self

    def start(self):
        return self.launch().wait_until_serving()

    def stop(self, how=signal.SIGTERM):
        if self.process and self.process.poll() is None:
            self.process.send_signal(how)
            self.process.send_signal(signal.SIGCONT)
            return self.process.wait(60)
        return None

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self, **env):
        self.stop()
        self.env |= env
        return self.start()

    def run(self, *args, stdin="", **env):
        """Runs a `mediator` command with this node's settings."""
        return subprocess.run(
            [sys.executable, "-m", "mediator", *args],
            cwd=self.folder,
            env=self.environment(env),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=90,
        )

    def get(self, path, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def is_ready(self):
        return self.get("/readyz")[0] == 200

    @property
    def log(self):
        path = self.folder / "output.log"
        return path.read_text() if path.exists() else ""

    def new_error_lines(self):
        if self.process is None or self.process.poll() is not None:
            _unchecked.discard(self)
        unread = self.log[self._checked_through :]
        whole_lines = unread[: unread.rfind("\n") + 1]
        self._checked_through += len(whole_lines)
        return _ERROR_LINE.findall(whole_lines)

    @property
    def nats_url(self):
        return str(self.env.get("NATS_URL") or EmbeddedServer(self.data_dir / "nats").url).split(",")[0]

    @property
    def embedded_process(self):
        return psutil.Process(int((self.data_dir / "nats" / "server.pid").read_text()))
