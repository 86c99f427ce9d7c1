"""What a check has to say."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "unknown", "warning", "failure"]


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    status: Status
    detail: str
    fix: str | None = None


def refusal(check: str, error: Exception, fix: str) -> Finding:
    """From an error that would stop `serve`. Its last sentence is its own fix, where it has several."""
    detail, _, own_fix = str(error).rpartition(". ")
    return Finding(check, "failure", f"{detail}." if detail else own_fix, own_fix if detail else fix)
