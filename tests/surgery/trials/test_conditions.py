"""Arms that don't share their conditions, and commits made concurrently with a trial."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import ledger
from ledger import Criterion, Mismatch
from surgery import (
    Arm,
    Conditions,
    Metric,
    UncommittedChanges,
)
from tests.surgery.trials.builders import (
    compute_errors,
    compute_loss_terms,
    make_examples,
    make_training,
    make_trial,
    read_attempts,
    shift_bias,
)


@pytest.mark.parametrize(
    ("condition", "overrides"),
    [
        ("base", {"base": 0}),
        ("cursor", {"cursor": 32}),
        ("cursor", {"training": replace(make_training(), data=make_examples(7, 256))}),
        ("seed", {"seed": 1}),
        ("training", {"training": make_training(steps=6)}),
        ("training", {"training": make_training(loss=lambda model, batch: compute_errors(model, batch).sum())}),
    ],
)
def test_mismatch_leaves_no_record_and_no_output_directory(specimen, tmp_path, condition, overrides):
    shift_bias(specimen)
    head = specimen.commit("shift")
    mismatched_arm = Arm.apply("new", shift_bias, Conditions(**{"training": make_training()} | overrides))
    with pytest.raises(Mismatch) as caught:
        make_trial(mismatched_arm, training=make_training()).run(specimen, tmp_path / "out")
    assert caught.value.condition == condition
    assert specimen.ledger.head == head and not (tmp_path / "out").exists()


def test_uncommitted_changes_are_a_base_mismatch(specimen):
    shift_bias(specimen)
    with pytest.raises(Mismatch, match=r"head\.bias"):
        make_trial().run(specimen)
    assert specimen.ledger.head.number == 0


@pytest.mark.parametrize("condition", ["base", "cursor", "seed", "training"])
def test_mismatch_during_the_run_aborts_with_no_figures(specimen, tmp_path, condition):
    def loss(model, batch):
        if condition == "training":
            model.head.bias.data += 1
        return compute_loss_terms(model, batch)

    def violate_condition(fork):
        shift_bias(specimen if condition == "base" else fork)
        if condition == "cursor":
            shared.data["y"][0] += 1
        if condition == "seed":
            torch.manual_seed(99)

    shared, before = make_training(loss=loss, trainable="head.weight"), specimen.ledger.head.state
    with pytest.raises(Mismatch):
        make_trial(Arm.apply("new", violate_condition), training=shared).run(specimen, tmp_path / "out")
    (attempt,) = read_attempts(specimen)
    assert attempt.outcome == "aborted" and attempt.end.details == {"cause": condition, "attempt": attempt.start.digest}
    assert specimen.ledger.head.state == before and not (tmp_path / "out").exists()


def write_notes(repository):
    with repository.change("x") as change:
        change.write_file("NOTES", b"x")


def commit_concurrently(repository, commit=write_notes):
    """As another process would: a new thread doesn't share the trial's context."""
    with ThreadPoolExecutor(1) as executor:
        executor.submit(commit, ledger.open(repository.folder)).result()


def test_concurrent_commit_aborts_the_attempt_and_is_kept(specimen):
    with pytest.raises(Mismatch, match=r"^(?!.*rollback).*record 3 "):
        make_trial(Arm.apply("new", lambda fork: commit_concurrently(fork.ledger))).run(specimen)
    assert read_attempts(specimen)[0].outcome == "aborted" and "NOTES" in specimen.ledger.state().files


def test_arm_left_under_a_concurrent_commit_is_reported(specimen):
    def measure(model, data):
        if specimen.ledger.head.changes:
            commit_concurrently(specimen.ledger)
        return compute_errors(model, data)

    with pytest.raises(Mismatch, match=r"record 3 \(apply arm new\).*`ledger rollback --to 2`"):
        make_trial(metric=Metric("error", measure, make_examples(2))).run(specimen)
    assert "NOTES" in specimen.ledger.state().files


def test_concurrent_rollback_to_an_arms_state_is_kept(specimen):
    def restore_first_arm(fork):
        commit_concurrently(fork.ledger, lambda repository: repository.rollback(3))

    arms = Arm.apply("new", shift_bias), Arm.apply("next", restore_first_arm)
    with pytest.raises(Mismatch, match="record 5 "):
        make_trial(*arms).run(specimen)
    assert specimen.ledger.head.state == specimen.ledger.record(3).state


def test_keep_never_undoes_a_concurrent_commit(specimen, monkeypatch, tmp_path):
    conclude = ledger.conclude_attempt
    monkeypatch.setattr("ledger.conclude_attempt", lambda *args: commit_concurrently(args[0]) or conclude(*args))
    with pytest.raises(ledger.StaleHead, match="revision 3 "):
        make_trial(criterion=Criterion("error[new]", "<", 100)).run(specimen, tmp_path / "out", keep="new")
    assert "NOTES" in specimen.ledger.state().files and (tmp_path / "out/result.json").exists()


def test_change_to_the_original_model_in_the_last_arm_is_detected(specimen):
    with pytest.raises(Mismatch) as caught:
        make_trial(Arm.apply("new", lambda _: shift_bias(specimen))).run(specimen)
    assert caught.value.condition == "base" and read_attempts(specimen)[0].outcome == "aborted"


def test_moved_head_does_not_overwrite_changes_in_memory(specimen):
    shift_bias(specimen)
    bias = specimen.model.head.bias.item()
    commit_concurrently(specimen.ledger)
    with pytest.raises(UncommittedChanges, match=r"head\.bias"):
        make_trial().run(specimen)
    assert specimen.model.head.bias.item() == bias
