"""Phases of load, and what each costs the mediator."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rich.progress import Progress

from bench.affinidi import Affinidi, AffinidiWallet
from bench.connection import Connection
from bench.figures import Cost
from bench.target import Target
from bench.wallets import V1Wallet, V2Wallet, Wallet
from mediator.didcomm.identity import Identity
from mediator.didcomm.resolver import Resolver

CONNECTIONS = 32

T = TypeVar("T")


@dataclass(frozen=True)
class Load:
    target: Target
    progress: Progress

    async def run(
        self,
        name: str,
        items: Sequence[T],
        work: Callable[[T, Connection], Awaitable[Any]],
        units: int | None = None,
        *,
        writes: bool = True,
    ) -> Cost:
        """Works through the items on all connections. The cost is per unit, and a unit is an item unless given."""
        connections = [await Connection.to(self.target) for _ in range(CONNECTIONS)]
        queue, task = enumerate(items), self.progress.add_task(name, total=len(items))

        async def through(connection: Connection) -> None:
            for number, item in queue:
                await work(item, connection)
                if not number % 200:
                    self.progress.update(task, completed=number)
            connection.close()

        cpu, began = self.target.cpu_seconds(), time.monotonic()
        await asyncio.gather(*map(through, connections))
        seconds, units = time.monotonic() - began, units or len(items)
        if not writes:
            await self.target.settle()
        spent = (await self.target.cpu_after_trail() if writes else self.target.cpu_seconds()) - cpu
        self.progress.remove_task(task)
        return Cost(units / seconds, spent * 1e6 / units)

    async def post(self, name: str, envelopes: list[bytes], *, writes: bool = True) -> Cost:
        return await self.run(
            name, envelopes, lambda envelope, connection: connection.post(envelope), writes=writes
        )

    async def v2_wallets(self, count: int, endpoints: Sequence[str] = ()) -> list[V2Wallet]:
        resolver, kind = Resolver(), AffinidiWallet if isinstance(self.target, Affinidi) else V2Wallet
        return [await kind.of(Identity.generate(endpoints), self.target.did, resolver) for _ in range(count)]

    async def v1_wallets(self, count: int) -> list[V1Wallet]:
        invitation_url = json.loads(await self.target.page("/"))["v1_invitation_url"]
        return [V1Wallet(invitation_url) for _ in range(count)]

    async def enrol(self, wallets: Sequence[Wallet]) -> Cost:
        return await self.run("enrol", wallets, lambda wallet, connection: wallet.enrol(connection))

    async def enrolled(self, count: int) -> list[V2Wallet]:
        await self.enrol(wallets := await self.v2_wallets(count))
        return wallets

    async def forward(self, recipients: Iterable[Wallet]) -> Cost:
        return await self.post("forward", [await wallet.forward() for wallet in recipients])

    async def drain(self, wallets: Sequence[Wallet]) -> Cost:
        return await self.run("drain", wallets, Wallet.drain, sum(wallet.owed for wallet in wallets))

    async def poll(self, wallets: Iterable[Wallet]) -> Cost:
        return await self.post("empty poll", [wallet.poll() for wallet in wallets], writes=False)
