"""Real Credo wallets and a real ACA-Py agent, for tests to drive. Load it with `pytest_plugins`.

PYTEST_DONT_REWRITE: test modules import this before they load it as a plugin.
"""

import itertools
import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from interop.interop_wallets import Wallet, kept_drivers

from bench.ports import free_port
from bridge.setup.embedded.server import stop_with_parent
from support.waiting import eventually

HERE = Path(__file__).parent
ACAPY = HERE / "acapy/.venv"
OLDER_ACAPY = HERE / "acapy-0.12/.venv"
# Credo 0.4, which was called Aries Framework JavaScript.
AFJ = "0.4"
CREDO_VERSIONS = "0.5", "0.6"
INSTALL = "The DIDComm v1 clients are not installed: run `make -C tests/interop/v1`"


class Credo:
    """A wallet that keeps its store between starts. Other methods are those of `Wallet` in credo.mjs."""

    def __init__(self, driver, **options):
        self._driver, self.options = driver, options
        self._running = None

    def start(self, **changes):
        self.options |= changes
        self._running = Wallet(self._driver)
        self._running.start(**self.options)
        return self

    def __getattr__(self, name):
        return getattr(self._running, name)

    def meet(self, other):
        """Connects to another wallet. Returns a function that sends it texts."""
        connection = self.accept(invitation=other.invite())
        eventually(other.contacts)
        return lambda *texts: self.send(connection=connection, texts=texts)


@pytest.fixture(scope="session")
def credo_driver(tmp_path_factory):
    def command_of(version):
        assert (HERE / f"credo-{version}/node_modules/.installed").exists(), INSTALL
        return ["node", HERE / "credo.mjs", version]

    yield from kept_drivers(tmp_path_factory.mktemp("credo"), command_of)


@pytest.fixture
def credo(credo_driver, tmp_path):
    """Starts a wallet that has been granted mediation. Its strategy is Bifold's, unless one is given."""
    numbers, opened = itertools.count(), []

    def start(version, invitation, **options):
        driver, path = credo_driver(version), str(tmp_path / f"wallet-{next(numbers)}.db")
        wallet = Credo(driver, **{"path": path, "invitation": invitation, "strategy": "Implicit"} | options)
        opened.append((driver, wallet))
        return wallet.start()

    yield start
    for driver, wallet in opened:
        if driver.running:
            wallet.close()


class AcaPy:
    """An agent on loopback, driven through its admin API."""

    def __init__(self, folder, webhook_url, installed=ACAPY):
        assert (installed / ".installed").exists(), INSTALL
        self.installed = installed
        folder.mkdir()
        self.folder, self.process, self.admin_port, port = folder, None, free_port(), free_port()
        self._arguments = [
            *("--inbound-transport", "http", "127.0.0.1", str(port), "--outbound-transport", "http"),
            *("--endpoint", f"http://127.0.0.1:{port}", "--webhook-url", webhook_url),
            *("--admin", "127.0.0.1", str(self.admin_port), "--admin-insecure-mode"),
            *("--wallet-type", "askar", "--wallet-name", "agent", "--auto-provision"),
            *("--wallet-key", "1" * 32, "--wallet-key-derivation-method", "RAW"),
            *("--label", "agent", "--no-ledger", "--auto-accept-invites", "--auto-accept-requests"),
        ]

    def start(self, *arguments):
        environment = {
            name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
        }
        with (self.folder / "output.log").open("a") as log:
            self.process = subprocess.Popen(
                [self.installed / "bin/aca-py", "start", *self._arguments, *arguments],
                env=environment | {"ACAPY_HOME": str(self.folder)},
                stdout=log,
                stderr=log,
                preexec_fn=stop_with_parent,
            )
        eventually(self._is_ready, 120, every=0.2)
        return self

    def _is_ready(self):
        assert self.process.poll() is None, self.log
        with suppress(OSError):
            return self.call("/status/ready")["ready"]
        return False

    def stop(self):
        if self.process:
            self.process.terminate()
            self.process.wait(60)

    @property
    def log(self):
        return (self.folder / "output.log").read_text()

    def call(self, path, body=None, method=None, token=None):
        data = None if body is None else json.dumps(body).encode()
        request = Request(
            f"http://127.0.0.1:{self.admin_port}{path}",
            data,
            {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {}),
            method=method,
        )
        with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
            return json.load(response)

    def grants(self):
        return [found for found in self.call("/mediation/requests")["results"] if found["state"] == "granted"]
