"""`status`: the unrecorded changes in a tracked directory. Only files whose metadata changed are hashed."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from ledger.core.chain import Finding
from ledger.core.segments import Json
from ledger.core.state import State
from ledger.formats.checkpoint import read_headers
from ledger.formats.directory_scan import list_files
from ledger.operations.verification import EXPOSED_STORE_WARNING, compare_states, summarize_findings
from ledger.storage.layout import INTERRUPTED_MESSAGE, UNRECORDED_HINT
from ledger.storage.stat_cache import StatCache
from ledger.storage.store_setup import is_store_exposed
from ledger.storage.working_tree import reconcile_state
from ledger.transaction.journal import is_interrupted
from ledger.transaction.session import Session
from ledger.utils.notebook import Displayable
from ledger.utils.text import escape_text, format_count


@dataclass(frozen=True)
class Status(Displayable):
    """The unrecorded changes in a tracked directory."""

    revision: int
    """The number of the head, with which the files were compared."""
    changes: list[Finding]
    """Each unrecorded change, as `verify` would report it."""
    store_exposed: bool
    """Whether git or an upload could take the store, until the next writing command."""

    @property
    def clean(self) -> bool:
        return not self.changes

    def to_json(self) -> Json:
        return {"clean": self.clean} | asdict(self)

    def format_lines(self) -> Iterator[str]:
        yield from (change.message for change in self.changes)
        if self.clean:
            yield f"The files are as recorded at revision {self.revision}."
        elif self.changes[0].code != "interrupted":
            count = format_count(len(self.changes), "unrecorded change")
            yield f"{count} since revision {self.revision}: {UNRECORDED_HINT}."
        if self.store_exposed:
            yield EXPOSED_STORE_WARNING

    def __str__(self) -> str:
        return "\n".join(map(escape_text, self.format_lines()))


def find_unrecorded_changes(directory: Path, recorded: State) -> list[Finding]:
    if is_interrupted(directory):
        return [Finding("interrupted", INTERRUPTED_MESSAGE)]
    cache, files = StatCache(directory), list_files(directory)
    unchanged = cache.find_unchanged(files)
    # A cached GGUF entry may be from another history of this directory, which held the file in the other way.
    unchanged = {
        path: file for path, file in unchanged.items() if file.is_whole == recorded.files.get(path, file).is_whole
    }
    listing = read_headers(directory, {path: regular for path, regular in files.items() if path not in unchanged})
    working = State([*unchanged.values(), *cache.scan_listing(listing.match_recorded(recorded))[0].files.values()])
    return compare_states(recorded, reconcile_state(directory, recorded, working), listing.problems)


def get_status(session: Session) -> Status:
    changes = find_unrecorded_changes(session.directory, session.state)
    return Status(session.history.head.number, changes, is_store_exposed(session.directory))


def warn_of_unrecorded_changes(session: Session, subject: str) -> None:
    """Log a warning if `subject`, which describes recorded revisions, omits changes in the working files."""
    if changes := find_unrecorded_changes(session.directory, session.state):
        logging.getLogger("ledger").warning(
            "The directory has unrecorded changes, which %s doesn't include: %s",
            subject,
            escape_text(summarize_findings(changes)),
        )
