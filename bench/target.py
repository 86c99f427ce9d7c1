"""The mediator under test: a real `mediator serve` on default settings, but for RATE_LIMIT=0."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import repeat
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from bench.figures import TURN, Run
from bench.ports import free_port
from bench.servers import Server, cluster, scratch
from bridge.setup.embedded.server import EmbeddedServer, stop_with_parent
from mediator.config.settings import Settings

THIS_CHECKOUT = Path(__file__).parents[1]
OPERATOR_TOKEN = os.urandom(16).hex()
_PATIENCE_SECONDS = 1800


def _cpu_seconds(process: psutil.Process) -> float:
    if sys.platform != "linux":
        return sum(process.cpu_times()[:2])
    # The clock that clock_getcpuclockid(3) names. It counts nanoseconds, and `cpu_times` ticks of 10 ms.
    return time.clock_gettime(~process.pid << 3 | 2)


class Target:
    """Without `servers`, it runs its embedded one."""

    def __init__(
        self,
        folder: Path,
        *args: str,
        checkout: Path = THIS_CHECKOUT,
        servers: Sequence[Server] = (),
        **settings: str,
    ) -> None:
        self.port, operator_port = free_port(), free_port()
        self.url, self.operator_url = f"http://127.0.0.1:{self.port}", f"http://127.0.0.1:{operator_port}"
        self.did, self.data = "", folder / "data"
        # Set it to 0 to have answers with status 503 counted. Until then they end the benchmark.
        self.refusals: int | None = None
        # Where each new connection comes from.
        self.clients: Iterator[str] = repeat("127.0.0.1")
        self._folder, self._args, self._servers = folder, args, servers
        ours = {name.upper() for name in Settings.model_fields}
        self._env = {k: v for k, v in os.environ.items() if k not in ours and not k.startswith("OTEL_")} | {
            "PYTHONPATH": str(checkout),
            "LISTEN": f"127.0.0.1:{self.port}",
            "OPERATOR_LISTEN": f"127.0.0.1:{operator_port}",
            "OPERATOR_TOKEN": OPERATOR_TOKEN,
            "NATS_URL": ",".join(server.url for server in servers),
            "RATE_LIMIT": "0",
            "LOG_LEVEL": "warning",
            **settings,
        }

    def launch(self, *arguments: str) -> psutil.Popen:
        """Any `mediator` command, with this one's settings."""
        return psutil.Popen(
            [sys.executable, "-m", "mediator", *arguments],
            cwd=self._folder,
            env=self._env,
            stdout=subprocess.DEVNULL,
            preexec_fn=stop_with_parent,
        )

    async def start(self) -> None:
        self.process = self.launch("serve", *self._args)
        await self.page("/readyz")
        self.did = (await self.page("/did")).decode()

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Target"]:
        try:
            await self.start()
            yield self
        finally:
            await self.stop()

    async def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        if self.process.poll() is None:
            tree = self._tree
            for process in tree if how == signal.SIGKILL else [self.process]:
                process.send_signal(how)
            # In a thread, so that a receiver in this process can take the last exports.
            await asyncio.to_thread(self.process.wait)

    async def _until_answered(self, url: str) -> bytes:
        headers = {"authorization": f"Bearer {OPERATOR_TOKEN}"}
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while self.process.poll() is None:
                with suppress(aiohttp.ClientError):
                    async with aiohttp.request("GET", url, headers=headers) as response:
                        if response.status == 200:
                            return await response.read()
                await asyncio.sleep(0.1)
        raise RuntimeError("the mediator has stopped")

    async def page(self, path: str) -> bytes:
        return await self._until_answered(self.url + path)

    async def overview(self) -> Any:
        """Waits until the bookkeeper answers."""
        return json.loads(await self._until_answered(f"{self.operator_url}/api/v1/overview"))

    async def until_indexed(self, pause: float = 0.1, **counts: int) -> None:
        """Waits until these counts of the overview are at least so high."""
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while True:
                overview = await self.overview()
                if all(overview[name] >= count for name, count in counts.items()):
                    return
                await asyncio.sleep(pause)

    @property
    def _tree(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    @property
    def _embedded(self) -> psutil.Process:
        return psutil.Process(int((self.data / "nats/server.pid").read_text()))

    @property
    def nats_url(self) -> str:
        return EmbeddedServer(self.data / "nats").url

    def cpu_seconds(self) -> float:
        """Of the mediator and all its NATS servers."""
        processes = [*self._tree, *(server.process for server in self._servers)]
        return sum(map(_cpu_seconds, processes))

    def memory(self) -> dict[str, Any]:
        servers = [server.process for server in self._servers] or [self._embedded]
        parts: dict[str, list[psutil.Process]] = {"mediator_mb": [self.process], "nats_mb": servers}
        return {
            name: round(sum(process.memory_info().rss for process in processes) / 1e6, 1)
            for name, processes in parts.items()
        }

    async def settle(self, seconds: float = 240) -> None:
        """Waits until it is no longer busy."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            before = self.cpu_seconds()
            await asyncio.sleep(0.4)
            if self.cpu_seconds() - before < 0.05:
                return

    def _index_written(self) -> int:
        return max((file.stat().st_mtime_ns for file in self.data.glob("cache/*-wal")), default=0)

    async def cpu_after_trail(self) -> float:
        """`cpu_seconds` once a phase has no trailing work. In a round, that ends with the index's last commit."""
        began, written = time.monotonic(), self._index_written()
        await self.settle()
        cpu = self.cpu_seconds()
        if not (turn := TURN.get(None)):
            return cpu

        async def watch(seconds: float) -> None:
            nonlocal cpu, written
            for _ in range(round(seconds * 10)):
                before, written = written, self._index_written()
                await asyncio.sleep(0.1)
                if written != before:
                    cpu = self.cpu_seconds()

        async with turn.passed():
            await watch(began + turn.trail_seconds - time.monotonic())
            await self.overview()  # An idle bookkeeper would put off the commit until its next look.
            await watch(0.4)
        return cpu


@asynccontextmanager
async def target(*args: str, **options: Any) -> AsyncIterator[Target]:
    """A mediator with a new, empty store."""
    with scratch() as folder:
        async with Target(folder, *args, **options).running() as running:
            yield running


@asynccontextmanager
async def checkouts(run: Run, *, replicated: bool = False) -> AsyncIterator[dict[str, Target]]:
    """A mediator of this checkout, and one of the other if there is one."""
    paths, sides = {"this": THIS_CHECKOUT} | ({"other": run.against} if run.against else {}), {}
    async with AsyncExitStack() as stack:
        for name, checkout in paths.items():
            own = stack.enter_context(cluster(stack.enter_context(scratch()))) if replicated else ()
            sides[name] = await stack.enter_async_context(target(checkout=checkout, servers=own))
            await sides[name].overview()
        yield sides
