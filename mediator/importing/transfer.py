"""Writing a plan into the store. Every step may be repeated, and none undoes what a wallet has done here since."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from bridge.accounts.connections import Connection
from bridge.accounts.import_marks import ImportMarks
from bridge.accounts.keylists import Update
from bridge.accounts.records import Recipient
from bridge.concurrency import each
from bridge.errors import MailboxFull, StoreFull
from bridge.store import Store
from mediator.didcomm.encoding import check_embeddable
from mediator.didcomm.errors import EnvelopeError
from mediator.didcomm.v1.envelope import Envelope
from mediator.importing import credo
from mediator.importing.contents import Omissions
from mediator.importing.plan import Plan, Wallet
from mediator.importing.source import Reader
from mediator.outbound.parts import DEVICE, Device
from mediator.protocols.accounts import Accounts
from mediator.protocols.v1.mediation import DIALECT, parts_for
from mediator.telemetry.instruments import Instruments

# An account with imported keys depends on no generation of the key file, so retiring one does not cut it off.
_NO_GENERATION = 0
_WALLETS_AT_ONCE = 16


@dataclass(slots=True)
class Outcome:
    # What was not here before, by kind.
    added: Counter[str] = field(default_factory=Counter)
    omissions: Omissions = field(default_factory=Omissions)
    # What a limit kept out, and a repeat would bring once that is raised.
    over_limits: Omissions = field(default_factory=Omissions)


class Transfer:
    def __init__(self, store: Store, reader: Reader) -> None:
        self._store = store
        self._reader = reader
        self._accounts = Accounts(store, Instruments(store.link.clock))
        self._marks = ImportMarks(store.records, store.keys)
        self._outcome = Outcome()

    async def run(self, plan: Plan, wallet_done: Callable[[], None]) -> Outcome:
        waiting = iter(plan.wallets)

        async def work(_: int) -> None:
            for wallet in waiting:
                await self._bring(wallet)
                wallet_done()

        await each(work, range(_WALLETS_AT_ONCE), _WALLETS_AT_ONCE)
        for key, seed in (plan.invitation_seeds | plan.routing_seeds).items():
            await self._store.connections.keep(key.point, Connection(seed), None)
        return self._outcome

    def _connections(self, wallet: Wallet) -> dict[bytes, Connection]:
        """By our public key."""
        service, peer = wallet.service, self._accounts.hash_name(wallet.key.did)
        endpoint, hops = (service.endpoint, service.routing_keys) if service else (None, ())
        return {
            key.point: Connection(seed, None, peer, endpoint, tuple(hop.point for hop in hops))
            for key, seed in wallet.seeds.items()
        }

    async def _bring(self, wallet: Wallet) -> None:
        if not wallet.is_granted:
            for key, connection in self._connections(wallet).items():
                if not await self._store.connections.connection(key):
                    await self._store.connections.begin(key, connection)
        elif owner := await self._account(wallet):
            await self._route(wallet, owner)
            await self._queue(wallet, owner)
        else:
            self._outcome.omissions.add(
                "connections whose account is blocked or removed here", wallet.connection_id
            )

    async def _account(self, wallet: Wallet) -> Recipient | None:
        registry, name, mark = self._store.registry, wallet.key.did, f"connection {wallet.connection_id}"
        owner, is_known = await registry.owner(registry.hash_name(name)), await self._marks.has(mark)
        connections = self._connections(wallet)
        if not owner and not is_known:
            parts = parts_for(next(iter(connections.values())), wallet.key)
            # Given at once, because adding a part later waits for every node to hear of it.
            parts |= {DEVICE: wallet.device} if wallet.device else {}
            if account := await self._accounts.open(name, name, DIALECT, None, parts):
                await registry.change(account.mailbox.id, lambda a: replace(a, generation=_NO_GENERATION))
                owner = await registry.owner(registry.hash_name(name))
                self._outcome.added["accounts"] += 1
        if not owner or owner.account.blocked:
            return None
        if not is_known:
            for key, connection in connections.items():
                await self._store.connections.keep(key, connection, owner.mailbox)
            await self._marks.add(mark)
        if wallet.device and not await self._marks.has(mark := f"{mark} device {wallet.device.token}"):
            await registry.set_part(owner.mailbox, DEVICE, Device, lambda _: wallet.device)
            await self._marks.add(mark)
            self._outcome.added["push tokens"] += 1
        return owner

    async def _route(self, wallet: Wallet, owner: Recipient) -> None:
        registry, updates = self._store.registry, []
        for name, spelling in wallet.routed.items():
            held = await registry.holder(name_hash := registry.hash_name(name))
            was_removed_here = held and held.route.mailbox == owner.mailbox and not held.route.active
            if not was_removed_here:
                updates.append(Update(name_hash, spelling, True))
        results = await self._store.keylists.update(owner, updates, b"", None) if updates else []
        for update, result in zip(updates, results, strict=True):
            if result == "success":
                self._outcome.added["routed keys"] += 1
            elif result == "taken":
                self._outcome.omissions.add("routed keys that another account holds here", update.name)
            elif result == "over_limit":
                self._outcome.over_limits.add("routed keys beyond ACCOUNT_MAX_DIDS", update.name)

    async def _queue(self, wallet: Wallet, owner: Recipient) -> None:
        no_room = ""
        for record_id in wallet.mail:
            if await self._marks.has(mark := f"mail {wallet.connection_id} {record_id}"):
                continue
            try:
                # Nothing follows a message that found no room, so that a repeat keeps the order.
                is_stored = not no_room and await self._store_mail(wallet, owner, record_id)
            except MailboxFull:
                no_room = "messages beyond MAILBOX_MAX_MESSAGES or MAILBOX_MAX_BYTES"
            except StoreFull:
                no_room = "messages for which STORE_MAX_BYTES or the disk leaves no room"
            if no_room:
                self._outcome.over_limits.add(no_room, record_id)
            elif is_stored:
                # Marked second: an import that dies in between repeats a message, and never loses one.
                await self._marks.add(mark)
                self._outcome.added["messages"] += 1

    async def _store_mail(self, wallet: Wallet, owner: Recipient, record_id: str) -> bool:
        if (record := await self._reader.value(credo.MAIL, record_id)) is None:
            self._outcome.omissions.add(
                "messages that have left the old store, so its mediator still runs", record_id
            )
            return False
        payload = credo.envelope_in(record)
        if len(payload) > self._store.limits.message_bytes:
            self._outcome.over_limits.add("messages too large for ENVELOPE_MAX_BYTES", record_id)
            return False
        try:
            check_embeddable(payload)
        except EnvelopeError:
            self._outcome.omissions.add("messages that no wallet could read", record_id)
            return False
        name_hash = self._accounts.hash_name(_addressee(wallet, payload))
        await self._store.intake.accept(Recipient(owner.mailbox, name_hash, owner.account), payload)
        return True


def _addressee(wallet: Wallet, payload: bytes) -> str:
    """The old queue does not say which key a message was forwarded to, but its envelope does."""
    with suppress(EnvelopeError):
        for key in Envelope(payload).recipients:
            if key.did in wallet.routed:
                return key.did
    return wallet.key.did
