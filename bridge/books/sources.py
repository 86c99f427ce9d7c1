"""The parts of the store that the bookkeeper reads and writes."""

from dataclasses import dataclass

from bridge.accounts.cache import RegistryCache
from bridge.accounts.registry import Registry
from bridge.link.connection import Link
from bridge.log.events import EventLog
from bridge.log.journal import Journal
from bridge.mail.mailboxes import Mailboxes


@dataclass(frozen=True, slots=True)
class Sources:
    link: Link
    mailboxes: Mailboxes
    journal: Journal
    log: EventLog
    registry_records: RegistryCache
    registry: Registry
