"""Receipts: what a sender is told of a stored message, so that support can find it.

A message's id shows its shard and sequence. These would tell a stranger how much mail the store takes, and which
names may share a mailbox. So a receipt is the id, encrypted, and nothing is stored for it.
"""

import re
from functools import lru_cache

from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from bridge.records import StoreKeys

_RECEIPT = re.compile("r[0-9a-f]{32}")


@lru_cache(maxsize=1)
def _cipher(keys: StoreKeys) -> tuple[CipherContext, CipherContext]:
    # An id is one AES block and no two are alike, so ECB hides all of it.
    cipher = Cipher(algorithms.AES(bytes.fromhex(keys.digest(b"receipt", b"", 32))), modes.ECB())
    return cipher.encryptor(), cipher.decryptor()


def receipt_for(keys: StoreKeys, message_id: str) -> str:
    return "r" + _cipher(keys)[0].update(bytes.fromhex(message_id)).hex()


def message_named(keys: StoreKeys, text: str) -> str:
    """The id of the message that a receipt stands for. Text that is no receipt is returned as it is."""
    if not _RECEIPT.fullmatch(text):
        return text
    return _cipher(keys)[1].update(bytes.fromhex(text[1:])).hex()
