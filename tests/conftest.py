import itertools
from contextlib import ExitStack

import pytest

from support.nats_container import NatsContainer, image_at_hand
from support.nats_server import NatsServer
from support.node import Node, unexpected_errors
from support.operator_tools import operated
from support.site import Site


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Fails a test during which any node logged an error that the mark `logs_errors` does not name."""
    try:
        yield
    finally:
        lines = unexpected_errors(
            [pattern for mark in item.iter_markers("logs_errors") for pattern in mark.args]
        )
    if lines:
        pytest.fail(
            "A node logged errors that the test did not expect:\n" + "\n".join(lines[:20]), pytrace=False
        )


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def mediator(tmp_path_factory):
    """One mediator on default settings, for tests that leave it as they found it."""
    node = Node(tmp_path_factory.mktemp("shared")).start()
    yield node
    node.stop()


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def make_mediator(tmp_path, cleanup):
    """Makes a mediator of the test's own, without starting it."""
    numbers = itertools.count()

    def make(*args, **env):
        node = Node(tmp_path / f"node-{next(numbers)}", args, **env)
        cleanup.callback(lambda: print(node.log))
        cleanup.callback(node.stop)
        return node

    return make


@pytest.fixture
def start_mediator(make_mediator):
    return lambda *args, **env: make_mediator(*args, **env).start()


@pytest.fixture
def nats_server(tmp_path, cleanup):
    """The compose stack's image where Docker already has it, and otherwise the local binary."""
    if image_at_hand():
        server = NatsContainer(tmp_path / "nats")
        cleanup.callback(server.remove)
    else:
        server = NatsServer(tmp_path / "nats")
        cleanup.callback(server.stop)
    return server.start()


@pytest.fixture
def start_nodes(make_mediator, tmp_path):
    """Starts nodes of one mediator, all at once."""

    def start(count, nats_url, **env):
        shared = {
            "NATS_URL": nats_url,
            "KEYS_FILE": tmp_path / "keys.json",
            "PUBLIC_URL": "http://127.0.0.1:1",
        }
        nodes = [make_mediator(**shared | env).launch() for _ in range(count)]
        return [node.wait_until_serving() for node in nodes]

    return start


@pytest.fixture
def site(tmp_path, cleanup):
    return Site(tmp_path, cleanup)


@pytest.fixture
def server(site):
    return site.server()


@pytest.fixture(scope="module")
def operator(tmp_path_factory):
    with operated(tmp_path_factory.mktemp("operated")) as operator:
        yield operator
