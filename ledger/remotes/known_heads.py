"""The head last seen on each remote, kept in LEDGER_HOME. A chain alone can't show that it was rolled back."""

import json
from dataclasses import asdict, dataclass

from ledger.core.segments import compute_sha256
from ledger.errors import IntegrityError
from ledger.remotes.manifests import RemoteIndex
from ledger.signing.heads import Head
from ledger.signing.keys import get_home_directory
from ledger.utils.documents import decode_json
from ledger.utils.durable import write_file


@dataclass(frozen=True)
class _Entry:
    number: int
    digest: str
    pushed: bool


class KnownHeads:
    """One URL's head for each ledger, by the digest of its record 0.

    Construct this before reading the remote: a head remembered later may be newer than what was read.
    """

    def __init__(self, url: str, *, accept: bool = False) -> None:
        """With `accept`, whatever the remote holds now replaces what was seen."""
        self._url, self._accept = url, accept
        self._path = get_home_directory() / "remotes" / f"{compute_sha256(url.encode(errors='surrogateescape'))}.json"
        try:
            self._entries = decode_json(self._path.read_bytes(), dict[str, _Entry]) if self._path.exists() else {}
        except ValueError:
            if not accept:
                raise IntegrityError(f"{self._path} is damaged: --accept writes it again") from None
            self._entries = {}

    def has_pushed(self, first: str) -> bool:
        return first in self._entries and self._entries[first].pushed

    def require_no_rollback(self, first: str, index: RemoteIndex) -> None:
        """Raise IntegrityError if `index` lacks the head that was seen here for the ledger `first`."""
        if self._accept or (entry := self._entries.get(first)) is None:
            return
        head = Head(first, entry.number, entry.digest)
        if problem := describe_mismatch(head, index) if index.records else "it is empty":
            raise IntegrityError(
                f"the remote {self._url} was rolled back: {problem}. This machine saw record {entry.number} "
                f"({entry.digest[:12]}) there. If the remote was restored or replaced on purpose, pass --accept"
            )

    def remember_head(self, first: str, number: int, digest: str, *, pushed: bool = False) -> None:
        entry = _Entry(number, digest, pushed or self.has_pushed(first))
        if self._entries.get(first) != entry:
            self._entries[first] = entry
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_file(self._path, [json.dumps({key: asdict(value) for key, value in self._entries.items()}).encode()])


def describe_mismatch(head: Head, index: RemoteIndex) -> str | None:
    """Why the records of `index`, which has some, don't contain `head`."""
    digest = index.records[head.number].digest if head.number < len(index.records) else None
    return head.describe_mismatch(index.records[0].digest, digest, len(index.records) - 1)
