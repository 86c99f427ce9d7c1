"""`mediator names`."""

import re
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from bridge.errors import SetupError
from mediator.commands.remote import AsJson, Remote, print_json, report
from mediator.commands.terminal import Yes, confirm, local_time, print_facts, print_table
from mediator.operator import shapes
from mediator.operator.wording import contests

names = typer.Typer(help="List contested DIDs and keys, and free one from its holder.", no_args_is_help=True)

Named = Annotated[str, typer.Argument(metavar="NAME", help="A DID, a v1 key, or an id from `names list`.")]


def _name_id(remote: Remote, name: str) -> str:
    if re.fullmatch("[0-9a-fA-F]{32}", name := name.strip()):
        return name.lower()
    return remote.call("POST", "/lookup", shapes.Holder, shapes.Lookup(name)).name


def _print_name(name: shapes.Name) -> None:
    print_facts({"Name": name.id, "Held by": f"{name.holder}, which {contests.standing(name)}"})
    print()
    if name.asked:
        rows = ((contests.asker(one), local_time(one.first), local_time(one.last)) for one in name.asked)
        print_table(("asked for by", "first", "last"), rows)
    else:
        print(contests.NOT_ASKED)


@names.command("list")
def list_names(as_json: AsJson = False) -> None:
    """List the names that a wallet was refused because another account holds them."""
    found = Remote().get("/names", shapes.Names)
    if as_json:
        print_json(found)
    elif found.names:
        rows = (
            (name.id, name.holder, contests.standing(name), contests.asker(one), local_time(one.last))
            for name in found.names
            for one in name.asked
        )
        print_table(("name", "held by", "which", "asked for by", "last asked"), rows)
        print("No DID is shown. To see whether one is here, run: mediator names show DID", file=sys.stderr)
    else:
        print(contests.NONE)


@names.command()
def show(name: Named, as_json: AsJson = False) -> None:
    """Show who holds a name, and who has asked for it."""
    remote = Remote()
    found = remote.get(f"/names/{_name_id(remote, name)}", shapes.Name)
    if as_json:
        print_json(found)
    else:
        _print_name(found)


@names.command()
def free(
    name: Named,
    holder: Annotated[
        str | None, typer.Option("--from", metavar="MAILBOX", help="The id of the holder that you saw.")
    ] = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Take one name from its holder, so that another wallet can have it."""
    if yes and not holder:
        raise SetupError("With --yes, give the holder's id as --from: the name may have changed hands.")
    remote = Remote()
    found = remote.get(f"/names/{_name_id(remote, name)}", shapes.Name)
    if found.proven:
        raise SetupError(contests.PROVEN)
    holder = holder or found.holder
    if not yes:
        with redirect_stdout(sys.stderr):
            _print_name(found)
    confirm(f"\n{contests.CONSEQUENCES}\nFree it from {holder}?", yes)
    result = remote.call("POST", f"/names/{found.id}/free", shapes.Freed, holder=holder)
    report(result, contests.freed(result), as_json)
