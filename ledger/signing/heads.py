"""Heads held outside the model directory, which detect a truncated history, as a chain alone can't."""

import json
from collections.abc import Container, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ledger.core.signed import SignedDocument
from ledger.errors import IntegrityError, UsageError
from ledger.signing.keys import locate_home_file
from ledger.utils.durable import write_file
from ledger.utils.paths import StrPath

_MAX_HEAD_FILE = 1 << 16


@dataclass(frozen=True)
class Head:
    first: str
    """The digest of record 0, which identifies the ledger."""
    number: int
    digest: str
    signers: Sequence[str] = ()
    """The keys of the records so far, so that revoking one is noticed without reading them all."""

    def describe_mismatch(self, first: str | None, digest_at_number: str | None, last: int) -> str | None:
        """Why a chain with these digests, ending at record `last`, doesn't contain this head."""
        if digest_at_number == self.digest:
            return None
        if first != self.first:
            return "this is another ledger: its first record differs"
        if last < self.number:
            return f"the history was truncated: it ends at record {last}, and it reached record {self.number}"
        return f"the history was rewritten: record {self.number} isn't the one that was there"

    def sign(self, key: Ed25519PrivateKey) -> bytes:
        return SignedDocument.sign(
            "head", {"first": self.first, "number": self.number, "digest": self.digest}, key
        ).to_text()


def read_signed_head(path: StrPath, trusted: Container[str]) -> Head:
    try:
        with open(path, "rb") as file:
            text = file.read(_MAX_HEAD_FILE)
    except OSError as error:
        raise UsageError(f"can't read the head {path}: {error.strerror}") from None
    fields = SignedDocument.from_text(text, str(path)).verify_trusted("head", f"the head in {path}", trusted)
    return Head(fields["first"], fields["number"], fields["digest"])


def read_remembered_head(directory: Path) -> Head | None:
    try:
        return Head(**json.loads(locate_home_file(directory, "heads").read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        path = locate_home_file(directory, "heads")
        raise IntegrityError(f"{path} is damaged: `ledger head --accept` writes it again") from None


def remember_head(directory: Path, head: Head) -> None:
    locate_home_file(directory, "heads").parent.mkdir(parents=True, exist_ok=True)
    write_file(locate_home_file(directory, "heads"), [json.dumps(asdict(head)).encode()])


def forget_head(directory: Path) -> None:
    """Delete the head that is remembered for `directory`, if there is one."""
    locate_home_file(directory, "heads").unlink(missing_ok=True)
