"""How long `LedgerCallback.on_save` holds up training, with the queue and with a commit at each save.

python -m benchmarks.callback_stall OLD NEW SCRATCH_DIR
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

from transformers import TrainerControl, TrainerState, TrainingArguments

import ledger
from ledger.formats.hub import locate_model
from surgery.integrations.trainer import LedgerCallback


def time_save(scratch, old, new, max_pending):
    repository = ledger.init(scratch / "model", old)
    checkpoint = shutil.copytree(locate_model(new)[0], scratch / "run" / "checkpoint-1")
    callback, arguments = LedgerCallback(repository.folder, max_pending=max_pending), TrainingArguments(scratch / "run")
    callback.on_train_begin(arguments, TrainerState(), TrainerControl())
    start = time.perf_counter()
    callback.on_save(arguments, TrainerState(global_step=1), TrainerControl())
    seconds = time.perf_counter() - start
    callback.flush()
    assert not [entry for entry in ledger.diff(repository.folder, checkpoint) if entry.name] and repository.verify().ok
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("old", "new", "scratch"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    for max_pending in (8, 0):
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            os.environ["LEDGER_HOME"] = f"{scratch}/home"
            seconds = time_save(Path(scratch), arguments.old, arguments.new, max_pending)
            print(f"max_pending={max_pending}: {seconds:.3f} s")


if __name__ == "__main__":
    main()
