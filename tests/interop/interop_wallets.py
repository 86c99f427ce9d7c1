"""Runs each third-party client in a process of its own, and gives the tests its wallets.

PYTEST_DONT_REWRITE: test modules import this before they load it as a plugin.
"""

import json
import os
import select
import subprocess
import time
import uuid
from functools import partial
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NODE = ["node", "--experimental-websocket", "--no-warnings"]
# Each of these is tried with each, as sender and as recipient.
COMMANDS = {
    "identus": [*NODE, "drivers/identus.mjs"],
    "veramo": [*NODE, "drivers/veramo.mjs"],
    "didcomm-node": [*NODE, "drivers/didcomm-node.mjs"],
    "dif-demo": [*NODE, "drivers/dif-demo.mjs"],
    "indicio": [HERE / "indicio/.venv/bin/python", "drivers/indicio.py"],
    "sicpa": [HERE / "sicpa/.venv/bin/python", "drivers/sicpa.py"],
}
OTHER_COMMANDS = {
    "veramo5": [*NODE, "veramo5/sender.mjs"],
    "kotlin-stand-in": ["java", "-XX:TieredStopAtLevel=1", "-cp", "jvm/lib/*", "jvm/KotlinStandIn.java"],
}
INSTALLED_IN = {
    "indicio": "indicio/.venv",
    "sicpa": "sicpa/.venv",
    "veramo5": "veramo5/node_modules",
    "kotlin-stand-in": "jvm/lib",
}
PATIENCE_SECONDS = 45


class ClientError(Exception):
    """The client library raised an error."""


class Driver:
    """A program in drivers/, which answers one JSON call a line."""

    def __init__(self, command, log):
        self.log = log
        # The mediator is on loopback, so no request should go to a proxy.
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        with log.open("a") as stderr:
            self.process = subprocess.Popen(
                command,
                cwd=HERE,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
            )

    def call(self, wallet, call, **args):
        os.write(
            self.process.stdin.fileno(),
            json.dumps({"wallet": wallet, "call": call, "args": args}).encode() + b"\n",
        )
        answered = select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0]
        line = self.process.stdout.readline() if answered else b""
        if not line:
            self.stop()
            pytest.fail(f"The client did not answer `{call}`. Its log ends:\n{self.log.read_text()[-3000:]}")
        answer = json.loads(line)
        if "error" in answer:
            raise ClientError(answer["error"])
        return answer["result"]

    @property
    def running(self):
        return self.process.poll() is None

    def stop(self):
        self.process.kill()
        self.process.communicate()


class Wallet:
    """One wallet in a driver. Its methods are those of the driver's class."""

    def __init__(self, driver):
        self._call = partial(driver.call, uuid.uuid4().hex)

    def __getattr__(self, name):
        return partial(self._call, name)

    def mail(self, recipient, *contents, **options):
        for content in contents:
            self.send(to=recipient.did, content=content, **options)


def eventually(read, expected):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (seen := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert seen == expected, f"{seen!r} never became {expected!r}"


def kept_drivers(logs, command_of):
    """The body of a fixture that starts each client once, and again if it has crashed."""
    drivers = {}

    def driver_of(client):
        command = command_of(client)
        if client not in drivers or not drivers[client].running:
            drivers[client] = Driver(command, logs / f"{client}.log")
        return drivers[client]

    yield driver_of
    for driver in drivers.values():
        if driver.running:
            driver.stop()


@pytest.fixture(scope="session")
def client_driver(tmp_path_factory):
    def command_of(client):
        installed = HERE / INSTALLED_IN.get(client, "node_modules") / ".installed"
        assert installed.exists(), f"{client} is not installed: run `make -C tests/interop`"
        return (COMMANDS | OTHER_COMMANDS)[client]

    yield from kept_drivers(tmp_path_factory.mktemp("clients"), command_of)


@pytest.fixture
def enrolled(client_driver, mediator, cleanup):
    """Makes a wallet of the named client, with mediation granted and a DID that takes mail.

    Asking for `cleanup` has the test's mediators outlast its wallets. Identus crashes if a poll finds nobody.
    """
    opened = []

    def enrol(client, at=mediator, mediator_did=None, **options):
        driver = client_driver(client)
        wallet = Wallet(driver)
        opened.append((driver, wallet))
        wallet.did = wallet.enrol(mediator=mediator_did or at.did, url=at.url, **options)
        return wallet

    yield enrol
    for driver, wallet in opened:
        if driver.running:
            wallet.close()
