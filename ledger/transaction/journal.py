"""The intent of a change in progress, the moves of its files, and how it is recovered after any interruption.

File number i of an intent passes through these names in the work directory:

    old-i    the original, moved to where no loader finds it
    new-i    its replacement, complete and synced
    own-i    the original while it is patched in place, with the bytes that the patch covers in undo-i

The record in the database decides. With it a change is finished, and without it a change is undone. Both can be
interrupted and started again.
"""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ledger.core.paths import is_trackable
from ledger.errors import IntegrityError
from ledger.storage.layout import SALVAGE, WORK, locate_store
from ledger.utils.content import FileRange
from ledger.utils.documents import decode_json
from ledger.utils.durable import sync_paths, write_file

_INTENT_FILE = "intent.json"


def is_interrupted(directory: Path) -> bool:
    return os.path.lexists(locate_store(directory) / WORK / _INTENT_FILE)


@dataclass(frozen=True)
class FileMove:
    path: str
    action: str
    """`write`, `remove`, or `hide` for an unchanged file that a loader starts from."""
    undo: list[tuple[int, int]]
    """The (offset, size) of each range that is patched in place."""


@dataclass(frozen=True)
class Intent:
    number: int
    digest: str
    moves: list[FileMove]
    """In the order in which files may appear."""
    atomic: bool
    """The whole change is one rename, and nothing is moved aside for it."""
    salvage: bool
    """The originals hold unrecorded bytes, and are kept."""


class Journal:
    def __init__(self, directory: Path) -> None:
        self.directory, self.work = directory, locate_store(directory) / WORK

    def get_work_path(self, kind: str, index: int) -> Path:
        return self.work / f"{kind}-{index}"

    def write_intent(self, intent: Intent) -> None:
        write_file(self.work / _INTENT_FILE, [json.dumps(asdict(intent)).encode()])
        sync_paths(self.work.parent)

    def withdraw_files(self, intent: Intent) -> None:
        """Move the originals aside, starting with the file that a loader would try last."""
        for index, move in reversed(list(enumerate(intent.moves))):
            working_path = self.directory / move.path
            # A path through a linked directory names an external file. The link itself has a move of its own.
            if (
                not intent.atomic
                and os.path.lexists(working_path)
                and working_path.parent.resolve() == working_path.parent
            ):
                self._rename(working_path, self.get_work_path("old", index))
                self._remove_empty_parents(working_path)

    def install_files(self, intent: Intent) -> None:
        """Move the new files in. If one won't move, those before it go back, so that the change can still be undone."""
        installed: list[tuple[Path, Path]] = []
        try:
            for index, move in enumerate(intent.moves):
                for kind in {"write": ("new", "own"), "hide": ("old",)}.get(move.action, ()):
                    if os.path.lexists(source := self.get_work_path(kind, index)):
                        installed.append((source, self.directory / move.path))
                        self._move_in(source, move.path, intent, vacant=not intent.atomic)
        except (OSError, IntegrityError):
            for source, working_path in reversed(installed):
                if not intent.atomic and not os.path.lexists(source):
                    self._rename(working_path, source)
            raise

    def can_undo(self, intent: Intent) -> bool:
        """Whether every new file is still, or again, in the work directory."""
        written = (index for index, move in enumerate(intent.moves) if move.action == "write")
        return all(
            self.get_work_path("new", index).exists() or self.get_work_path("own", index).exists() for index in written
        )

    def recover_transaction(self, get_record_digest: Callable[[int], str | None]) -> str | None:
        """Finish or undo the change in progress. Returns `finished`, `undone`, or None if there was none."""
        outcome = None
        if is_interrupted(self.directory):
            intent = self._read_intent()
            if get_record_digest(intent.number) == intent.digest:
                self.install_files(intent)
                for index, move in enumerate(intent.moves) if intent.salvage else ():
                    self._salvage_file(self.get_work_path("old", index), move.path, intent)
                outcome = "finished"
            else:
                self._undo_moves(intent)
                outcome = "undone"
            (self.work / _INTENT_FILE).unlink()
            sync_paths(self.work)
        if os.path.lexists(self.work):
            shutil.rmtree(self.work)
        return outcome

    def _undo_moves(self, intent: Intent) -> None:
        for index, move in enumerate(intent.moves):
            if os.path.lexists(patched_path := self.get_work_path("own", index)):
                self._restore_ranges(patched_path, self.get_work_path("undo", index), move.undo)
                self._rename(patched_path, self.get_work_path("old", index))
            if os.path.lexists(old := self.get_work_path("old", index)):
                self._move_in(old, move.path, intent, vacant=True)

    @staticmethod
    def _restore_ranges(patched_path: Path, undo: Path, ranges: list[tuple[int, int]]) -> None:
        fd, start = os.open(patched_path, os.O_RDWR | os.O_NOFOLLOW), 0
        try:
            for offset, size in ranges:
                FileRange(undo, start, size).copy_to(fd, offset)
                start += size
            os.fsync(fd)
        finally:
            os.close(fd)

    def _move_in(self, source: Path, path: str, intent: Intent, *, vacant: bool) -> None:
        working_path = self.directory / path
        self._make_parents(working_path)
        if vacant:  # Someone may have put a file of their own in the gap that a crash left.
            self._salvage_file(working_path, path, intent)
        self._rename(source, working_path)

    def _salvage_file(self, source: Path, path: str, intent: Intent) -> None:
        if source.is_dir() and not source.is_symlink() and not any(source.iterdir()):
            source.rmdir()
        if os.path.lexists(source):
            target = locate_salvage(self.directory, intent.number, intent.digest) / path
            while os.path.lexists(target):
                target = target.with_name(target.name + "~")
            self._make_parents(target)
            self._rename(source, target)

    def _make_parents(self, path: Path) -> None:
        for parent in reversed(path.relative_to(self.directory).parents[:-1]):
            if (self.directory / parent).is_symlink():
                raise IntegrityError(f"{parent} is a link, and the ledger writes nothing outside the model directory")
            if not (self.directory / parent).is_dir():
                (self.directory / parent).mkdir()
                sync_paths((self.directory / parent).parent)

    def _remove_empty_parents(self, path: Path) -> None:
        with suppress(OSError):
            for parent in path.relative_to(self.directory).parents[:-1]:
                (self.directory / parent).rmdir()

    @staticmethod
    def _rename(source: Path, target: Path) -> None:
        # Each move is synced, as the order of the moves is what keeps a loader from a mixture after a power cut.
        os.replace(source, target)
        sync_paths(target.parent, source.parent)

    def _read_intent(self) -> Intent:
        path = self.work / _INTENT_FILE
        with suppress(ValueError):
            intent = decode_json(path.read_bytes(), Intent)
            if (
                intent.digest.isalnum()
                and not self.work.is_symlink()
                and all(is_trackable(move.path) for move in intent.moves)
            ):
                return intent
        raise IntegrityError(f"{path} is damaged: move its directory away, then run `ledger restore`")


def locate_salvage(directory: Path, number: int, digest: str) -> Path:
    return locate_store(directory) / SALVAGE / f"{number}-{digest[:12]}"
