"""Wherever a process is killed, each queued checkpoint is committed exactly once."""

import itertools
import os
import shutil
import signal
from unittest import mock

import pytest
from safetensors.numpy import save_file

import ledger
from ledger.storage.database import Database
from ledger.transaction.journal import Journal
from surgery.integrations import checkpoint_queue
from surgery.integrations.checkpoint_queue import CheckpointQueue
from tests.ledger.crashes import inject_fault, run_in_child
from tests.ledger.helpers import are_identical, load_checkpoint, make_weights, save_checkpoint

# The queue's own steps, and the commit point. The tests of the write path kill a commit at each of its other steps.
STEPS = [
    *((checkpoint_queue, name) for name in ("_link_or_copy", "_remove_entry")),
    *((ledger, "write_file"), (CheckpointQueue, "_commit_snapshot"), (shutil, "rmtree")),
    *((Database, "append_record"), (Journal, "recover_transaction")),
]


def queue_checkpoint(queue, step):
    checkpoint = save_checkpoint(queue.output_directory / f"checkpoint-{step}", make_weights(step, "a"))
    queue.add_checkpoint(checkpoint, {"run": "run", "step": step, "saved_at": str(step)})
    return checkpoint


@pytest.mark.parametrize("is_tracked", [True, False])
def test_kill_at_every_step(tmp_path, is_tracked):
    outcomes = set()
    for step_index in itertools.count():
        queue = CheckpointQueue(tmp_path / f"{step_index}/model", tmp_path / f"{step_index}/run")
        if is_tracked:
            ledger.init(save_checkpoint(queue.directory, make_weights(0, "a")))
        queued_marker = queue.output_directory / "queued"

        def queue_and_commit(queue=queue, queued_marker=queued_marker, step_index=step_index):
            inject_fault(setattr, step_index, lambda: os.kill(os.getpid(), signal.SIGKILL), STEPS)
            queue_checkpoint(queue, 1)
            queued_marker.touch()
            queue.commit_entries()

        exit_code = os.waitstatus_to_exitcode(os.waitpid(run_in_child(queue_and_commit), 0)[1])
        assert exit_code in (0, -signal.SIGKILL)
        shutil.rmtree(queue.output_directory / "checkpoint-1", ignore_errors=True)
        queue_checkpoint(queue, 2)
        queue.commit_entries()
        repository = ledger.open(queue.directory)
        steps = tuple(record.details["step"] for record in repository.log()[is_tracked:])
        assert steps == (1, 2) or (steps == (2,) and not queued_marker.exists())
        assert are_identical(load_checkpoint(queue.directory), make_weights(2, "a")) and repository.verify(deep=True).ok
        outcomes.add(steps)
        if exit_code == 0:
            break
    assert outcomes == {(1, 2), (2,)}


@pytest.mark.parametrize("has_links", [True, False])
def test_snapshot_survives_saving_the_checkpoint_again(tmp_path, monkeypatch, has_links):
    queue = CheckpointQueue(tmp_path / "model", tmp_path / "run")
    with monkeypatch.context() as patch:
        if not has_links:
            patch.setattr(os, "link", mock.Mock(side_effect=PermissionError))
        checkpoint = queue_checkpoint(queue, 1)
    save_file(make_weights(2, "a"), checkpoint / "model.safetensors")
    (checkpoint / "config.json").write_text("{}")
    queue.commit_entries()
    assert are_identical(load_checkpoint(queue.directory), make_weights(1, "a"))
    assert "model_type" in (queue.directory / "config.json").read_text()
