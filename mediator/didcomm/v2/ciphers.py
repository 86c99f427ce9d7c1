"""The three content ciphers of DIDComm v2."""

from collections.abc import Callable
from dataclasses import dataclass
from hmac import compare_digest

import nacl.bindings
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA512
from cryptography.hazmat.primitives.hmac import HMAC
from nacl.exceptions import CryptoError

CBC = "A256CBC-HS512"
GCM = "A256GCM"
XC20P = "XC20P"

DECRYPTION_FAILURES = (InvalidTag, CryptoError, ValueError)
_SHA512 = SHA512()


@dataclass(frozen=True)
class ContentCipher:
    key_size: int
    iv_size: int
    tag_size: int
    # Both take key, IV, associated data and text. Ciphertext ends with its tag.
    encrypt: Callable[[bytes, bytes, bytes, bytes], bytes]
    decrypt: Callable[[bytes, bytes, bytes, bytes], bytes]


def _cbc_tag(key: bytes, iv: bytes, aad: bytes, ciphertext: bytes) -> bytes:
    mac = HMAC(key[:32], _SHA512)
    mac.update(b"".join((aad, iv, ciphertext, (8 * len(aad)).to_bytes(8))))
    return mac.finalize()[:32]


def _cbc_encrypt(key: bytes, iv: bytes, aad: bytes, plaintext: bytes) -> bytes:
    padding = 16 - len(plaintext) % 16
    encryptor = Cipher(algorithms.AES(key[32:]), modes.CBC(iv)).encryptor()
    ciphertext = encryptor.update(plaintext + bytes([padding]) * padding) + encryptor.finalize()
    return ciphertext + _cbc_tag(key, iv, aad, ciphertext)


def _cbc_decrypt(key: bytes, iv: bytes, aad: bytes, sealed: bytes) -> bytes:
    ciphertext, tag = sealed[:-32], sealed[-32:]
    if not compare_digest(tag, _cbc_tag(key, iv, aad, ciphertext)):
        raise InvalidTag
    decryptor = Cipher(algorithms.AES(key[32:]), modes.CBC(iv)).decryptor()
    padded = decryptor.update(ciphertext) + decryptor.finalize()
    # The tag has been checked, so this is no padding oracle.
    padding = padded[-1] if padded else 0
    if not 1 <= padding <= 16 or not padded.endswith(bytes([padding]) * padding):
        raise InvalidTag
    return padded[:-padding]


CIPHERS = {
    CBC: ContentCipher(64, 16, 32, _cbc_encrypt, _cbc_decrypt),
    GCM: ContentCipher(
        32,
        12,
        16,
        lambda key, iv, aad, text: AESGCM(key).encrypt(iv, text, aad),
        lambda key, iv, aad, text: AESGCM(key).decrypt(iv, text, aad),
    ),
    XC20P: ContentCipher(
        32,
        24,
        16,
        lambda key, iv, aad, text: nacl.bindings.crypto_aead_xchacha20poly1305_ietf_encrypt(
            text, aad, iv, key
        ),
        lambda key, iv, aad, text: nacl.bindings.crypto_aead_xchacha20poly1305_ietf_decrypt(
            text, aad, iv, key
        ),
    ),
}
