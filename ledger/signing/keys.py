"""The user's signing key and the keys that they trust, kept under LEDGER_HOME and never in a model directory."""

__lazy_modules__ = ["platformdirs"]

import getpass
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from ledger.core.segments import compute_sha256
from ledger.core.signed import get_key_id
from ledger.errors import Refused, UsageError
from ledger.signing.pem import encode_public_key, get_password, load_private_key, read_public_keys, save_private_key
from ledger.utils.durable import write_file
from ledger.utils.paths import StrPath

_ID_PREFIX = re.compile("[0-9a-fA-F]{8,64}")
_KEY_STATUSES = ("trusted", "own", "revoked")  # A later one overrides an earlier one.


def get_home_directory(model_directory: Path | None = None) -> Path:
    """LEDGER_HOME. It may not be inside `model_directory`, where the private key would be tracked and published."""
    if configured := os.environ.get("LEDGER_HOME"):
        path = Path(configured).expanduser().resolve()
    else:
        path = platformdirs.user_config_path("weightledger").resolve()
    if model_directory is not None and path.is_relative_to(model_directory):
        raise UsageError(f"LEDGER_HOME ({path}) is inside the model directory: keys must live outside it")
    return path


def get_author() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return os.environ.get("LEDGER_AUTHOR") or getpass.getuser()
    return f"uid {os.getuid()}"


def _decode_public_key(key: str) -> Ed25519PublicKey:
    return Ed25519PublicKey.from_public_bytes(bytes.fromhex(key))


def _parse_fingerprint(text: StrPath) -> list[Ed25519PublicKey]:
    """A fingerprint is the public key itself, so it needs no file. Anything else gives no key."""
    digits = re.sub(r"[\s:]", "", str(text))
    return [_decode_public_key(digits)] if re.fullmatch("[0-9a-fA-F]{64}", digits) else []


@dataclass(frozen=True)
class Key:
    id: str
    standing: str
    """`signing`, `own` for one that signed before, `trusted` or `revoked`."""
    name: str | None = None
    """The name that the user gave it when trusting it."""


class Keyring:
    """The keys in LEDGER_HOME. Raises UsageError if that is inside `model_directory`."""

    def __init__(self, model_directory: Path | None = None) -> None:
        self.home = get_home_directory(model_directory)
        self._private_path = self.home / "signing.pem"
        self._public_path = self.home / "signing.pub"

    def keys(self) -> list[Key]:
        # A backup of the private key alone is enough. Only an encrypted one isn't opened each time to check.
        """Return every known key with its standing, sorted by fingerprint."""
        if self._private_path.exists() and not (
            self._public_path.exists() and b"ENCRYPTED" in self._private_path.read_bytes()
        ):
            self._load_own_key()
        standings = {path.stem: standing for standing in _KEY_STATUSES for path in (self.home / standing).glob("*.pub")}
        for key in map(get_key_id, read_public_keys(self._public_path)) if self._public_path.exists() else ():
            standings[key] = "revoked" if standings.get(key) == "revoked" else "signing"
        names = {path.name: path.read_text("utf-8", "replace") for path in (self.home / "names").glob("*")}
        return [Key(key, standing, names.get(key)) for key, standing in sorted(standings.items())]

    def list_revoked(self) -> frozenset[str]:
        return frozenset(path.stem for path in (self.home / "revoked").glob("*.pub"))

    def list_trusted(self, extra: Iterable[StrPath] = ()) -> frozenset[str]:
        """The user's own keys, those they trust and those in the `extra` files, less the revoked ones."""
        known = self.keys()
        ids = {key.id for key in known} | {get_key_id(key) for path in extra for key in read_public_keys(path)}
        if environment_key := self._load_environment_key():
            ids.add(get_key_id(environment_key.public_key()))
        return frozenset(ids - {key.id for key in known if key.standing == "revoked"})

    def load_signing_key(self) -> Ed25519PrivateKey:
        """The key in LEDGER_KEY, or else the user's own, which is made on first use."""
        key = self._load_environment_key()
        if key is None:
            if not self._private_path.exists():
                with suppress(FileExistsError):  # Another process made one first.
                    save_private_key(
                        self._private_path, Ed25519PrivateKey.generate(), os.environ.get("LEDGER_KEY_PASSWORD")
                    )
            key = self._load_own_key()
        if get_key_id(key.public_key()) in self.list_revoked():
            raise Refused("the signing key is revoked: `ledger key rotate` makes a new one")
        return key

    def export(self) -> str:
        """The public half of the signing key, and of those that it replaced. An encrypted key stays locked."""
        if "LEDGER_KEY" in os.environ or not self._public_path.exists():
            return encode_public_key(self.load_signing_key().public_key()).decode()
        own = [key for standing in ("signing", "own") for key in self.keys() if key.standing == standing]
        return "".join(encode_public_key(_decode_public_key(key.id)).decode() for key in own)

    def make(self, *, encrypt: bool = False) -> str:
        """Create the signing key and return its fingerprint. Raises UsageError if one exists. See `rotate`."""
        if self._private_path.exists():
            raise UsageError(f"there is a signing key in {self.home} already: `ledger key rotate` replaces it")
        return self.rotate(encrypt=encrypt)

    def rotate(self, *, encrypt: bool = False) -> str:
        """Sign with a new key from now on. The old one stays trusted, so its records still verify.

        Args:
            encrypt: Protect the key with LEDGER_KEY_PASSWORD, or with a password from the terminal.

        Returns:
            The new key's fingerprint.

        Raises:
            UsageError: A password is needed and wasn't given.
        """
        old = self._private_path.read_bytes() if self._private_path.exists() else b""
        password = os.environ.get("LEDGER_KEY_PASSWORD")
        if not password and (encrypt or b"ENCRYPTED" in old):
            password = get_password("the new key")
            if not password or password != get_password("the new key, again"):
                raise UsageError("the passwords are empty or differ")
        if old:
            public = (
                read_public_keys(self._public_path)[0]
                if self._public_path.exists()
                else self.load_signing_key().public_key()
            )
            write_file(self._save_public_key("own", public).with_suffix(".pem"), [old], 0o600)
        key = Ed25519PrivateKey.generate()
        save_private_key(self._private_path, key, password, overwrite=True)
        self._register_own_key(key)
        return get_key_id(key.public_key())

    def trust(self, path: StrPath, name: str | None = None) -> list[str]:
        """Accept what some keys signed.

        Args:
            path: A public key file, or all 64 digits of a fingerprint.
            name: A name for the keys, which `verify` shows and `revoke` accepts.

        Returns:
            The fingerprints of the keys.

        Raises:
            UsageError: `path` is neither, or `name` isn't 1 to 100 printable characters or reads as a fingerprint.
            Refused: A key is revoked.
        """
        if name is not None and not (0 < len(name) <= 100 and name.isprintable() and not _ID_PREFIX.fullmatch(name)):
            raise UsageError(f"name must be 1 to 100 printable characters that don't read as a key's id, got {name!r}")
        keys = _parse_fingerprint(path)
        if not keys and not os.path.isfile(path) and _ID_PREFIX.fullmatch(str(path)):
            raise UsageError(
                f"{path} is only the start of a fingerprint: give all 64 digits, which `ledger key show` prints for "
                "the signer and for whoever trusts the key, and which a signed head holds as `key`"
            )
        keys = keys or read_public_keys(path)
        for key in keys:
            if get_key_id(key) in self.list_revoked():
                marker = self._save_public_key("revoked", key)
                raise Refused(f"key {get_key_id(key)[:16]} is revoked. To undo that, delete {marker}")
        fingerprints = [self._save_public_key("trusted", key).stem for key in keys]
        if name is not None:
            (self.home / "names").mkdir(exist_ok=True)
            for fingerprint in fingerprints:
                write_file(self.home / "names" / fingerprint, [name.encode()])
        return fingerprints

    def revoke(self, key: StrPath) -> list[str]:
        """Stop accepting what a key signed.

        Args:
            key: A public key file, a fingerprint, 8 or more digits of a known one, or a name from `trust`.

        Returns:
            The fingerprints of the revoked keys.

        Raises:
            UsageError: `key` is none of those.
        """
        keys = _parse_fingerprint(key) or [
            _decode_public_key(known.id) for known in self.keys() if known.name == str(key)
        ]
        if not keys and os.path.isfile(key):
            keys = read_public_keys(key)
        elif not keys:
            keys = [_decode_public_key(known.id) for known in self.keys() if known.id.startswith(str(key).lower())]
            if len(keys) != 1 or len(str(key)) < 8:
                raise UsageError(f"{key} isn't a key file, a key's name or the first 8 or more digits of a known key")
        return [self._save_public_key("revoked", public).stem for public in keys]

    def _save_public_key(self, standing: str, key: Ed25519PublicKey) -> Path:
        path = self.home / standing / f"{get_key_id(key)}.pub"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(path, [encode_public_key(key)])
        return path

    def _load_own_key(self) -> Ed25519PrivateKey:
        key = self._load_ed25519(self._private_path.read_bytes(), str(self._private_path))
        self._register_own_key(key)
        return key

    def _register_own_key(self, key: Ed25519PrivateKey) -> None:
        pem = self._save_public_key("own", key.public_key()).read_bytes()
        if not self._public_path.exists() or self._public_path.read_bytes() != pem:
            write_file(self._public_path, [pem])

    def _load_environment_key(self) -> Ed25519PrivateKey | None:
        value = os.environ.get("LEDGER_KEY")
        if value is None:
            return None
        # An empty value is a secret that CI failed to supply. Signing with a throwaway key would hide that.
        pem = Path(value).read_bytes() if os.path.isfile(value) else value.encode()
        return self._load_ed25519(pem, "LEDGER_KEY")

    @staticmethod
    def _load_ed25519(pem: bytes, description: str) -> Ed25519PrivateKey:
        key = load_private_key(pem, description)
        if not isinstance(key, Ed25519PrivateKey):
            raise UsageError(f"{description} isn't an Ed25519 key")
        return key


def locate_home_file(directory: Path, kind: str) -> Path:
    """Return the path in LEDGER_HOME of the `kind` of data, such as `heads`, that is kept for `directory`."""
    return get_home_directory(directory) / kind / f"{compute_sha256(os.fsencode(directory))}.json"
