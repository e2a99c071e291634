"""Checks that bytes equal those that this process has already hashed, in a fifth of the time of SHA-256.

A fingerprint is the GMAC (NIST SP 800-38D) of the bytes under a random key. Neither the key nor a fingerprint leaves
the process, so no other can choose a collision, and the nonce may repeat. Two different inputs of n bytes collide with
a probability of about n / 2**132. Digests, and all that is stored or signed, are SHA-256 alone.
"""

__lazy_modules__ = ["cryptography.hazmat.primitives.ciphers"]

import hashlib
import secrets

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from ledger.utils.content import READ_ERRORS, Buffer, Content

_KEY = secrets.token_bytes(16)


class _Fingerprinter:
    def __init__(self) -> None:
        self._context = Cipher(algorithms.AES(_KEY), modes.GCM(bytes(12))).encryptor()
        self.update = self._context.authenticate_additional_data

    def finalize(self) -> bytes:
        self._context.finalize()
        return self._context.tag


class FingerprintingHasher:
    """Computes the digest and the fingerprint of the same blocks."""

    def __init__(self) -> None:
        self._hasher, self._fingerprinter = hashlib.sha256(), _Fingerprinter()

    def update(self, block: Buffer) -> None:
        self._hasher.update(block)
        self._fingerprinter.update(block)

    def finalize(self) -> tuple[str, bytes]:
        return self._hasher.hexdigest(), self._fingerprinter.finalize()


def matches_fingerprint(content: Content, fingerprint: bytes) -> bool:
    """Read every byte of `content`, and return whether they are those that gave `fingerprint`."""
    fingerprinter = _Fingerprinter()
    try:
        for block in content.iter_blocks():
            fingerprinter.update(block)
    except READ_ERRORS:
        return False
    return secrets.compare_digest(fingerprinter.finalize(), fingerprint)
