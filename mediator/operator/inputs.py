"""Turning a request into a checked value, and an error into a status."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import anyio
import msgspec
from msgspec import inspect
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from bridge.books.question_service import NoBooks

# Room for the longest DID, percent-encoded.
BODY_MAX_BYTES = 32 * 1024
_BODY_SECONDS = 10

T = TypeVar("T", bound=msgspec.Struct)


def checked(given: Mapping[str, Any], shape: type[T]) -> T:
    """A blank value counts as none, which is how a form leaves a field out. No value depends on its case."""
    values = {name: text for name, value in given.items() if (text := str(value).strip().lower())}
    return converted(values, shape)


def picked(given: Mapping[str, Any], shape: type[T]) -> T:
    """For the console, whose addresses pass through other tools and gain parameters on the way."""
    return checked({name: given[name] for name in shape.__struct_fields__ if name in given}, shape)


def converted(values: Mapping[str, Any], shape: type[T]) -> T:
    try:
        return msgspec.convert(values, shape, strict=False)
    except msgspec.ValidationError as error:
        raise _explained(error, shape) from error


def _explained(error: msgspec.ValidationError, shape: type) -> HTTPException:
    """Says what the field must be, in place of the parser's words."""
    described = inspect.type_info(shape)
    assert isinstance(described, inspect.StructType)
    fields = {field.name: field.type for field in described.fields}
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", str(error), re.DOTALL):
        return HTTPException(400, f"There is no “{unknown[1][:40]}” here, only {', '.join(fields)}.")
    if named := re.search(r"(?:required field `|(?:at|in) `\$\.)(\w+)[^`]*`$", str(error)):
        return HTTPException(400, f"The value of “{named[1]}” must be {_expected(fields[named[1]])}.")
    # A rule between fields raises an error in our own words.
    return HTTPException(400, f"{error.__cause__}." if error.__cause__ else "The body must be a JSON object.")


def _expected(kind: inspect.Type, description: str = "text") -> str:
    match kind:
        case inspect.Metadata():
            return _expected(kind.type, (kind.extra_json_schema or {}).get("description", description))
        case inspect.UnionType():
            return _expected(kind.types[0], description)
        case inspect.ListType():
            return f"a list, each item {_expected(kind.item_type)}"
        case inspect.LiteralType():
            return "one of " + ", ".join(map(str, kind.values))
        case inspect.IntType():
            return f"a whole number from {kind.ge:,} to {kind.le:,}"
        case inspect.FloatType():
            return f"a number from {kind.ge:,} to {kind.le:,}"
        case inspect.BoolType():
            return "true or false"
        case inspect.DateTimeType():
            return "a time such as 2027-01-31T12:00:00Z"
    return re.sub(r"^[A-Z](?=[a-z ])", lambda first: first[0].lower(), description).rstrip(".")


def parameters(request: Request, shape: type[T]) -> T:
    return checked({**request.query_params, **request.path_params}, shape)


async def _body(request: Request) -> bytes:
    body = b""
    try:
        with anyio.fail_after(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > BODY_MAX_BYTES:
                    raise HTTPException(413, f"The body is longer than {BODY_MAX_BYTES} bytes.")
    except (TimeoutError, ClientDisconnect) as error:
        raise HTTPException(408, "The body did not arrive.") from error
    return body


async def json_body(request: Request, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(await _body(request) or b"{}", type=shape)
    except msgspec.ValidationError as error:
        raise _explained(error, shape) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HTTPException(400, "The body is not JSON.") from error


async def form(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await _body(request)).decode(errors="replace")))


def refusal(error: Exception) -> HTTPException:
    """`error` is an HTTPException or a StoreError."""
    if isinstance(error, HTTPException):
        return error
    detail = str(error) if isinstance(error, NoBooks) else f"The store cannot be used just now: {error}."
    return HTTPException(503, detail, {"Retry-After": "2"})
