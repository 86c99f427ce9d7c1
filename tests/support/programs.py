"""The programs that `.ci/tools` installs, and a way to talk to them."""

import http.client
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from bridge.setup.embedded.server import stop_with_parent
from support.waiting import eventually

ROOT = Path(__file__).parents[2]


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    skip = pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)} from .ci/tools on PATH")
    return lambda test: pytest.mark.slow(skip(test))


@contextmanager
def listening(port, *command, **options):
    """Runs a server, from the moment that it listens on this port."""

    def listens():
        assert process.poll() is None, f"{command[0]} did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, preexec_fn=stop_with_parent, **options) as process:
        try:
            eventually(listens, 90)
            yield
        finally:
            process.kill()


def request(port, path, method="GET", body=None, **headers):
    """The response, with its body as `text`."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request(
            method, path, body, {name.replace("_", "-"): text for name, text in headers.items()}
        )
        response = connection.getresponse()
        response.text = response.read().decode()
        return response
