"""What can go wrong in the store. No message holds text that came from a peer."""


class StoreError(Exception):
    """The base of every error that the bridge raises."""

    def __str__(self) -> str:
        """One that was raised without a message is described by its kind."""
        return super().__str__() or (self.__doc__ or "").rstrip(".")


class Unavailable(StoreError):
    """NATS gave no usable answer, which passes by itself. A write may or may not have happened."""


class Fault(StoreError):
    """Something that waiting will not mend, and that the operator must hear of."""

    # Its label in metrics.
    reason = ""


class Denied(Fault):
    """The NATS user may not sign in, or lacks a permission."""

    reason = "denied"


class Rejected(Fault):
    """JetStream answered with an error."""

    reason = "rejected"

    def __init__(self, code: int, description: str) -> None:
        super().__init__(f"{description} (JetStream error {code})")
        self.code = code
        self.description = description


class Unreadable(Fault):
    """A stored record is damaged, or was written by a later version."""

    reason = "unreadable"


class ClockBehind(Fault):
    """The server would stamp new mail so early that it would remove it once its clock is right."""

    reason = "clock_behind"


class Conflict(StoreError):
    """A compare-and-set write lost to another writer."""


class MailboxFull(StoreError):
    """The mailbox is at its limit of messages or bytes."""


class StoreFull(StoreError):
    """The stream has no room for this write."""


class SetupError(StoreError):
    """The store cannot be used as configured. The message names the fix."""
