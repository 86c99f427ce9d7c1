"""Rewrites the table of shared things in the page that is named: docs/limits.md."""

import sys
from pathlib import Path

from mediator.config.settings import Settings
from mediator.config.shared import Row, shared_things

_BEGIN = "<!-- Generated from mediator/config/shared.py by `make docs`. -->\n"
_END = "<!-- End of the generated table. -->\n"
_HEAD = "| What | Size | One address | Beyond that | Metric |\n|---|---|---|---|---|\n"


def _line(row: Row) -> str:
    metric = f"`{row.metric}`" + (f": `{row.label}`" if row.label else "")
    return f"| {row.what} | {row.size} | {row.part} | {row.refusal} | {metric} |\n"


def with_table(page: str) -> str:
    rows = "".join(map(_line, shared_things(Settings.model_construct()).values()))
    return f"{page[: page.index(_BEGIN)]}{_BEGIN}\n{_HEAD}{rows}\n{page[page.index(_END) :]}"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_table(path.read_text()))
