"""`mediator webhooks`."""

import sys
from typing import Annotated

import typer

from bridge.books.questions import PAGE_MAX
from bridge.errors import SetupError
from mediator.commands.remote import AsJson, Remote, print_json, report
from mediator.commands.terminal import local_time, print_table
from mediator.operator.shapes import Replaying, ReplayingAll, Webhooks
from mediator.operator.wording import actions, history

webhooks = typer.Typer(help="List webhook attempts, and replay those that failed.", no_args_is_help=True)


@webhooks.command("list")
def list_attempts(
    failed: Annotated[bool, typer.Option("--failed", help="Only final failures.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=PAGE_MAX, help="Rows to a page.")] = 50,
    before: Annotated[int | None, typer.Option(min=0, help="Only attempts before this position.")] = None,
    as_json: AsJson = False,
) -> None:
    """List attempts, newest first."""
    page = Remote().get("/webhooks", Webhooks, failed=failed, limit=limit, before=before)
    if as_json:
        print_json(page)
        return
    if not page.configured:
        print("Webhooks are off on this node: WEBHOOK_URL is not set.")
    if page.stopped:
        print(history.WEBHOOKS_STOPPED)
    if page.unreplayed:
        print(f"{history.unreplayed(page)}.")
    if page.pending:
        print(f"{history.backlog(page)}.")
    if not page.attempts:
        print("No final failures." if failed else "No attempts.")
        return
    print_table(
        ("position>", "time", "event", "mailbox", "attempt>", "outcome", "answer"),
        (
            (
                a.position,
                local_time(a.time),
                history.attempt_event(a),
                a.mailbox or "-",
                a.attempt,
                history.replay_result(a).lower() if a.replayed else a.outcome,
                history.answer_to(a),
            )
            for a in page.attempts
        ),
    )
    if page.next:
        print(f"There are more: add --before {page.next}", file=sys.stderr)


@webhooks.command()
def replay(
    positions: Annotated[
        list[int] | None, typer.Argument(min=0, help="Of final failures, from `list --failed`.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="All that have not been replayed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Post the events of final failures again."""
    if every == bool(positions):
        raise SetupError("Give either positions or --all.")
    remote = Remote()
    if every:
        everything = remote.call("POST", "/webhooks/replay", ReplayingAll)
        report(everything, actions.replaying_all(everything), as_json)
    for position in positions or ():
        result = remote.call("POST", f"/webhooks/{position}/replay", Replaying)
        report(result, f"{position}: {actions.replaying(result)}", as_json)
