"""The NATS image of the compose stack, run by testcontainers where it is already at hand."""

import json
import signal
import socket
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import docker
import yaml
from docker.errors import DockerException
from testcontainers.core.config import testcontainers_config
from testcontainers.core.container import DockerContainer

from support.waiting import eventually, free_port

_COMPOSE = Path(__file__).parents[2] / "compose" / "compose.yaml"
IMAGE = yaml.safe_load(_COMPOSE.read_text())["services"]["nats"]["image"]
_CONFIG = {"jetstream": {"store_dir": "/data", "sync_interval": "always", "max_file_store": 2**40}}


@cache
def image_at_hand():
    with suppress(DockerException, OSError), closing(docker.from_env(timeout=10)) as engine:
        # An engine on another machine would publish the port on that machine's loopback.
        return engine.api.base_url == "http+docker://localhost" and bool(engine.images.get(IMAGE))
    return False


class NatsContainer:
    """Like `NatsServer`, it keeps its port and its data from one start to the next, until it is removed."""

    def __init__(self):
        # The reaper is an image too, and would be pulled.
        testcontainers_config.ryuk_disabled = True
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self._made = None
        self._container = DockerContainer(IMAGE, command=["--config", "/test.conf"])
        self._container.with_copy_into_container(json.dumps(_CONFIG).encode(), "/test.conf")
        # `with_bind_ports` takes no address, and would publish on every interface.
        self._container.ports["4222/tcp"] = ("127.0.0.1", self.port)

    def start(self):
        if self._made:
            self._made.start()
        else:
            self._made = self._container.start().get_wrapped_container()
        eventually(self._greets)
        return self

    def _running(self):
        self._made.reload()
        return self._made.status == "running"

    def _greets(self):
        assert self._running(), self._made.logs().decode()
        # Docker accepts connections on the port before the server does.
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 5) as probe:
            return probe.recv(4) == b"INFO"
        return False

    def stop(self, how=signal.SIGTERM):
        if self._made and self._running():
            self._made.kill(int(how))
            self._made.wait(timeout=60)

    def kill(self):
        self.stop(signal.SIGKILL)

    def remove(self):
        self._container.stop()
