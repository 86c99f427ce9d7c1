"""Real NATS servers, run from the binary that the mediator itself would choose."""

import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

from bench.ports import free_port
from bridge.setup.embedded.server import find_server, stop_with_parent
from support.waiting import eventually

# Linux ends a server with the thread that started it. A worker thread ends once it is idle, and this one never does.
_starter = ThreadPoolExecutor(1)


def launch(binary, config_file):
    arguments = [binary, "--config", str(config_file)]
    return _starter.submit(subprocess.Popen, arguments, preexec_fn=stop_with_parent).result()


class NatsServer:
    """`config` is added to the server's configuration, and can be changed before a restart."""

    def __init__(self, folder, binary=None, **config):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.binary, self.process = folder, binary or find_server(), None
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.store_dir = folder / "store"
        jetstream = {"store_dir": str(self.store_dir), "sync_interval": "always", "max_file_store": 2**40}
        self.config = {"listen": f"127.0.0.1:{self.port}", "log_file": str(folder / "server.log")} | config
        self.config["jetstream"] = jetstream | config.get("jetstream", {})

    def start(self):
        path = self.folder / "server.conf"
        path.write_text(json.dumps(self.config, indent=2))
        self.process = launch(self.binary, path)
        eventually(self._listening)
        return self

    def _listening(self):
        assert self.process.poll() is None, "nats-server did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self, how=signal.SIGTERM):
        if self.process and self.process.poll() is None:
            self.process.send_signal(how)
            self.process.send_signal(signal.SIGCONT)
            self.process.wait(60)

    def kill(self):
        self.stop(signal.SIGKILL)


def cluster(folder, size=3):
    """Servers that form a cluster once they are started."""
    ports = [free_port() for _ in range(size)]
    routes = [f"nats://127.0.0.1:{port}" for port in ports]
    return [
        NatsServer(
            folder / f"n{number}",
            server_name=f"n{number}",
            cluster={"name": "test", "listen": f"127.0.0.1:{port}", "routes": routes},
        )
        for number, port in enumerate(ports)
    ]


def start_cluster(folder, cleanup, binary=None):
    servers = cluster(folder)
    for server in servers:
        server.binary = binary or server.binary
        cleanup.callback(server.kill)
        server.start()
    return servers


def url_of(servers):
    return ",".join(server.url for server in servers)
