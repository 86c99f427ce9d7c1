"""Reading and writing a stream's configuration."""

from bridge.errors import Denied, Rejected, SetupError
from bridge.link.connection import Link
from bridge.link.streams import NO_PEERS, NO_TIER, STREAM_NOT_FOUND, call
from bridge.setup.server_checks import jetstream
from bridge.setup.stream_plan import Config

# As `max_msg_size`, it lets no message in.
CLOSED = 1
NOT_CLUSTERED = 10074
_NAME_IN_USE = 10058
_NO_STORAGE = 10047
_STREAM_TOO_LARGE = 10122


async def current_config(link: Link, name: str) -> Config | None:
    try:
        config: Config = (await jetstream(link, f"STREAM.INFO.{name}"))["config"]
        return config
    except Rejected as error:
        if error.code == STREAM_NOT_FOUND:
            return None
        raise


async def write_stream(link: Link, verb: str, config: Config) -> None:
    try:
        await call(link, f"STREAM.{verb}.{config['name']}", config)
    except Denied as error:
        raise SetupError(
            f"This NATS user may not {verb.lower()} the stream {config['name']}. "
            "Have an administrator run `mediator provision` with these settings."
        ) from error
    except Rejected as error:
        if error.code in (_NO_STORAGE, _STREAM_TOO_LARGE) or "insufficient storage" in error.description:
            raise SetupError(
                f"JetStream cannot reserve {config['max_bytes']} bytes for {config['name']}: {error.description}. "
                "Give the server or the account more storage, or lower STORE_MAX_BYTES, REGISTRY_MAX_BYTES or "
                "EVENTS_MAX_BYTES and run `mediator provision`."
            ) from error
        if error.code in (NO_PEERS, NOT_CLUSTERED, NO_TIER):
            raise Rejected(
                error.code,
                f"{error.description}; NATS_REPLICAS sets how many are needed, now {config['num_replicas']}",
            ) from error
        if error.code != _NAME_IN_USE:  # Another node was first.
            raise
