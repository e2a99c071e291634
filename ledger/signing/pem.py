"""Reads and writes keys in PEM form, with or without a password."""

import getpass
import os
import re
import sys
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from ledger.errors import UsageError
from ledger.utils.durable import write_file
from ledger.utils.paths import StrPath

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes, PublicKeyTypes

_MAX_KEY_FILE = 1 << 20


def encode_public_key(key: "PublicKeyTypes") -> bytes:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def read_public_keys(path: StrPath) -> list[Ed25519PublicKey]:
    """The keys in a PEM file. After a rotation, an export holds several."""
    try:
        with open(path, "rb") as file:
            blocks = re.findall(rb"-----BEGIN PUBLIC KEY-----[^-]*-----END PUBLIC KEY-----", file.read(_MAX_KEY_FILE))
        keys = [serialization.load_pem_public_key(block) for block in blocks]
    except OSError as error:
        raise UsageError(f"can't read the key {path}: {error.strerror}") from None
    except (ValueError, UnsupportedAlgorithm):
        keys = []
    usable = [key for key in keys if isinstance(key, Ed25519PublicKey)]
    if not usable or len(usable) != len(keys):
        raise UsageError(f"{path} isn't an Ed25519 public key in PEM form, as `ledger key export` writes one")
    return usable


def get_password(description: str) -> str:
    if password := os.environ.get("LEDGER_KEY_PASSWORD"):
        return password
    if sys.stdin is None or not sys.stdin.isatty():
        raise UsageError(f"{description} needs a password: set LEDGER_KEY_PASSWORD")
    return _prompt_password(description)


@lru_cache
def _prompt_password(description: str) -> str:
    return getpass.getpass(f"Password for {description}: ")


def load_private_key(pem: bytes, description: str) -> "PrivateKeyTypes":
    password = get_password(description).encode() if b"ENCRYPTED" in pem else None
    try:
        return serialization.load_pem_private_key(pem, password)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        _prompt_password.cache_clear()
        raise UsageError(
            f"{description}: " + ("wrong password" if password else "not a private key in PEM form")
        ) from None


def save_private_key(path: Path, key: "PrivateKeyTypes", password: str | None, *, overwrite: bool = False) -> None:
    cipher = serialization.BestAvailableEncryption(password.encode()) if password else serialization.NoEncryption()
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, cipher)
    write_file(path, [pem], 0o600, overwrite=overwrite)
