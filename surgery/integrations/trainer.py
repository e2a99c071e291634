"""A transformers `TrainerCallback` that commits each saved checkpoint."""

import logging
import math
import os
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

import ledger
from surgery.integrations import checkpoint_queue
from surgery.integrations.checkpoint_queue import CheckpointQueue, is_tracked

_ADAPTER_CONFIG_NAME = "adapter_config.json"
_STATE_NAME = "trainer_state.json"

_logger = logging.getLogger("surgery")


class LedgerCallback(TrainerCallback):  # type: ignore[misc]
    """Commits the model files of each checkpoint that the Trainer saves, with its step, loss and learning rate.

    Training waits only for a snapshot of hard links, and another process commits it. `Trainer.train` returns when
    every checkpoint is committed, and raises the error of one that can't be.
    """

    def __init__(self, directory: ledger.StrPath, *, details: ledger.Json | None = None, max_pending: int = 8) -> None:
        """
        Args:
            directory: A tracked directory, or an absent or empty one whose record 0 will be the first checkpoint.
            details: Public JSON values to sign with every record. `run` names the run, by default after `output_dir`.
            max_pending: Training waits when more checkpoints than this are queued. With 0, it waits for each commit.

        Raises:
            UsageError: `details` can't be signed, or `max_pending` isn't a non-negative integer.
        """
        if type(max_pending) is not int or max_pending < 0:
            raise ledger.UsageError(f"max_pending must be a non-negative integer, got {max_pending!r}")
        self.directory, self._max_pending = Path(directory).resolve(), max_pending
        self._details = ledger.validate_details(details)
        self._queue: CheckpointQueue | None = None
        """None on every rank but the first."""
        self._workers: list[subprocess.Popen[bytes]] = []
        self._resumed_step = 0

    def flush(self, output_dir: ledger.StrPath | None = None) -> None:
        """Commit the queued checkpoints, and wait for that. It is needed only if training was interrupted.

        Args:
            output_dir: The Trainer's `output_dir`. By default, that of the run that this callback was last used in.

        Raises:
            LedgerError: A commit failed. That checkpoint and the later ones stay queued.
            OSError: Likewise.
        """
        queue = self._queue if output_dir is None else CheckpointQueue(self.directory, Path(output_dir).resolve())
        while self._workers:
            self._workers.pop().wait()
        if queue is None or not queue.root.is_dir():
            return
        try:
            queue.commit_entries()
        except (ledger.LedgerError, OSError) as error:
            error.add_note(f"The uncommitted checkpoints are in {queue.root}. `LedgerCallback.flush` retries them.")
            raise
        queue.remove()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: Any = None, **_: Any
    ) -> None:
        """Refuse now what would fail at the first commit, and commit what an interrupted run left."""
        if not state.is_world_process_zero:
            return
        output_directory = Path(args.output_dir).resolve()
        if state.is_hyper_param_search:
            raise ledger.UsageError("LedgerCallback records one run, so it can't be used in hyperparameter_search")
        if self.directory.is_relative_to(output_directory) or output_directory.is_relative_to(self.directory):
            raise ledger.UsageError(
                f"output_dir {output_directory} and the tracked directory {self.directory} must not contain each other"
            )
        if args.save_strategy == "no":
            _logger.warning('save_strategy is "no", so LedgerCallback has no checkpoint to commit.')
        ledger.Keyring(self.directory).load_signing_key()
        self._queue, self._resumed_step = CheckpointQueue(self.directory, output_directory), 0
        self.flush()
        self._require_usable_directory(is_adapter=bool(getattr(model, "peft_config", None)))
        # The process may have been killed between saving the checkpoint and queueing it.
        state_path = output_directory / f"checkpoint-{state.global_step}" / _STATE_NAME
        if state.global_step and state_path.is_file():
            saved_state = TrainerState.load_from_json(state_path)
            if not self._is_in_force(self._build_details(args, saved_state)):
                self.on_save(args, saved_state, control)
        self._resumed_step = state.global_step

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Log at each step that saves, so that a record has its own loss. Logging gathers, so every rank must."""
        if control.should_save or (args.save_strategy == "best" and control.should_evaluate):
            control.should_log = True

    on_epoch_end = on_step_end

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if (queue := self._queue) is None:
            return
        queue.add_checkpoint(
            queue.output_directory / f"checkpoint-{state.global_step}", self._build_details(args, state)
        )
        if len(queue.list_entries()) > self._max_pending:
            self.flush()
        else:
            self._workers = [worker for worker in self._workers if worker.poll() is None]
            self._workers.append(_start_worker(queue))

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.flush()

    def _require_usable_directory(self, is_adapter: bool) -> None:
        if not is_tracked(self.directory):
            try:
                ledger.require_empty_directory(self.directory)
            except ledger.UsageError:
                raise ledger.UsageError(
                    f"{self.directory} is neither tracked nor empty: run `ledger init` on it, or name a new directory"
                ) from None
            return
        repository = ledger.open(self.directory)
        repository.recover()
        if not (status := repository.status()).clean:
            raise ledger.IntegrityError(f"checkpoints can't be committed to {self.directory}: {status}")
        has_adapter = any(Path(path).name == _ADAPTER_CONFIG_NAME for path in repository.state().files)
        has_model = any(Path(t.file).name != "adapter_model.safetensors" for t in repository.tensors().values())
        if has_model if is_adapter else has_adapter:
            trained, held = ("an adapter", "a whole model") if is_adapter else ("a whole model", "an adapter")
            raise ledger.UsageError(
                f"this run saves {trained}, and {self.directory} holds {held}: name a new directory"
            )

    def _is_in_force(self, details: ledger.Json) -> bool:
        records = ledger.open(self.directory).lineage() if is_tracked(self.directory) else ()
        return any(all(record.details.get(key) == details[key] for key in ("run", "step")) for record in records)

    def _build_details(self, args: TrainingArguments, state: TrainerState) -> ledger.Json:
        logs = {
            key: value for row in state.log_history if row["step"] == state.global_step for key, value in row.items()
        }
        metrics = {name: logs.get(name) for name in ("loss", "learning_rate", "grad_norm", "eval_loss")}
        # This option replaces a non-finite loss by the mean of earlier ones, or by 0, which isn't this step's loss.
        if args.logging_nan_inf_filter and math.isnan(metrics["grad_norm"] or 0):
            metrics["loss"] = None
        return {
            "run": Path(args.output_dir).resolve().name,
            **self._details,
            "step": state.global_step,
            **{name: _encode_number(value) for name, value in (metrics | {"epoch": state.epoch}).items()},
            **({"resumed_from": self._resumed_step} if self._resumed_step else {}),
            "saved_at": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }


def _encode_number(value: float | None) -> float | str | None:
    """JSON has no NaN or infinity."""
    return None if value is None else float(value) if math.isfinite(value) else str(float(value))


def _start_worker(queue: CheckpointQueue) -> "subprocess.Popen[bytes]":
    """A thread would compete with training for the GIL, and forked data loaders would inherit its lock on the ledger.

    In its own session, the worker finishes its commits after Ctrl-C or a crash of the training process.
    """
    return subprocess.Popen(
        [sys.executable, "-P", "-m", checkpoint_queue.__name__, queue.directory, queue.output_directory],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "TQDM_DISABLE": "1"},
        start_new_session=True,
    )
