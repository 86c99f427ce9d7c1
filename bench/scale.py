"""The same work on a small store and on one ten times its size, and how long the large one takes to start."""

import random
import signal
import time
from itertools import cycle, islice

from bench.figures import ROUNDS, Figures, Run
from bench.target import Target, target
from bench.traffic import Cost, Load, Wallet

ACCOUNTS, MESSAGES = 100_000, 500_000
# Per round. A tenth of the accounts stay empty, for the polls.
FORWARDS, DRAINED, POLLS = 5000, 1000, 4000
_FILL_STEP = 25_000
FIRST_PAGE = ("/", "/api/v1/overview", "/api/v1/mailboxes")


async def _fill(load: Load, holders: list[Wallet], count: int) -> None:
    # Round after round, so that each mailbox's mail is spread over the whole store.
    recipients = islice(cycle(holders), count)
    while step := list(islice(recipients, _FILL_STEP)):
        await load.forward(step)


async def _measure(run: Run, load: Load, holders: list[Wallet], empty: list[Wallet]) -> Figures:
    chooser = random.Random(1)
    costs: dict[str, list[Cost]] = {"forward": [], "drain": [], "empty_poll": []}
    drained = chooser.sample(holders, run.scaled(DRAINED) * ROUNDS)
    for number in range(ROUNDS):
        costs["forward"].append(await load.forward(chooser.choices(holders, k=run.scaled(FORWARDS))))
        costs["drain"].append(await load.drain(drained[number::ROUNDS]))
        costs["empty_poll"].append(await load.poll(chooser.choices(empty, k=run.scaled(POLLS))))
    return {name: run.best(measured) for name, measured in costs.items()}


async def _restart(running: Target, how: signal.Signals) -> Figures:
    running.stop(how)
    began, ready = time.monotonic(), await running.start()
    await running.operator(FIRST_PAGE[1])
    return {"serving_s": round(ready, 1), "console_s": round(time.monotonic() - began, 1)}


async def _at_size(run: Run, fraction: float, *, restart: bool) -> Figures:
    async with target() as running:
        load = Load(running, run.progress)
        wallets = await load.enrol(run.scaled(round(ACCOUNTS * fraction)))
        empty, holders = wallets[: len(wallets) // 10], wallets[len(wallets) // 10 :]
        await _fill(load, holders, run.scaled(round(MESSAGES * fraction)))
        figures = await _measure(run, load, holders, empty)
        began = time.monotonic()
        for path in FIRST_PAGE:
            await running.operator(path)
        figures["console"] = {"first_page_ms": round((time.monotonic() - began) * 1000)}
        figures["memory"] = running.memory()
        if restart:
            figures["after_clean_stop"] = await _restart(running, signal.SIGTERM)
            figures["after_kill_9"] = await _restart(running, signal.SIGKILL)
        return figures


async def scale(run: Run) -> Figures:
    small, large = await _at_size(run, 0.1, restart=False), await _at_size(run, 1, restart=True)
    ratios = {
        name: round(large[name]["cpu_us"] / small[name]["cpu_us"], 2)
        for name in ("forward", "drain", "empty_poll")
    }
    sizes = (("tenth", small), ("full", large))
    return {f"{size}_{name}": figures for size, found in sizes for name, figures in found.items()} | {
        "ratio": ratios
    }
