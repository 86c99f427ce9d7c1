"""What sockets, large envelopes and time cost in memory."""

import asyncio
import json
import resource
import time
from itertools import cycle, islice

import nats
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from bench.figures import Figures, Run, percentiles
from bench.target import Target, target
from bench.traffic import Connection, Load, Wallet, letter

SOCKETS, LARGE_ENVELOPES, SOAK_SECONDS, SOAK_WALLETS = 10_000, 100, 600, 200


async def _live(running: Target, wallet: Wallet) -> ClientConnection:
    socket = await connect(
        f"ws://127.0.0.1:{running.port}/ws", proxy=None, open_timeout=120, ping_interval=None
    )
    await socket.send(wallet.go_live())
    if not (await wallet.open(await socket.recv(decode=False))).body.get("live_delivery"):
        socket.transport.abort()
        raise RuntimeError("a socket was refused live delivery")
    return socket


async def _all_live(running: Target, wallets: list[Wallet]) -> list[ClientConnection]:
    """All at once. A wallet that is told to come back later does so."""

    async def insist(wallet: Wallet) -> ClientConnection:
        for _ in range(60):
            try:
                return await _live(running, wallet)
            except (RuntimeError, OSError, WebSocketException):
                await asyncio.sleep(1)
        raise RuntimeError("a wallet could not go live")

    return await asyncio.gather(*map(insist, wallets))


async def _consumers(running: Target) -> int:
    client = await nats.connect(running.nats_url)
    count: int = json.loads((await client.request("$JS.API.INFO", timeout=10)).data)["consumers"]
    await client.close()
    return count


async def sockets(run: Run) -> Figures:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536), most))
    async with target() as running:
        load = Load(running, run.progress)
        wallets = await load.enrol(run.scaled(SOCKETS))
        before, consumers = sum(running.memory().values()), await _consumers(running)
        opened = await _all_live(running, wallets)
        await running.settle()
        idle = {
            "count": len(opened),
            "kb_each": round((sum(running.memory().values()) - before) * 1000 / len(opened), 1),
            "consumers_added": await _consumers(running) - consumers,
        }
        for socket in opened:
            socket.transport.abort()
        await asyncio.gather(*(socket.wait_closed() for socket in opened))
        began = time.monotonic()
        opened = await _all_live(running, wallets)
        seconds = time.monotonic() - began
        await load.forward(wallets)
        served = 0
        async with asyncio.timeout(120):
            for wallet, socket in zip(wallets, opened, strict=True):
                served += len((await wallet.open(await socket.recv(decode=False))).attachments)
                socket.transport.abort()
    return {"idle": idle, "reconnected": {"seconds": round(seconds, 1), "got_their_mail": served}}


async def large(run: Run) -> Figures:
    """Envelopes of 1 MiB, all sent at once, while one wallet polls without pause."""
    async with target() as running:
        poller, *wallets = await Load(running, run.progress).enrol(run.scaled(LARGE_ENVELOPES) + 1)
        envelopes = [(await wallet.forward(letter(585_000))).ljust(2**20) for wallet in wallets]
        polling, *connections = [await Connection.to(running) for _ in range(len(wallets) + 1)]
        before, delays = running.memory(), []
        peak, began = dict(before), time.monotonic()
        sending = asyncio.gather(
            *(c.post(envelope) for c, envelope in zip(connections, envelopes, strict=True))
        )
        while not sending.done():
            poll, asked = poller.poll(), time.monotonic()
            await polling.post(poll)
            delays.append(time.monotonic() - asked)
            peak = {name: max(size, peak[name]) for name, size in running.memory().items()}
        await sending
    return {
        "sent": {"count": len(envelopes), "seconds": round(time.monotonic() - began, 1)},
        "peak_added": {name: round(size - before[name]) for name, size in peak.items()},
        "small_requests": {"count": len(delays)} | percentiles(delays),
    }


async def soak(run: Run) -> Figures:
    """Every wallet connects, is sent mail, takes it and drops its socket, again and again."""
    seconds, samples, cycles = SOAK_SECONDS * run.size, [], 0
    async with target() as running:
        wallets = await Load(running, run.progress).enrol(SOAK_WALLETS)
        end, task = time.monotonic() + seconds, run.progress.add_task("soak", total=10)

        async def churn(own: list[Wallet]) -> None:
            nonlocal cycles
            connection = await Connection.to(running)
            for number, wallet in enumerate(cycle(own)):
                socket = await _live(running, wallet)
                await connection.post(await wallet.forward())
                await wallet.acknowledge(connection, await socket.recv(decode=False))
                await socket.close() if number % 2 else socket.transport.abort()
                cycles += 1
                if time.monotonic() > end:
                    break
            connection.close()

        churning = asyncio.gather(*(churn(list(islice(wallets, start, None, 8))) for start in range(8)))
        for _ in range(10):
            await asyncio.wait([churning], timeout=seconds / 10)
            samples.append(running.memory())
            run.progress.advance(task)
        await churning
        run.progress.remove_task(task)
    by_tenth = {name: [round(sample[name]) for sample in samples] for name in samples[0]}
    return {"run": {"seconds": round(seconds), "sockets": cycles}, "by_tenth": by_tenth}
