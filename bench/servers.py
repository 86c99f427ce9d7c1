"""NATS servers that no mediator runs: a cluster, and a server that fills a store."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from bench.ports import free_port
from bridge.setup.embedded.server import find_server, stop_with_parent


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process


@contextmanager
def scratch() -> Iterator[Path]:
    # Not in the system's temporary folder, which may be in memory and so make fsync free.
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=Path.cwd()) as folder:
        yield Path(folder)


@contextmanager
def server(folder: Path, sync: str = "always", machine_part: int = 3, **more: Any) -> Iterator[Server]:
    """It may not be listening yet. Its soft limit on memory is one `machine_part` of the machine's."""
    folder.mkdir(exist_ok=True)
    listen, path = f"127.0.0.1:{free_port()}", folder / "bench.conf"
    config = {
        "listen": listen,
        "log_file": str(folder / "bench.log"),
        "max_payload": 8 * 2**20,
        "jetstream": {"store_dir": str(folder), "sync_interval": sync, "max_file_store": 2**50},
    }
    path.write_text(json.dumps(config | more))
    env = {"GOMEMLIMIT": str(psutil.virtual_memory().total // machine_part), **os.environ}
    with subprocess.Popen([find_server(), "--config", path], env=env, preexec_fn=stop_with_parent) as process:
        try:
            yield Server(f"nats://{listen}", psutil.Process(process.pid))
        finally:
            process.terminate()


@contextmanager
def cluster(folder: Path, sync: str = "always") -> Iterator[list[Server]]:
    """Three servers, which together may take half of the machine's memory."""
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    shared = {"name": "bench", "routes": [f"nats://{address}" for address in addresses]}
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                server(folder / name, sync, 6, server_name=name, cluster=shared | {"listen": address})
            )
            for name, address in zip("abc", addresses, strict=True)
        ]
