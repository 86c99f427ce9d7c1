"""The standard `OTEL_*` variables. The SDK would pass over most mistakes in them, so they are checked here."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn, get_args

from yarl import URL

from bridge.errors import SetupError

Signal = Literal["TRACES", "METRICS", "LOGS"]

SAMPLING_RATE = 0.05
EXPORT_INTERVAL_MS = 15_000
_OTLP = "OTEL_EXPORTER_OTLP_"
_SAMPLERS = ("traceidratio", "always_on", "always_off")
_BATCHING = {"TRACES": "OTEL_BSP_", "LOGS": "OTEL_BLRP_"}
_COUNT = re.compile(
    r"OTEL_(BSP|BLRP)_(SCHEDULE_DELAY|EXPORT_TIMEOUT|MAX_\w+_SIZE)|OTEL_METRIC_EXPORT_\w+|OTEL_\w+_LIMIT"
)
_HEADER = re.compile(r"\s*([\w.-]+\s*=[ -~]*)?", re.ASCII)


@dataclass(frozen=True, slots=True)
class Destination:
    grpc: bool
    timeout_seconds: float
    gzip: bool


@dataclass(frozen=True, slots=True)
class Plan:
    destinations: dict[Signal, Destination]
    sampling_rate: float
    interval_seconds: float


def _refuse(name: str, expected: str) -> NoReturn:
    # Without the value, which may be a credential.
    raise SetupError(f"{name}: expected {expected}")


def _choice(name: str, *choices: str) -> str | None:
    if name not in os.environ:
        return None
    value = os.environ[name] = os.environ[name].lower()
    return value if value in choices else _refuse(name, f"one of {', '.join(choices)}")


def _number(name: str, default: float, expected: str, low: float, high: float = 2**31) -> float:
    try:
        value = float(os.environ.get(name, default))
    except ValueError:
        value = math.nan
    return value if low <= value <= high else _refuse(name, expected)


def _option(signal: Signal, option: str) -> str:
    """The name of the variable that applies: the signal's own if that is set."""
    own = f"{_OTLP}{signal}_{option}"
    return own if own in os.environ else _OTLP + option


def _check_endpoint(signal: Signal, *, grpc: bool) -> None:
    name = _option(signal, "ENDPOINT")
    insecure = _choice(_option(signal, "INSECURE"), "true", "false")
    if not (value := os.environ.get(name)):
        return
    try:
        # gRPC takes a bare host and port too, once it has been told whether to use TLS.
        url = URL(f"http://{value}" if grpc and insecure and "://" not in value else value)
        usable = url.scheme in ("http", "https") and url.host and not re.search(r"\s", value)
    except ValueError:
        usable = False
    if not usable:
        _refuse(name, f"a URL such as http://localhost:{4317 if grpc else 4318}")
    if url.user or url.password:
        _refuse(name, f"a URL without credentials; they go in {_OTLP}HEADERS")


def _destination(signal: Signal) -> Destination | None:
    exporter = _choice(f"OTEL_{signal}_EXPORTER", "otlp", "none")
    if exporter == "none" or not (exporter or _option(signal, "ENDPOINT") in os.environ):
        return None
    grpc = _choice(_option(signal, "PROTOCOL"), "http/protobuf", "grpc") == "grpc"
    _check_endpoint(signal, grpc=grpc)
    gzip = _choice(_option(signal, "COMPRESSION"), "gzip", "none") == "gzip"
    headers = _option(signal, "HEADERS")
    if not all(map(_HEADER.fullmatch, os.environ.get(headers, "").split(","))):
        _refuse(headers, "name=value pairs, separated by commas")
    for option in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"):
        name = _option(signal, option)
        if (path := os.environ.get(name)) and not (Path(path).is_file() and os.access(path, os.R_OK)):
            _refuse(name, "a file that can be read")
    # Milliseconds, as the specification has it. The Python exporters by themselves would read seconds.
    timeout = _number(_option(signal, "TIMEOUT"), 10_000, "milliseconds, at least 100", 100)
    return Destination(grpc, timeout / 1000, gzip)


def _sampling_rate() -> float:
    # No trace has a parent, since context from the edge is not trusted. So `parentbased_` changes nothing.
    sampler = _choice("OTEL_TRACES_SAMPLER", *_SAMPLERS, *(f"parentbased_{name}" for name in _SAMPLERS))
    if sampler and "always" in sampler:
        return float(sampler.endswith("always_on"))
    return _number("OTEL_TRACES_SAMPLER_ARG", 1 if sampler else SAMPLING_RATE, "a fraction from 0 to 1", 0, 1)


def _check_sdk_options() -> None:
    for name, value in os.environ.items():
        if _COUNT.fullmatch(name) and not (re.fullmatch("[0-9]{1,9}", value) and int(value)):
            _refuse(name, "a whole number above 0")
    for prefix in _BATCHING.values():
        batch, queue = prefix + "MAX_EXPORT_BATCH_SIZE", prefix + "MAX_QUEUE_SIZE"
        if int(os.environ.get(batch, 512)) > int(os.environ.get(queue, 2048)):
            _refuse(queue, f"at least {batch}, which is 512 unless it is set")
    if not all("=" in pair for pair in filter(None, os.getenv("OTEL_RESOURCE_ATTRIBUTES", "").split(","))):
        _refuse("OTEL_RESOURCE_ATTRIBUTES", "name=value pairs, separated by commas")
    _choice(_OTLP + "METRICS_TEMPORALITY_PREFERENCE", "cumulative", "delta", "lowmemory")


def read_plan() -> Plan | None:
    """None when nothing is to be exported. It tidies the variables in place, because the SDK reads them too."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        # Compose and shells pass an unset variable as an empty one.
        if value := os.environ.pop(name).strip():
            os.environ[name] = value
    if _choice("OTEL_SDK_DISABLED", "true", "false") == "true":
        return None
    if "OTEL_CONFIG_FILE" in os.environ:
        _refuse("OTEL_CONFIG_FILE", "it unset; the mediator reads the OTEL_* variables only")
    destinations = {signal: found for signal in get_args(Signal) if (found := _destination(signal))}
    if not destinations:
        return None
    _check_sdk_options()
    rate = _sampling_rate()
    if os.getenv("OTEL_TRACES_SAMPLER", "").endswith("always_off"):
        destinations.pop("TRACES", None)
    interval = _number("OTEL_METRIC_EXPORT_INTERVAL", EXPORT_INTERVAL_MS, "milliseconds, at least 100", 100)
    return Plan(destinations, rate, interval / 1000)
