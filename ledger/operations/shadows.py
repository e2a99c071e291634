"""Shadows: compute the digests of the change that any code would commit, and apply nothing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ledger.core.changes import format_digests, format_label
from ledger.core.segments import Difference, Json
from ledger.formats.directory_scan import resolve_tracked_directory
from ledger.transaction.hooks import register_commit_hook
from ledger.utils.notebook import Displayable
from ledger.utils.paths import StrPath
from ledger.utils.text import format_table


@dataclass
class Shadow(Displayable):
    """A change that was computed and not applied."""

    folder: Path
    state: str | None = None
    """The digest of the state that it would give. None if nothing tried to change the directory."""
    differences: list[Difference] = field(default_factory=list)

    def to_json(self) -> Json:
        ordered = sorted(self.differences, key=lambda difference: (difference.file, difference.name or ""))
        return {"state": self.state, "changes": [difference.to_json() for difference in ordered]}

    def __str__(self) -> str:
        rows = format_table((format_label(difference), format_digests(difference)) for difference in self.differences)
        return "\n".join(["Would change:", *rows]) if rows else "Would change nothing."


class _Cancelled(BaseException):
    """Unwinds a shadowed block. Like asyncio.CancelledError, it passes through the block's `except Exception`."""


@contextmanager
def shadow(folder: StrPath) -> Iterator[Shadow]:
    """Cancel the block at the first change that this thread would commit to a directory. Nothing is applied.

    Args:
        folder: The tracked directory.

    Yields:
        The shadow, which holds the change's digests after the block.

    Raises:
        UsageError: `folder` isn't tracked.
    """
    result, cancellation = Shadow(resolve_tracked_directory(folder)), _Cancelled()

    def cancel_commit(directory: Path, state_digest: str, differences: Sequence[Difference]) -> None:
        if directory == result.folder:
            result.state, result.differences = state_digest, list(differences)
            raise cancellation

    try:
        with register_commit_hook(cancel_commit):
            yield result
    except _Cancelled as error:
        if error is not cancellation:
            raise


@contextmanager
def capture_states() -> Iterator[list[str]]:
    """Yield a list of the state digests that this thread commits in the block, for `roll_back_own_changes`."""
    states: list[str] = []
    with register_commit_hook(lambda directory, state_digest, differences: states.append(state_digest)):
        yield states
