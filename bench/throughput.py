"""The cost of a message: on one server and on three, in v1, by post, and beside another checkout."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import cycle, islice

from aiohttp import web
from websockets.asyncio.client import connect

from bench import servers
from bench.connection import Connection
from bench.figures import Cost, Figures, Round, Run, percentiles
from bench.target import THIS_CHECKOUT, Target, target
from bench.traffic import Load
from bench.wallets import Wallet, letter

# Per round.
WALLETS, FORWARDS, POLLS = 150, 3000, 1500
LIVE_DELIVERIES = 500


async def _phases(run: Run, load: Load, wallets: Sequence[Wallet]) -> dict[str, Cost]:
    return {
        "enrol": await load.enrol(wallets),
        "forward": await load.forward(islice(cycle(wallets), run.scaled(FORWARDS))),
        "drain": await load.drain(wallets),
        "empty_poll": await load.poll(islice(cycle(wallets), run.scaled(POLLS))),
    }


def new_wallets(run: Run, running: Target, *, in_v1: bool = False) -> Round:
    async def one() -> dict[str, Cost]:
        load, count = Load(running, run.progress), run.scaled(WALLETS)
        return await _phases(run, load, await (load.v1_wallets(count) if in_v1 else load.v2_wallets(count)))

    return one


async def _checkouts(run: Run, *, replicated: bool) -> Figures:
    checkouts, sides = {"this": THIS_CHECKOUT} | ({"other": run.against} if run.against else {}), {}
    async with AsyncExitStack() as stack:
        for name, checkout in checkouts.items():
            own = stack.enter_context(servers.cluster()) if replicated else ()
            running = await stack.enter_async_context(target(checkout=checkout, servers=own))
            await running.overview()
            sides[name] = new_wallets(run, running)
        return await run.alternate(**sides)


single = partial(_checkouts, replicated=False)
cluster = partial(_checkouts, replicated=True)


async def v1(run: Run) -> Figures:
    async with target() as running:
        return await run.alternate(v1=new_wallets(run, running, in_v1=True), v2=new_wallets(run, running))


async def live(run: Run) -> Figures:
    """From a forward's POST to its frame on the wallet's socket."""
    async with target() as running, connect(f"ws://127.0.0.1:{running.port}/ws", proxy=None) as socket:
        (wallet,) = await Load(running, run.progress).enrolled(1)
        connection, delays = await Connection.to(running), []
        await socket.send(wallet.go_live())
        await socket.recv()
        for _ in range(run.scaled(LIVE_DELIVERIES)):
            envelope, began = await wallet.forward(), time.monotonic()
            posting = asyncio.create_task(connection.post(envelope))
            frame = await socket.recv(decode=False)
            delays.append(time.monotonic() - began)
            await posting
            await wallet.acknowledge(connection, frame)
        connection.close()
    return {"delay": percentiles(delays)}


async def posts(run: Run) -> Figures:
    """A forward, its post to the agent's endpoint, and its deletion."""
    expected: dict[bytes, asyncio.Event] = {}

    async def receive(request: web.BaseRequest) -> web.Response:
        if arrived := expected.pop(await request.read(), None):
            arrived.set()
        return web.Response()

    async def send(mail: tuple[bytes, asyncio.Event], connection: Connection) -> None:
        await connection.post(mail[0])
        await asyncio.wait_for(mail[1].wait(), 60)

    async def one() -> dict[str, Cost]:
        agents, mail = await load.v2_wallets(run.scaled(WALLETS), [endpoint]), []
        await load.run("enrol", agents, lambda agent, connection: agent.enrol(connection, "none"))
        for agent in islice(cycle(agents), run.scaled(FORWARDS)):
            payload = letter()
            mail.append((await agent.forward(payload), expected.setdefault(payload, asyncio.Event())))
        return {"forward_and_post": await load.run("post", mail, send)}

    async with (
        _receiver(receive) as endpoint,
        target(OUTBOUND_ALLOW="127.0.0.1/32", OUTBOUND_RATE_LIMIT="0") as running,
    ):
        load = Load(running, run.progress)
        return await run.alternate(this=one)


async def tracing(run: Run) -> Figures:
    """All of OpenTelemetry at the shipped sampling rate, exported to a receiver that counts and discards."""
    exported: dict[str, int] = defaultdict(int)

    async def receive(request: web.BaseRequest) -> web.Response:
        exported[request.path] += len(await request.read())
        return web.Response(content_type="application/x-protobuf")

    async with (
        _receiver(receive) as endpoint,
        target() as plain,
        target(OTEL_EXPORTER_OTLP_ENDPOINT=endpoint) as traced,
    ):
        figures = await run.alternate(traced=new_wallets(run, traced), plain=new_wallets(run, plain))
    return figures | {"exported": {"trace_bytes": exported["/v1/traces"]}}


async def workers(run: Run) -> Figures:
    async with target() as one, target("--workers", "2") as two:
        await two.settle()
        return await run.alternate(two=new_wallets(run, two), one=new_wallets(run, one))


@asynccontextmanager
async def _receiver(receive: Callable[[web.BaseRequest], Awaitable[web.Response]]) -> AsyncIterator[str]:
    server = await asyncio.get_running_loop().create_server(web.Server(receive), "127.0.0.1", 0)
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
