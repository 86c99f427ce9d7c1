"""The `mediator` command."""

import sys

import typer

from bridge.errors import StoreError
from mediator.commands import demo, keys, provision, serve
from mediator.env_file import load_env_file

app = typer.Typer(
    help="A DIDComm v2 mediator on NATS JetStream. Settings come from the environment and from ./.env.",
    no_args_is_help=True,
    add_completion=False,
    # Rich tracebacks can show local variables, and with them keys.
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(demo.demo)
app.command()(keys.keys)
app.command()(keys.invite)
app.command()(provision.provision)


def main() -> None:
    try:
        load_env_file()
        app(prog_name="mediator")
    except StoreError as error:
        sys.exit(f"mediator: {error}")
