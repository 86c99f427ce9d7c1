"""A small async wallet that acknowledges a message only after its handler has returned."""

from mediator.client.errors import KeyFileError, NoRoute, Refused, TooLarge, Unreachable, WalletError
from mediator.client.mail import Batch, Letter, Status, Unreadable
from mediator.client.wallet import Wallet

__all__ = [
    "Batch",
    "KeyFileError",
    "Letter",
    "NoRoute",
    "Refused",
    "Status",
    "TooLarge",
    "Unreachable",
    "Unreadable",
    "Wallet",
    "WalletError",
]
