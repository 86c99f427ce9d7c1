"""What commands show the operator, and how they ask before a change that cannot be undone."""

import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated

import typer

from bridge.errors import SetupError

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def printable(text: object) -> str:
    return "".join(character if character.isprintable() else " " for character in str(text))


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Never wraps or cuts a cell, so that an id can be copied. A heading that ends in > aligns to the right."""
    table = [[name.rstrip(">").upper() for name in heading], *([*map(printable, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = zip(heading, row, widths, strict=True)
        print("  ".join(c.rjust(w) if name.endswith(">") else c.ljust(w) for name, c, w in cells).rstrip())


def print_facts(facts: dict[str, object]) -> None:
    width = max(map(len, facts)) + 1
    print("\n".join(f"{name:<{width}} {printable(value)}" for name, value in facts.items()), flush=True)


def confirm(question: str, yes: bool) -> None:
    """Raises unless the operator agrees. The question goes to stderr, to keep --json clean."""
    if not yes:
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise SetupError("Nothing was changed. Confirm, or pass --yes, to go ahead.")
