"""The real mediators that wallets move away from, and a real PostgreSQL for one of them."""

import asyncio
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from aries_askar import Store
from interop.interop_wallets import Driver, Wallet
from interop.v1.v1_clients import HERE, INSTALL, AcaPy

from bench.ports import free_port
from support.waiting import eventually

# Both drivers give their stores this raw key.
STORE_KEY = "1" * 32


@contextmanager
def credo_mediator(version, folder):
    """Its methods are those of `Mediator` in credo-mediator.mjs."""
    assert (HERE / f"credo-{version}/node_modules/.installed").exists(), INSTALL
    driver = Driver(["node", HERE / "credo-mediator.mjs", version], folder / "credo-mediator.log")
    try:
        yield Wallet(driver)
    finally:
        driver.stop()


class AcaPyMediator(AcaPy):
    """ACA-Py serves its sockets on a second port, which wallets reach through `proxy`."""

    def start(self, port, proxy):
        self._arguments = [
            *("--inbound-transport", "http", "127.0.0.1", str(port), "--outbound-transport", "http"),
            *("--inbound-transport", "ws", "127.0.0.1", str(proxy.target_port)),
            *("--endpoint", f"http://127.0.0.1:{port}", f"ws://127.0.0.1:{proxy.port}"),
            *self._arguments[self._arguments.index("--admin") :],
        ]
        return super().start("--open-mediation", "--enable-undelivered-queue")

    def invite(self, protocol):
        request = {"handshake_protocols": [f"https://didcomm.org/{protocol}"]}
        return self.call("/out-of-band/create-invitation?multi_use=true", request)["invitation_url"]

    def add_device(self, connection_id, token):
        """Writes the record of the Firebase plugin into the stopped mediator's store."""

        async def write():
            store = await Store.open(f"sqlite://{self.folder}/wallet/agent/sqlite.db", pass_key=STORE_KEY)
            fields = {"connection_id": connection_id, "device_token": token}
            async with store.session() as session:
                await session.insert("push_notification_record", "a-record", tags=fields, value_json=fields)
            await store.close()

        asyncio.run(write())
        # Askar's threads may fold SQLite's log into the file after `close` has returned.
        eventually(lambda: not any(self.folder.glob("wallet/agent/sqlite.db-*")))


class Postgres:
    PASSWORD = "the owner's"

    def __init__(self, host="127.0.0.1", port=None):
        initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        if not initdb:
            pytest.skip("PostgreSQL is not installed")
        self._programs, self.host, self.port = Path(initdb).resolve().parent, host, port or free_port()

    @contextmanager
    def running(self):
        with ExitStack() as stack:
            # It refuses to run as root, and pytest's folders are closed to other users.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            options = {"cwd": folder, "stdout": subprocess.DEVNULL}
            if os.geteuid() == 0:
                shutil.chown(folder, "nobody")
                options["user"] = "nobody"
            (folder / "password").write_text(self.PASSWORD)
            (folder / "password").chmod(0o644)
            setup = "-D", "data", "-U", "postgres", "--pwfile=password", "-A", "scram-sha-256", "--no-sync"
            subprocess.run([self._programs / "initdb", *setup], check=True, **options)
            address = "-h", self.host, "-p", str(self.port)
            server = subprocess.Popen(
                [self._programs / "postgres", "-D", "data", "-k", "", "-F", *address], **options
            )
            stack.callback(server.wait, 60)
            stack.callback(server.terminate)
            ready = [self._programs / "pg_isready", "-q", *address]
            eventually(lambda: subprocess.run(ready).returncode == 0, 60, every=0.2)
            assert server.poll() is None
            yield self

    def execute(self, database, statements):
        address = f"host={self.host} port={self.port} user=postgres dbname={database}"
        command = [self._programs / "psql", "-qtA", address, "-c", statements]
        return subprocess.check_output(command, env={"PGPASSWORD": self.PASSWORD}, text=True).strip()
