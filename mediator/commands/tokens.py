"""`mediator tokens`."""

import sys
from typing import Annotated
from urllib.parse import quote

import typer

from mediator.commands.remote import AsJson, Remote, as_typed, print_json, report
from mediator.commands.terminal import local_time, print_table
from mediator.operator import typed
from mediator.operator.shapes import CreatedToken, NewToken, RevokedToken, Tokens
from mediator.operator.wording import actions

tokens = typer.Typer(help="Make, list and revoke tokens for the API and the console.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="What the log will call it, such as support.")]
_SCOPES = " ".join(f"{scope}: {meaning}" for scope, meaning in actions.SCOPES.items())


@tokens.command()
def create(
    name: Name,
    scope: Annotated[list[str], typer.Option("--scope", "--scopes", help=f"One or more. {_SCOPES}")],
    as_json: AsJson = False,
) -> None:
    """Make a token, and print it. It cannot be shown again."""
    with as_typed():
        wanted = NewToken(name.strip(), typed.scopes(" ".join(scope)))
    made = Remote().call("POST", "/tokens", CreatedToken, wanted)
    if as_json:
        print_json(made)
        return
    print(f"Made {made.name}, which may: {', '.join(made.scopes)}. Only its hash is stored.", file=sys.stderr)
    print(made.token)


@tokens.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List the named tokens."""
    found = Remote().get("/tokens", Tokens)
    if as_json:
        print_json(found)
    elif found.tokens:
        rows = ((t.name, ",".join(t.scopes), local_time(t.created), t.created_by) for t in found.tokens)
        print_table(("name", "scopes", "made", "by"), rows)
    else:
        print("There are no named tokens.")


@tokens.command()
def revoke(name: Name, as_json: AsJson = False) -> None:
    """Make a token useless on every node, and end its console sessions."""
    result = Remote().call("DELETE", f"/tokens/{quote(name.strip(), safe='')}", RevokedToken)
    report(result, actions.revoked(result), as_json)
