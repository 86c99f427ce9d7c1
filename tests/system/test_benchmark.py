import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench.figures import TURN, Cost, Run
from bench.ports import free_port

ROOT = Path(__file__).parents[2]


def bench(tmp_path, *args):
    output = tmp_path / "figures.json"
    command = [sys.executable, "-m", "bench", *args, "--size", "0.002", "--rounds", "1", "--output", output]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(output.read_text())


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_benchmark_runs_and_writes_its_figures(tmp_path):
    figures = bench(tmp_path, "v1", "sockets", "trickle", "live", "--against", ROOT)
    assert figures["trickle"]["this forward"]["cpu_us"] > 0
    assert figures["live"]["this / other delivery"]["delay"] > 0
    assert {f"this / other {phase}" for phase in ("forward", "drain", "empty_poll")} < figures["v1"].keys()
    assert figures["sockets"]["reconnected"]["got_their_mail"] == figures["sockets"]["idle"]["count"] == 20


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_cases_that_need_more_servers_or_a_filled_store_run(tmp_path):
    figures = bench(tmp_path, "cluster", "posts", "wave", "million", "--against", ROOT)
    assert figures["cluster"]["this / other drain"]["per_second"] > 0
    assert figures["posts"]["this forward_and_post"]["per_second"] > 0
    assert figures["wave"]["this / other wallet"]["delay"] > 0
    assert figures["million"]["full / tenth drain"]["per_second"] > 0
    assert figures["million"]["full_new / tenth_new drain"]["per_second"] > 0


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_interface_is_timed(tmp_path):
    figures = bench(tmp_path, "interfaces", "operating")
    assert figures["interfaces"]["limits on, socket large drain"]["ms"] > 0
    assert figures["operating"]["mediator probe {url}"]["status"] == 0


def test_a_folder_that_is_no_checkout_is_not_compared_with(tmp_path):
    command = [sys.executable, "-m", "bench", "single", "--against", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 2
    assert "checkout" in result.stderr


def test_a_side_that_only_waits_lets_the_next_work(tmp_path):
    order, worked = [], asyncio.Event()

    async def waiting():
        async with TURN.get().passed():
            await worked.wait()
        order.append("waited")
        return {"work": Cost(1, 1)}

    async def working():
        worked.set()
        for _ in range(10):
            await asyncio.sleep(0)
        order.append("worked")
        return {"work": Cost(1, 1)}

    asyncio.run(Run(None, 1, 1, None, tmp_path).alternate(a=waiting, b=working))
    assert order == ["worked", "waited"]


def test_sides_take_turns_and_a_ratio_is_the_median_of_the_rounds(tmp_path):
    order = []

    def side(name, costs):
        async def one():
            order.append(name)
            return {"work": Cost(1, costs.pop(0))}

        return one

    run = Run(None, 1, 3, None, tmp_path)
    figures = asyncio.run(run.alternate(a=side("a", [10, 20, 90]), b=side("b", [20, 10, 30])))
    assert "".join(order) == "abbaab"
    assert figures["a work"]["cpu_us"] == figures["b work"]["cpu_us"] == 20
    assert figures["a / b work"] == {"cpu": 2, "cpu_range": [0.5, 3], "per_second": 1}


def test_processes_that_run_at_once_are_never_given_the_same_port():
    ask = "from bench.ports import free_port; print(*(free_port() for _ in range(500)))"
    ours = {free_port() for _ in range(500)}
    theirs = subprocess.run([sys.executable, "-c", ask], cwd=ROOT, capture_output=True, check=True).stdout
    assert len(ours | set(map(int, theirs.split()))) == 1000
