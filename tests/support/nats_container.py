"""The NATS image of the compose stack, run by testcontainers where it is already at hand."""

import json
import os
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

from bench.ports import free_port
from support.waiting import eventually

_COMPOSE = Path(__file__).parents[2] / "compose" / "base.yaml"
IMAGE = yaml.safe_load(_COMPOSE.read_text())["services"]["nats"]["image"]
_CONFIG = {"jetstream": {"store_dir": "/data/store", "sync_interval": "always", "max_file_store": 2**40}}


@cache
def image_at_hand():
    with suppress(DockerException, OSError), closing(docker.from_env(timeout=10)) as engine:
        # An engine on another machine would publish the port on that machine's loopback.
        return engine.api.base_url == "http+docker://localhost" and bool(engine.images.get(IMAGE))
    return False


class NatsContainer:
    """Like `NatsServer`, it keeps its port, and its store in `folder`, from one start to the next."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "server.conf").write_text(json.dumps(_CONFIG))
        self.folder, self.store_dir = folder, folder / "store"
        # The reaper is an image too, and would be pulled.
        testcontainers_config.ryuk_disabled = True
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self._made = None
        self._container = DockerContainer(IMAGE, command=["--config", "/data/server.conf"])
        self._container.with_volume_mapping(folder, "/data", "rw,z")
        # So that the store's files are ours. A rootless engine maps its root to us.
        engine = self._container.get_docker_client().client.info()
        rootless = "name=rootless" in (engine["SecurityOptions"] or ())
        self._container.with_kwargs(user="0:0" if rootless else f"{os.getuid()}:{os.getgid()}")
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
