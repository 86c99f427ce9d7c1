"""The cost of a message: forwards, drains, empty polls and live latency, beside the floor that NATS sets."""

import asyncio
import os
import signal
import time
from collections import defaultdict
from dataclasses import replace
from itertools import cycle, islice
from statistics import median

import nats
from aiohttp import web
from websockets.asyncio.client import connect

from bench.figures import ROUNDS, Figures, Run, percentiles
from bench.target import Target, target
from bench.traffic import CONNECTIONS, Connection, Cost, Load, Wallet, letter
from bridge.names import Names

WALLETS, FORWARDS, POLLS, PUSHES = 500, 10_000, 4000, 300
PAIRS = 11


async def _round(run: Run, load: Load, costs: dict[str, list[Cost]]) -> list[Wallet]:
    wallets = await load.enrol(run.scaled(WALLETS))
    costs["forward"].append(await load.forward(islice(cycle(wallets), run.scaled(FORWARDS))))
    costs["drain"].append(await load.drain(wallets))
    costs["empty_poll"].append(await load.poll(islice(cycle(wallets), run.scaled(POLLS))))
    return wallets


async def _live_delays(running: Target, wallet: Wallet, count: int) -> list[float]:
    connection, delays = await Connection.to(running), []
    async with connect(f"ws://127.0.0.1:{running.port}/ws", proxy=None) as socket:
        await socket.send(wallet.go_live())
        await socket.recv()
        for _ in range(count):
            envelope, began = await wallet.forward(), time.monotonic()
            posting = asyncio.create_task(connection.post(envelope))
            frame = await socket.recv(decode=False)
            delays.append(time.monotonic() - began)
            await posting
            await wallet.acknowledge(connection, frame)
    connection.close()
    return delays


async def _bare_publish(running: Target, count: int) -> Cost:
    """The same bytes to the same streams, from plain nats-py. It spoils the store, so the mediator is held still."""
    client, payload = await nats.connect(running.nats_url), letter()
    stream, subjects = (
        client.jetstream(),
        [Names("mediator").mail_subject(os.urandom(8).hex()) for _ in range(WALLETS)],
    )
    queue = islice(cycle(subjects), count)

    async def publish() -> None:
        for subject in queue:
            await stream.publish(subject, payload)

    cpu, began = running.cpu_seconds() + time.process_time(), time.monotonic()
    await asyncio.gather(*(publish() for _ in range(CONNECTIONS)))
    cost = Cost(
        count / (time.monotonic() - began), (running.cpu_seconds() + time.process_time() - cpu) * 1e6 / count
    )
    await client.close()
    return cost


async def throughput(run: Run) -> Figures:
    costs: dict[str, list[Cost]] = defaultdict(list)
    live = []
    async with target() as running:
        for _ in range(ROUNDS):
            wallets = await _round(run, Load(running, run.progress), costs)
            live.append(percentiles(await _live_delays(running, wallets[0], run.scaled(PUSHES))))
        running.process.suspend()
        try:
            costs["bare_publish"] = [
                await _bare_publish(running, run.scaled(FORWARDS)) for _ in range(ROUNDS)
            ]
        finally:
            running.stop(signal.SIGKILL)
    figures: Figures = {name: run.best(measured) for name, measured in costs.items()}
    return figures | {"live": min(live, key=lambda found: found["p50_ms"])}


async def _compare(run: Run, first: Target, second: Target) -> Figures:
    """The second's figures over the first's: the median of short, alternating rounds, as the machine's speed drifts."""
    costs: list[dict[str, list[Cost]]] = [defaultdict(list), defaultdict(list)]
    for _ in range(PAIRS):
        for running, measured in zip((first, second), costs, strict=True):
            await _round(replace(run, size=run.size / 5), Load(running, run.progress), measured)
    pairs = {name: list(zip(costs[0][name], costs[1][name], strict=True)) for name in costs[0]}
    return {
        f"{figure}_ratio": {
            name: round(median(getattr(b, figure) / getattr(a, figure) for a, b in rounds), 2)
            for name, rounds in pairs.items()
        }
        for figure in ("cpu_us", "per_second")
    }


async def tracing(run: Run) -> Figures:
    """All of OpenTelemetry at the shipped sampling rate, exported to a receiver that counts and discards."""
    exported: dict[str, int] = defaultdict(int)

    async def receive(request: web.BaseRequest) -> web.Response:
        exported[request.path] += len(await request.read())
        return web.Response(content_type="application/x-protobuf")

    receiver = await asyncio.get_running_loop().create_server(web.Server(receive), "127.0.0.1", 0)
    endpoint = f"http://127.0.0.1:{receiver.sockets[0].getsockname()[1]}"
    async with target() as plain, target(OTEL_EXPORTER_OTLP_ENDPOINT=endpoint) as traced:
        ratios = await _compare(run, plain, traced)
    receiver.close()
    return ratios | {"exported": {"trace_bytes": exported["/v1/traces"]}}


async def workers(run: Run) -> Figures:
    async with target() as one, target("--workers", "2") as two:
        await two.settle()
        return await _compare(run, one, two)
