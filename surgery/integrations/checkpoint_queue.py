"""Saved checkpoints that wait on disk to be committed. Run as a module, it commits them. It imports no torch.

Entry N is the directory `N/`: a snapshot of the model files, and `details.json`. That file is written last and
removed first, so an entry that has it is whole, wherever a process is killed.
"""

import fcntl
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ledger

_DETAILS_NAME = "details.json"
_DEEPSPEED_FILES = ("latest", "zero_to_fp32.py")
_MODEL_CARD = "README.md"
_WORKER_NICENESS = 10


class CheckpointQueue:
    def __init__(self, directory: Path, output_directory: Path) -> None:
        """`directory` is the tracked directory, and `output_directory` the Trainer's."""
        self.directory, self.output_directory = directory, output_directory
        # The Trainer's uploads skip names that start with an underscore.
        self.root = output_directory / f"_ledger-queue-{ledger.compute_sha256(os.fsencode(directory))[:12]}"

    def list_entries(self) -> list[Path]:
        """Return the whole entries, oldest first."""
        return sorted((path.parent for path in self.root.glob(f"*/{_DETAILS_NAME}")), key=lambda path: int(path.name))

    def add_checkpoint(self, checkpoint: Path, details: ledger.Json) -> None:
        """Snapshot the model files of `checkpoint`, which may then be deleted or saved again."""
        paths = ledger.list_model_files(checkpoint) if checkpoint.is_dir() else []
        if not any(path.endswith(".safetensors") for path in paths):
            raise ledger.UsageError(
                f"{checkpoint} has no safetensors weights: with FSDP set state_dict_type to FULL_STATE_DICT, "
                "and with DeepSpeed ZeRO-3 set stage3_gather_16bit_weights_on_model_save"
            )
        entry = self.root / str(1 + max((int(path.name) for path in self.root.glob("[0-9]*")), default=0))
        for path in (path for path in paths if path not in _DEEPSPEED_FILES):
            target = _locate_snapshot(entry, details) / path
            target.parent.mkdir(parents=True, exist_ok=True)
            # safetensors replaces a file that it saves again. Other files are rewritten in place, under a link too.
            (_link_or_copy if path.endswith(".safetensors") else shutil.copy)(checkpoint / path, target)
        ledger.write_file(entry / _DETAILS_NAME, [json.dumps(details).encode()])

    def commit_entries(self) -> None:
        """Commit and remove each entry in order. The one that fails stays, with those after it."""
        with self._lock():
            while entries := self.list_entries():
                details = json.loads((entries[0] / _DETAILS_NAME).read_bytes())
                self._commit_snapshot(_locate_snapshot(entries[0], details), details)
                _remove_entry(entries[0])

    def remove(self) -> None:
        """Delete the queue, with any partial entries. No other process may be using it."""
        shutil.rmtree(self.root, ignore_errors=True)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        self.root.mkdir(parents=True, exist_ok=True)
        with open(self.root / "lock", "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _commit_snapshot(self, snapshot: Path, details: ledger.Json) -> None:
        message = f"Step {details['step']} of {details['run']}"
        if not is_tracked(self.directory):
            ledger.init(self.directory, snapshot, message=message, details=details)
            return
        repository = ledger.open(self.directory)
        repository.recover()
        # A process that was killed after its commit left the entry behind. `saved_at` makes the details unique.
        if any(details.items() <= record.details.items() for record in repository.log()):
            return
        # PEFT writes a template of the model card into every checkpoint.
        has_card = _MODEL_CARD in repository.state().files
        files = [path for path in ledger.list_model_files(snapshot) if not (has_card and path == _MODEL_CARD)]
        repository.commit(message, snapshot, details=details, files=files)


def is_tracked(directory: Path) -> bool:
    return (directory / ledger.LEDGER_DIRECTORY).is_dir()


def _locate_snapshot(entry: Path, details: ledger.Json) -> Path:
    """The record takes this directory's name as its `source`."""
    return entry / f"checkpoint-{details['step']}"


def _remove_entry(entry: Path) -> None:
    (entry / _DETAILS_NAME).unlink()
    shutil.rmtree(entry)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Mounted buckets have no hard links.
        shutil.copy(source, target)


if __name__ == "__main__":
    os.nice(_WORKER_NICENESS)
    try:
        CheckpointQueue(*map(Path, sys.argv[1:])).commit_entries()
    except (ledger.LedgerError, OSError) as error:
        sys.exit(ledger.escape_text(f"ledger: a checkpoint stays queued, as its commit failed: {error}"))
