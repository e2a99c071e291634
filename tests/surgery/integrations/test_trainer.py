import math
import shutil
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

import ledger
from ledger.transaction.lock import lock_directory
from surgery.integrations import trainer
from surgery.integrations.checkpoint_queue import CheckpointQueue
from surgery.integrations.trainer import LedgerCallback
from tests import tiny
from tests.checksums import hash_files
from tests.ledger.helpers import run_command

ROWS = [{"input_ids": list(range(start, start + 8)), "labels": list(range(start, start + 8))} for start in range(4)]


class Interrupted(Exception):
    pass


class Hooks(TrainerCallback):
    """Calls `function(model)` at each event and step given as `event=(step, function)`."""

    def __init__(self, **hooks):
        def create_handler(step, function):
            def handle_event(args, state, control, model, **_):
                if state.global_step == step:
                    function(model)

            return handle_event

        vars(self).update({event: create_handler(*hook) for event, hook in hooks.items()})


def interrupt_training(model):
    raise Interrupted


def build_model():
    return tiny.build_model(num_hidden_layers=1).requires_grad_(True)


def get_steps(directory):
    return [record.details["step"] for record in ledger.open(directory).log() if "step" in record.details]


@pytest.fixture
def repository(tmp_path):
    directory = tiny.save_checkpoint(tmp_path / "model", num_hidden_layers=1, shard="100kB")
    (directory / "README.md").write_text("my model")
    return ledger.init(directory)


@pytest.fixture
def idle_worker(monkeypatch):
    """The worker commits nothing, as if it were slower than the whole run."""
    monkeypatch.setattr(trainer, "_start_worker", mock.Mock())


@pytest.fixture
def train(tmp_path):
    def run_trainer(*callbacks, model=None, resume=None, **options):
        defaults = {"max_steps": 6, "save_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 2}
        defaults |= {"output_dir": tmp_path / "run", "use_cpu": True, "disable_tqdm": True}
        instance = Trainer(
            model or build_model(),
            TrainingArguments(**defaults | options),
            train_dataset=ROWS,
            callbacks=list(callbacks),
        )
        instance.train(resume_from_checkpoint=resume)
        return instance

    return run_trainer


def test_checkpoints_are_committed_after_the_trainer_deleted_them(repository, train, tmp_path, idle_worker):
    copies = Hooks(on_save=(2, lambda _: shutil.copytree(tmp_path / "run/checkpoint-2", tmp_path / "copy")))
    instance = train(LedgerCallback(repository.folder, details={"seed": 7}), copies, save_total_limit=1)
    logs = [row for row in instance.state.log_history if "loss" in row]
    for record, row in zip(repository.log()[1:], logs, strict=True):
        assert all(record.details[key] == row[key] for key in ("step", "loss", "learning_rate"))
        assert record.details["seed"] == 7
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["checkpoint-6"]
    assert repository.read_file("model.safetensors", 1) == (tmp_path / "copy/model.safetensors").read_bytes()
    assert set(repository.state().files) == {
        *("model.safetensors", "config.json", "generation_config.json"),
        *("README.md", "tokenizer.json", "tokenizer_config.json"),
    }
    assert not any(path.is_symlink() for path in repository.folder.iterdir()) and repository.verify(deep=True).ok
    header, _, row, *_ = run_command("log", repository.folder).out.splitlines()
    assert row[header.index("step") :].split()[:3] == ["2", f"{logs[0]['loss']:.4g}", f"{logs[0]['learning_rate']:.4g}"]


def test_training_continues_while_a_worker_waits_for_the_ledger(repository, train):
    callback, lock = LedgerCallback(repository.folder), lock_directory(repository.folder, writing=False)

    def release_lock(_):
        assert get_steps(repository.folder) == []
        lock.__exit__(None, None, None)
        assert [worker.wait(60) for worker in callback._workers] == [0] and get_steps(repository.folder) == [2]

    hooks = Hooks(on_step_begin=(1, lambda _: lock.__enter__()), on_step_end=(3, release_lock))
    train(callback, hooks, max_steps=3)
    assert get_steps(repository.folder) == [2, 3]


def test_new_directory_starts_at_the_first_checkpoint_of_an_epoch_schedule(train, tmp_path):
    instance = train(LedgerCallback(tmp_path / "new", max_pending=0), max_steps=4, save_strategy="epoch")
    assert get_steps(tmp_path / "new") == [2, 4] and ledger.open(tmp_path / "new").record(0).details["loss"] > 0
    stored = load_file(tmp_path / "new/model.safetensors")
    assert all(torch.equal(values, instance.model.state_dict()[name]) for name, values in stored.items())


@pytest.mark.parametrize("was_queued", [True, False])
def test_resumed_run_commits_each_checkpoint_once(repository, train, idle_worker, was_queued):
    callbacks = [LedgerCallback(repository.folder), Hooks(on_save=(4, interrupt_training))]
    with pytest.raises(Interrupted):
        train(*(callbacks if was_queued else callbacks[::-1]), save_total_limit=1)
    assert get_steps(repository.folder) == []
    train(LedgerCallback(repository.folder), resume=True)
    assert get_steps(repository.folder) == [2, 4, 6]
    assert [record.details.get("resumed_from") for record in repository.log()[1:]] == [None, None, 4]


def test_failed_commit_loses_no_checkpoint_and_is_raised_at_the_end(repository, train, tmp_path, capfd):
    stray = repository.folder / "stray.txt"
    with pytest.raises(ledger.IntegrityError, match=r"stray\.txt"):
        train(LedgerCallback(repository.folder), Hooks(on_step_end=(1, lambda _: stray.touch())), max_steps=4)
    assert "stays queued" in capfd.readouterr().err and (tmp_path / "run/checkpoint-4").is_dir()
    stray.unlink()
    LedgerCallback(repository.folder).flush(tmp_path / "run")
    assert get_steps(repository.folder) == [2, 4]


def test_training_waits_once_max_pending_is_exceeded(repository, train, idle_worker):
    seen = []
    hooks = [Hooks(on_save=(step, lambda _: seen.append(get_steps(repository.folder)))) for step in (2, 4)]
    train(LedgerCallback(repository.folder, max_pending=1), *hooks, max_steps=4)
    assert seen == [[], [2, 4]]


@pytest.mark.parametrize(("is_filtered", "expected_loss"), [(False, "nan"), (True, None)])
def test_nan_loss_is_never_recorded_as_a_number(repository, train, idle_worker, is_filtered, expected_loss):
    corrupt = Hooks(on_step_begin=(2, lambda model: model.model.norm.weight.data.fill_(math.nan)))
    train(LedgerCallback(repository.folder), corrupt, max_steps=4, logging_nan_inf_filter=is_filtered)
    assert (repository.head.details["loss"], repository.head.details["grad_norm"]) == (expected_loss, "nan")
    assert repository.diff().nonfinite and " nan " in str(repository.log()).splitlines()[-1]


def test_adapter_gets_a_directory_of_its_own(repository, train, tmp_path, idle_worker):
    def build_adapter():
        model = type(build_model()).from_pretrained(repository.folder)
        return get_peft_model(model, LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))

    with pytest.raises(ledger.UsageError, match="adapter"):
        train(LedgerCallback(repository.folder), model=build_adapter())
    train(LedgerCallback(tmp_path / "adapter"), model=build_adapter(), max_steps=4)
    adapter = ledger.open(tmp_path / "adapter")
    assert get_steps(adapter.folder) == [2, 4] and adapter.verify().ok and "adapter_base" in adapter.head.details
    with pytest.raises(ledger.UsageError, match="adapter"):
        train(LedgerCallback(adapter.folder))


def test_other_ranks_log_with_the_first_and_write_nothing(tmp_path):
    callback, control = LedgerCallback(tmp_path / "new"), TrainerControl(should_save=True)
    arguments = TrainingArguments(tmp_path / "run"), TrainerState(global_step=2, is_world_process_zero=False), control
    for event in ("on_train_begin", "on_step_end", "on_save", "on_train_end"):
        getattr(callback, event)(*arguments)
    assert control.should_log and not list(tmp_path.iterdir())


def test_unusable_directory_is_refused_before_the_first_step(repository, train, tmp_path):
    untracked, never = tiny.save_checkpoint(tmp_path / "plain"), Hooks(on_step_begin=(0, interrupt_training))
    expected = hash_files(untracked)
    for directory in (untracked, tmp_path / "run", tmp_path / "run/model"):
        with pytest.raises(ledger.UsageError, match=directory.name):
            train(LedgerCallback(directory), never)
    (repository.folder / "README.md").write_text("edited")
    with pytest.raises(ledger.IntegrityError, match="README"):
        train(LedgerCallback(repository.folder), never)
    assert hash_files(untracked) == expected


@pytest.mark.parametrize("options", [{"details": {"a": math.nan}}, {"details": {"source": 1}}, {"max_pending": -1}])
def test_invalid_option_is_refused(tmp_path, options):
    with pytest.raises(ledger.UsageError):
        LedgerCallback(tmp_path, **options)


def test_checkpoint_without_safetensors_is_refused(tmp_path):
    with pytest.raises(ledger.UsageError, match="FULL_STATE_DICT"):
        CheckpointQueue(tmp_path / "new", tmp_path / "run").add_checkpoint(tmp_path, {"step": 1})
