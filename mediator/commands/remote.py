"""The operator API as the commands use it: that of the node which the settings describe."""

import http.client
import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from typing import Annotated, TypeVar
from urllib.parse import urlencode

import msgspec
import typer

from bridge.errors import SetupError
from mediator.commands.terminal import printable
from mediator.config.settings import load_settings
from mediator.operator.shapes import API, TIME_HEADER, Problem
from mediator.operator.token import operator_token

_READ_SECONDS = 15
# Purging the largest mailbox takes 100,000 deletions.
_CHANGE_SECONDS = 600

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, as the API gives it.")]

T = TypeVar("T")


class NotNow(SetupError):
    """The node or its store does not answer, which may pass."""


class NoNode(NotNow):
    """Nothing answers at the operator's port."""


class Remote:
    def __init__(self) -> None:
        settings = load_settings()
        self._url = settings.operator_listen.url
        self._token = operator_token(settings)
        # The store's time, as of the last answer.
        self.now = datetime.now(UTC)

    def get(self, path: str, shape: type[T], **query: object) -> T:
        return self.call("GET", path, shape, **query)

    def call(
        self, method: str, path: str, shape: type[T], body: msgspec.Struct | None = None, /, **query: object
    ) -> T:
        given = {name: value for name, value in query.items() if value is not None}
        target = f"{API}{path}?{urlencode(given)}"
        # http.client follows no redirect and uses no proxy, so the token goes to this address alone.
        seconds = _READ_SECONDS if method == "GET" else _CHANGE_SECONDS
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        try:
            with closing(
                http.client.HTTPConnection(self._url.removeprefix("http://"), timeout=seconds)
            ) as link:
                link.request(
                    method, target, None if body is None else json.dumps(msgspec.to_builtins(body)), headers
                )
                response = link.getresponse()
                answer = response.read()
            if response.status == 200:
                if store_time := response.getheader(TIME_HEADER):
                    self.now = datetime.fromtimestamp(float(store_time), UTC)
                return msgspec.json.decode(answer, type=shape)
            detail = printable(msgspec.json.decode(answer, type=Problem).detail)
        except OSError as error:
            raise NoNode(
                f"No mediator answers at {self._url} (OPERATOR_LISTEN): {error.strerror or error}. "
                "Is `mediator serve` running?"
            ) from error
        except http.client.IncompleteRead as error:
            raise NotNow(f"The answer from {self._url} was cut short.") from error
        except (http.client.HTTPException, msgspec.DecodeError, ValueError) as error:
            raise SetupError(
                f"What answers at {self._url} (OPERATOR_LISTEN) is not the operator API."
            ) from error
        if response.status == 401:
            detail += (
                " Set OPERATOR_TOKEN to one that holds, or use the DATA_DIR of the running `mediator serve`."
            )
        raise NotNow(detail) if response.status == 503 else SetupError(detail)


def print_json(value: object) -> None:
    """On one line, and in ASCII, so that it holds nothing a terminal would act on."""
    print(json.dumps(msgspec.to_builtins(value)), flush=True)


def report(result: msgspec.Struct, in_words: str, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        print(printable(in_words))


@contextmanager
def as_typed() -> Iterator[None]:
    """Ends the command with the words of a function in `typed`."""
    try:
        yield
    except ValueError as error:
        raise SetupError(str(error)) from error
