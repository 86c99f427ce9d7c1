"""Three NATS servers and two nodes, with a proxy on every link between them."""

import itertools

import nats.errors

from support.jetstream import api
from support.nats_server import cluster
from support.node import Node
from support.proxy import Proxy
from support.waiting import eventually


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
        self.url = ",".join(server.url for server in self.servers)

    def start(self):
        for server in self.servers:
            server.start()
        return self

    def routes_of(self, server):
        return [route for ends, route in self._routes.items() if server in ends]

    def leader(self, stream):
        """The server that leads the stream, once there is one."""
        servers = {server.config["server_name"]: server for server in self.servers}

        def find():
            return servers.get(ask(self.servers[0], f"STREAM.INFO.{stream}").get("cluster", {}).get("leader"))

        return eventually(find, 90, 0.2)


def ask(server, operation, request=None):
    """JetStream's answer, or an empty one: during an election, requests go unanswered."""
    try:
        return api(server.url, operation, request)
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


class System:
    SETTINGS = (("RATE_LIMIT", 0), ("STORE_MAX_BYTES", 8 * 2**20), ("ENVELOPE_MAX_BYTES", 2**19))

    def __init__(self, folder, cleanup):
        self.cluster = Cluster(folder, cleanup).start()
        self.links = {}
        for name in ("a", "b"):
            links = [proxy(server.port, cleanup, nats=True) for server in self.cluster.servers]
            url = ",".join(link.nats_url for link in links)
            self.links[make_node(folder, name, url, cleanup, **dict(self.SETTINGS))] = links
        self.nodes = start_together(self.links)
