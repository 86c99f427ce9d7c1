"""The cost of a message: on one server and on three, in v1, at a trickle, live and by post."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from ipaddress import IPv4Network
from itertools import cycle, islice

from aiohttp import web
from websockets.asyncio.client import connect

from bench.affinidi import affinidi
from bench.connection import Connection
from bench.figures import TURN, Cost, Figures, Round, Run
from bench.target import Target, checkouts, target
from bench.traffic import Load
from bench.wallets import V2Wallet, Wallet, letter

# Per round.
WALLETS, FORWARDS, POLLS = 150, 3000, 1500
LIVE_DELIVERIES = 500
TRICKLE_PER_SECOND, TRICKLE_SECONDS, IDLE_SECONDS = 50, 10, 10

Sides = AbstractAsyncContextManager[dict[str, Target]]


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


@asynccontextmanager
async def _with_peer(run: Run) -> AsyncIterator[dict[str, Target]]:
    async with checkouts(run) as sides, affinidi(run.affinidi) if run.affinidi else nullcontext() as peer:
        yield sides | ({"affinidi": peer} if peer else {})


async def _compared(run: Run, *, start: Callable[[Run], Sides], in_v1: bool = False) -> Figures:
    async with start(run) as sides:
        return await run.alternate(
            **{name: new_wallets(run, side, in_v1=in_v1) for name, side in sides.items()}
        )


single = partial(_compared, start=_with_peer)
cluster = partial(_compared, start=partial(checkouts, replicated=True))
v1 = partial(_compared, start=checkouts, in_v1=True)


async def _trickle(run: Run, running: Target, wallets: Sequence[Wallet]) -> dict[str, Cost]:
    count = run.scaled(TRICKLE_PER_SECOND * TRICKLE_SECONDS)
    envelopes = [await wallet.forward() for wallet in islice(cycle(wallets), count)]
    connection, delays = await Connection.to(running), []
    cpu, began = running.cpu_seconds(), time.monotonic()
    for number, envelope in enumerate(envelopes):
        await asyncio.sleep(began + number / TRICKLE_PER_SECOND - time.monotonic())
        sent = time.monotonic()
        await connection.post(envelope)
        delays.append(time.monotonic() - sent)
    connection.close()
    rate = count / (time.monotonic() - began)
    forward = Cost(rate, (await running.cpu_after_trail() - cpu) * 1e6 / count, delays)
    async with TURN.get().passed():
        cpu, began = running.cpu_seconds(), time.monotonic()
        await asyncio.sleep(IDLE_SECONDS * run.size)
        idle = Cost(1, (running.cpu_seconds() - cpu) * 1e6 / (time.monotonic() - began))
    return {"forward": forward, "idle_second": idle}


async def trickle(run: Run) -> Figures:
    """After a round of full load: lone forwards, and then nothing. 10,000 µs in an idle second are 1% of a core."""
    async with _with_peer(run) as sides:
        rounds = {}
        for name, running in sides.items():
            load = Load(running, run.progress)
            await _phases(run, load, wallets := await load.v2_wallets(run.scaled(WALLETS)))
            rounds[name] = partial(_trickle, run, running, wallets)
        return await run.alternate(**rounds)


async def _live(run: Run, running: Target, wallet: V2Wallet) -> dict[str, Cost]:
    async with connect(f"ws://127.0.0.1:{running.port}/ws", proxy=None) as socket:
        connection, delays = await Connection.to(running), []
        await socket.send(wallet.go_live())
        await socket.recv()
        cpu, began = running.cpu_seconds(), time.monotonic()
        for _ in range(count := run.scaled(LIVE_DELIVERIES)):
            envelope, sent = await wallet.forward(), time.monotonic()
            posting = asyncio.create_task(connection.post(envelope))
            frame = await socket.recv(decode=False)
            delays.append(time.monotonic() - sent)
            await posting
            await wallet.acknowledge(connection, frame)
        connection.close()
        rate = count / (time.monotonic() - began)
        return {"delivery": Cost(rate, (await running.cpu_after_trail() - cpu) * 1e6 / count, delays)}


async def live(run: Run) -> Figures:
    """The delay is from a forward's POST to its frame on the wallet's socket. The cost includes the ack."""
    async with checkouts(run) as sides:
        rounds = {
            name: partial(_live, run, running, *await Load(running, run.progress).enrolled(1))
            for name, running in sides.items()
        }
        return await run.alternate(**rounds)


async def limits(run: Run) -> Figures:
    """The default rate limits beside none. Each connection has its own address, so that none is refused."""
    async with target(RATE_LIMIT="") as limited, target() as free:
        for running in (limited, free):
            running.clients = map(str, IPv4Network("127.1.0.0/16").hosts())
        return await run.alternate(on=new_wallets(run, limited), off=new_wallets(run, free))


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
