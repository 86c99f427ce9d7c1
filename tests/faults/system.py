"""What a run starts: two nodes on three NATS servers with a proxy on every link, or one machine."""

import itertools
import json
import os
import struct
from contextlib import suppress
from pathlib import Path

import nats.errors
import psutil

from support.jetstream import with_nats
from support.nats_server import NatsServer, cluster, url_of
from support.node import Node
from support.proxy import Proxy
from support.stepped_server import is_installed, with_own_clock
from support.waiting import eventually

from .disks import Disk

_SETTINGS = {"RATE_LIMIT": 0, "OUTBOUND_ALLOW": "127.0.0.1/32", "TRUSTED_PROXIES": "127.0.0.1"}


class Cluster:
    def __init__(self, folder, cleanup):
        self.servers = cluster(folder)
        self._routes = {}
        # Servers tell each other where they listen. This address keeps them from going round the proxies.
        nowhere = proxy(self.servers[0].port, cleanup)
        nowhere.cut()
        for source, target in itertools.permutations(self.servers, 2):
            port = int(target.config["cluster"]["listen"].rpartition(":")[2])
            self._routes[source, target] = proxy(port, cleanup)
        for server in self.servers:
            routes = [route.nats_url for (source, _), route in self._routes.items() if source is server]
            server.config["cluster"] |= {"routes": routes, "advertise": f"127.0.0.1:{nowhere.port}"}
            cleanup.callback(server.kill)
        self.url = url_of(self.servers)

    def start(self):
        for server in self.servers:
            server.start()
        return self

    def routes_of(self, server):
        return [route for ends, route in self._routes.items() if server in ends]

    def announce_late(self, subjects):
        """A server learns late of another's subscription to subjects that begin so. JetStream's answers are on time."""
        return [route.lag(f"RS+ $G {subjects}".encode(), 0.3) for route in self._routes.values()]

    def leader(self, stream):
        """The server that leads the stream, once there is one."""
        servers = {server.config["server_name"]: server for server in self.servers}

        def find():
            return servers.get(ask(self.servers[0], f"STREAM.INFO.{stream}").get("cluster", {}).get("leader"))

        return eventually(find, 90, 0.2)


def ask(server, operation, request=None, seconds=10):
    """JetStream's answer, or an empty one: during an election, requests go unanswered."""
    subject, payload = f"$JS.API.{operation}", json.dumps(request or {}).encode()
    try:
        return json.loads(
            with_nats(server.url, lambda client: client.request(subject, payload, seconds)).data
        )
    except (OSError, nats.errors.Error):
        return {}


def proxy(port, cleanup, **options):
    made = Proxy(port, **options)
    cleanup.callback(made.close)
    return made


def make_node(folder, name, nats_url, cleanup, **env):
    """A node that shares its keys with the others in `folder`."""
    shared = {"NATS_URL": nats_url, "KEYS_FILE": folder / "keys.json", "PUBLIC_URL": "http://127.0.0.1:1"}
    node = Node(folder / name, **shared | env)
    cleanup.callback(node.kill)
    return node


def start_together(nodes):
    for node in nodes:
        node.launch()
    return [node.wait_until_serving() for node in nodes]


class Clock:
    """A node's wall clock. The node must be started with `environment`."""

    def __init__(self, path):
        self._path = path
        path.write_bytes(bytes(8))
        folders = [str(Path(__file__).with_name("skewed_clock")), *filter(None, [os.getenv("PYTHONPATH")])]
        self.environment = {"PYTHONPATH": os.pathsep.join(folders), "CLOCK_OFFSET_FILE": path}

    def shift(self, seconds):
        with self._path.open("r+b") as file:
            file.write(struct.pack("q", seconds))


class System:
    """Two nodes on three NATS servers."""

    SETTINGS = (*_SETTINGS.items(), ("STORE_MAX_BYTES", 8 * 2**20), ("ENVELOPE_MAX_BYTES", 2**19))

    def __init__(self, folder, cleanup):
        self.cluster = Cluster(folder, cleanup)
        # The server whose clock can be stepped, if there is one.
        self.stepped = with_own_clock(self.cluster.servers[-1]) if is_installed() else None
        self.nats_urls = [server.url for server in self.cluster.start().servers]
        self.nats_url = self.nats_urls[0]
        self.links, self.clocks = {}, []
        for name in ("a", "b"):
            self.clocks.append(clock := Clock(folder / f"clock-{name}"))
            links = [proxy(server.port, cleanup, nats=True) for server in self.cluster.servers]
            url = ",".join(link.nats_url for link in links)
            self.links[make_node(folder, name, url, cleanup, **dict(self.SETTINGS), **clock.environment)] = (
                links
            )
        self.nodes = start_together(self.links)


class Machine:
    """One node with its embedded server, as `make run` starts it."""

    def __init__(self, folder, cleanup, store=None, **env):
        self.store = store or folder / "data"
        self.node = Node(folder / "node", DATA_DIR=self.store, **_SETTINGS, **env)
        self.node.data_dir = self.store
        self.nodes, self.links = [self.node], {}
        cleanup.callback(self.kill)
        self.node.start()

    @property
    def nats_url(self):
        return self.node.nats_url

    @property
    def nats_urls(self):
        return [self.nats_url]

    def start(self):
        self.node.start()

    def kill(self):
        """Ends the node and its server at once, so that neither can react to the other's end."""
        if self.node.process and self.node.process.poll() is None:
            node = psutil.Process(self.node.process.pid)
            node.suspend()
            servers = node.children(recursive=True)
            for server in servers:
                with suppress(psutil.NoSuchProcess):
                    server.kill()
            self.node.kill()
            eventually(lambda: all(map(_has_ended, servers)))


def _has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    return True


class MachineWithDisk(Machine):
    """Its store is on a small disk of its own."""

    def __init__(self, folder, cleanup):
        self.disk = Disk(folder, cleanup)
        super().__init__(folder, cleanup, self.disk.path / "data")


class MachineThatDoesNotSync(Machine):
    """The control for power cuts: only the NATS server is on the small disk, and it syncs as seldom as by default."""

    def __init__(self, folder, cleanup):
        self.disk = Disk(folder, cleanup)
        jetstream = {"store_dir": str(self.disk.path), "sync_interval": "2m"}
        self.server = NatsServer(folder / "nats", jetstream=jetstream)
        cleanup.callback(self.server.kill)
        super().__init__(folder, cleanup, NATS_URL=self.server.start().url)

    def start(self):
        self.server.start()
        super().start()

    def kill(self):
        self.server.kill()
        super().kill()
