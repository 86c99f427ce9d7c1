import json
import os
import platform
import resource
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Annotated

import typer
import uvloop
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from bench import backups, growth, interfaces, memory, neighbours, restarts, scale, servers, throughput
from bench.figures import Figures, Run

CASES: dict[str, Callable[[Run], Coroutine[None, None, Figures]]] = {
    "single": throughput.single,
    "cluster": throughput.cluster,
    "v1": throughput.v1,
    "trickle": throughput.trickle,
    "limits": throughput.limits,
    "posts": throughput.posts,
    "live": throughput.live,
    "tracing": throughput.tracing,
    "workers": throughput.workers,
    "interfaces": interfaces.interfaces,
    "operating": interfaces.operating,
    "growth": growth.growth,
    "neighbours": neighbours.neighbours,
    "large": memory.large,
    "sockets": memory.sockets,
    "wave": memory.wave,
    "restarts": restarts.restarts,
    "handover": restarts.handover,
    "gaps": restarts.gaps,
    "million": scale.million,
    "backup": backups.backup,
    "soak": memory.soak,
}


def main(
    cases: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(CASES)}. Default: all.")] = None,
    size: Annotated[float, typer.Option(min=0.001, max=1, help="Multiplies every count.")] = 1,
    rounds: Annotated[int, typer.Option(min=1, max=15, help="A cost is the median of so many.")] = 7,
    against: Annotated[
        Path | None, typer.Option(help="Another checkout, for single, cluster, v1, trickle, live and wave.")
    ] = None,
    affinidi: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            resolve_path=True,
            help="Its mediator's program, for single and trickle.",
        ),
    ] = None,
    stores: Annotated[
        Path | None, typer.Option(help="A folder that keeps large stores for later runs.")
    ] = None,
    replicated: Annotated[
        bool, typer.Option("--replicated", help="Run `million` on three replicas.")
    ] = False,
    output: Annotated[Path, typer.Option(help="Where the JSON goes.")] = Path("bench.json"),
) -> None:
    """Measure a real mediator on loopback."""
    if unknown := set(cases or ()) - CASES.keys():
        raise typer.BadParameter(f"{', '.join(unknown)}: the cases are {', '.join(CASES)}")
    # Python would fall back on the installed package, and so compare this checkout with itself.
    if against and not (against := against.expanduser().resolve()).joinpath("mediator/__main__.py").exists():
        raise typer.BadParameter(f"{against} is not a checkout of the mediator", param_hint="--against")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    machine = {"cores": os.cpu_count(), "system": platform.machine(), "python": platform.python_version()}
    results: dict[str, Figures] = {"run": {"machine": machine | {"size": size, "rounds": rounds}}}
    with Progress(transient=True, refresh_per_second=2) as progress, servers.scratch() as scratch:
        kept = stores.expanduser().resolve() if stores else scratch
        run = Run(progress, size, rounds, against, kept, 3 if replicated else 1, affinidi)
        for name in progress.track(cases or list(CASES), description="cases"):
            results[name] = uvloop.run(CASES[name](run))
            output.write_text(json.dumps(results, indent=2) + "\n")
    table = Table("Case", "What", "Figures", caption=f"Also in {output}")
    for name, rows in results.items():
        for what, figures in rows.items():
            table.add_row(name, what, ", ".join(f"{key} {value}" for key, value in figures.items()))
        table.add_section()
    Console().print(table)


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(main)
app()
