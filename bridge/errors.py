"""What can go wrong in the store. No message holds text that came from a peer."""


class StoreError(Exception):
    """The base of every error that the bridge raises."""


class Unavailable(StoreError):
    """NATS gave no usable answer. A write may or may not have happened."""


class Denied(Unavailable):
    """The NATS user lacks a permission."""


class Rejected(Unavailable):
    """JetStream answered with an error. Callers that know the code handle it; to the rest it is an outage."""

    def __init__(self, code: int, description: str) -> None:
        super().__init__(f"{description} (JetStream error {code})")
        self.code = code
        self.description = description


class Conflict(Unavailable):
    """A compare-and-set write lost to another writer."""


class MailboxFull(StoreError):
    """The mailbox is at its limit of messages or bytes."""


class StoreFull(StoreError):
    """The stream has no room for this write."""


class Unreadable(StoreError):
    """A stored record is damaged, or was written by a later version."""


class SetupError(StoreError):
    """The store cannot be used as configured. The message names the fix."""
