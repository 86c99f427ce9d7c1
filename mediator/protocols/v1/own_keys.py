"""The mediator's keys in DIDComm v1.

Each generation of the key file gives one key, for its invitations and as its routing key. The Ed25519 key of its
DIDs opens envelopes too. Each connection gets a key of its own, because Credo fails on every message once two of its
connections show the same one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from bridge.accounts.connections import Connection
from mediator.didcomm.v1.keys import Keypair, Verkey
from mediator.keys.key_file import Generation
from mediator.protocols.request import Services

# Each key that is not in the key file costs reads of the store, and wallets name only one.
_LOOKED_UP = 2
# About 400 bytes each. Making a key pair from its seed costs as much as opening an envelope.
_keypair = lru_cache(20_000)(Keypair.from_seed)


@dataclass(frozen=True, slots=True)
class Addressed:
    keypair: Keypair
    generation: int | None
    # As `OwnKey.peer`: empty unless the key is a connection's.
    peer: str = ""
    # The whole record, if it had to be read to find the key.
    connection: Connection | None = None


def connection_key(generation: Generation, peer: Verkey) -> Keypair:
    """A request that is sent again gets the same key, and so takes no more room in the store."""
    return Keypair.derived(generation.signing, peer.point)


async def find(services: Services, candidates: Sequence[Verkey]) -> Addressed | None:
    """One of the keys that is ours: from the key file, or else a connection's or an imported one."""
    generations = services.identities.keys.generations
    for key in candidates:
        if published := services.identities.v1_keys.get(key):
            return Addressed(*published)
    for key in candidates[:_LOOKED_UP]:
        own = await services.accounts.connections.own_key(key.point)
        if own and (own.generation is None or own.generation in generations):
            return Addressed(
                _keypair(own.seed), own.generation, own.peer, own if isinstance(own, Connection) else None
            )
    return None
