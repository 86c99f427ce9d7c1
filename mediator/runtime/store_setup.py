"""Opening the store that the settings describe."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from bridge.errors import SetupError
from bridge.link.connection import Link
from bridge.link.starting import patiently
from bridge.setup.embedded.server import EmbeddedServer, InUse
from bridge.setup.formats import migrate
from bridge.setup.manifest import read_manifest
from bridge.setup.provisioning import provision
from bridge.store import Store
from mediator.config.settings import MIB, Settings
from mediator.didcomm.dids import PEER_2, alias, canonical
from mediator.keys.key_file import Keys, create_keys, load_keys


def payload_for_replies(settings: Settings) -> int:
    """The `max_payload` that carries the largest delivery as a reply over NATS."""
    return max(settings.envelope_max_bytes + MIB // 4, MIB)


@asynccontextmanager
async def embedded_server(settings: Settings, *, join: bool = False) -> AsyncIterator[str | None]:
    """Gives the embedded server's URL, or None when `NATS_URL` is set. With `join`, a running one will do."""
    if settings.nats_url:
        yield None
        return
    server = EmbeddedServer(settings.data_dir / "nats")
    async with AsyncExitStack() as stack:
        try:
            url = await stack.enter_async_context(server.running(payload_for_replies(settings)))
        except InUse:
            if not join:
                raise
            url = server.url
        except OSError as error:
            raise SetupError(f"DATA_DIR: cannot use {settings.data_dir}: {error.strerror}") from error
        yield url


async def keys_for(settings: Settings, link: Link) -> Keys:
    """Makes the key file only for a store that has none yet."""
    path = settings.keys_path
    if not path.exists():
        # Looked for again, since a node that shares the file may have made both meanwhile.
        if await patiently(lambda: read_manifest(link)) and not path.exists():
            raise SetupError(
                f"KEYS_FILE: there is no {path}, but the store was made with a key file and opens with no other. "
                "Copy it from another node or a backup."
            )
        create_keys(path)
    return load_keys(path)


def _alias_of(spelling: str) -> str | None:
    """Keys of DIDComm v1 are names too, and have no alias."""
    return alias(canonical(spelling)) if spelling.startswith(PEER_2) else None


async def open_store(
    settings: Settings, link: Link, keys: Keys, *, tighten: bool = False, replace_lost: bool = False
) -> Store:
    """Provisions the store, and migrates it if it has an earlier format."""
    made = await patiently(
        lambda: provision(link, keys.store, settings.limits, tighten=tighten, replace_lost=replace_lost)
    )
    store = Store(link, keys.store, made.limits, made.manifest.id, made.replicas, _alias_of)
    manifest = await patiently(lambda: migrate(link, made.manifest, store.registry, store.keylists))
    store.upgraded_at = manifest.upgraded_at
    keys.drop_retired()
    return store
