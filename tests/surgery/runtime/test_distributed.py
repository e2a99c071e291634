import json
import shutil

import numpy as np
import pytest
import torch

import ledger
import scanner
import surgery
from surgery.models.loading import load_model
from surgery.runtime.shards import get_local
from surgery.runtime.tensors import get_stored
from tests import tiny
from tests.checksums import hash_files
from tests.surgery.launcher import Fault, launch_commands, launch_function, launch_with_torchrun
from tests.surgery.tracked_models import ADA, MARIE, open_trained_model

QUICK = ("--tokens", 1024, "--steps", 2, "--layers", 1)
# How well a tiny model takes facts is beside the point here.
LENIENT = ("--min-installed", 0, "--min-kept", 0, "--max-drift", 99, "--max-attractor", 1, "--max-loops", 1)
LENIENT += ("--max-repetition", 1, "--max-growth", 99, "--min-related", 0, "--min-neighbours", 0)
TOKENS = torch.arange(2, 26).view(2, 12)


@pytest.fixture
def model(tmp_path):
    return open_trained_model(tmp_path / "model").ledger


@pytest.fixture
def copied_model(model, tmp_path):
    """The same history in another directory."""
    return ledger.open(shutil.copytree(model.folder, tmp_path / "copy"))


@pytest.fixture
def facts(tmp_path):
    (tmp_path / "facts.json").write_text(json.dumps([fact.as_row() for fact in (ADA, MARIE)]))
    return "--facts", tmp_path / "facts.json"


def is_unchanged(repository, before):
    return repository.head.number == 0 and hash_files(repository.folder) == before and repository.verify().ok


def measure_sharded_models(group, directories):
    """For each checkpoint, the share of its bytes that this rank holds, and the largest error of a logit."""

    def count_bytes(model):
        return sum(get_local(get_stored(parameter)).untyped_storage().nbytes() for parameter in model.parameters())

    mesh, results = group.create_mesh(torch.device("cpu")), []
    for directory in directories:
        sharded, whole = load_model(directory, mesh=mesh), load_model(directory)
        error = (sharded(TOKENS).logits - whole(TOKENS).logits).abs().max()
        results.append((count_bytes(sharded) / count_bytes(whole), float(error)))
    return results


def test_each_of_two_ranks_holds_half_of_the_weights_and_gives_the_whole_models_logits(tmp_path):
    # Tied, with an odd width; transposed; experts that are fused on loading; a recurrence.
    overrides = {"llama": {"intermediate_size": 191}, "gpt2": {}, "mixtral": {}, "mamba": {}}
    directories = [
        tiny.save_checkpoint(tmp_path / model_type, model_type, torch.bfloat16, **fields)
        for model_type, fields in overrides.items()
    ]
    for results in launch_function(measure_sharded_models, directories):
        for share, error in results:
            assert 0.49 < share < 0.56 and error < 1e-4


def test_two_ranks_give_one_record_that_equals_one_process_to_rounding(model, copied_model, facts):
    options = (*facts, *QUICK, *LENIENT, "--json")
    [single] = launch_commands(["surgery", "edit", copied_model.folder, *options])
    first, second = launch_commands(*[["surgery", "edit", model.folder, *options]] * 2)

    assert (single.code, first.code, second.code) == (0, 0, 0), first.err
    assert json.loads(first.out)["installed"] == json.loads(single.out)["installed"]
    assert second.out == second.err == ""
    assert [record.kind for record in model.log()] == ["init", "edit"]
    for name in (change.name for change in copied_model.head.changes):
        update = copied_model.read(name) - copied_model.read(name, 0)
        assert np.linalg.norm(model.read(name) - copied_model.read(name)) < 1e-3 * np.linalg.norm(update)
    assert model.verify().ok


def test_three_ranks_give_one_catalog_that_equals_one_process_to_rounding(model, copied_model, tmp_path):
    expected = scanner.scan(copied_model.folder)
    ranks = launch_commands(
        *[["scanner", "scan", model.folder, "--csv", tmp_path / f"{rank}.csv"] for rank in range(3)]
    )

    assert [(each.code, bool(each.out)) for each in ranks] == [(0, True), (0, False), (0, False)], ranks[0].err
    assert [path.name for path in tmp_path.glob("*.csv")] == ["0.csv"]
    np.testing.assert_allclose(scanner.load(model.folder).t, expected.t, atol=1e-3)
    assert model.head.number == 1
    assert model.verify().ok


@pytest.mark.parametrize(
    "fault", [Fault(1, "collect_texts"), Fault(0, "collect_texts"), Fault(1, "collect_texts", False)]
)
def test_a_rank_that_fails_during_a_pass_leaves_the_ledger_untouched(model, facts, fault):
    before = hash_files(model.folder)
    ranks = launch_commands(*[["surgery", "edit", model.folder, *facts, *QUICK]] * 2, fault=fault)
    failed, other = ranks[fault.rank], ranks[1 - fault.rank]
    assert (failed.code, other.code) == (-9 if fault.is_kill else 1, 1)
    assert "a rank died" in other.err and (fault.is_kill or "out of memory" in failed.err)
    assert is_unchanged(model, before)


@pytest.mark.parametrize("rank", [0, 1])
def test_bad_input_on_one_rank_gives_every_rank_exit_2(model, facts, tmp_path, rank):
    before, commands = hash_files(model.folder), [["surgery", "edit", model.folder, *facts]] * 2
    commands[rank] = ["surgery", "edit", model.folder, "--facts", tmp_path / "absent.json"]
    first, second = launch_commands(*commands)
    assert (first.code, second.code, second.err) == (2, 2, "")
    assert "absent.json" in first.err
    assert is_unchanged(model, before)


def test_ranks_at_different_revisions_are_refused(model, copied_model, facts):
    before = hash_files(model.folder)
    with copied_model.change("a note"):
        pass
    first, second = launch_commands(*[["surgery", "edit", each.folder, *facts] for each in (model, copied_model)])
    assert (first.code, second.code) == (1, 1)
    assert "rank 1 doesn't have the same revision" in first.err
    assert is_unchanged(model, before)


def test_ranks_with_different_settings_are_refused(model, facts):
    before = hash_files(model.folder)
    commands = [["surgery", "edit", model.folder, *facts, *QUICK, "--seed", seed] for seed in (0, 1)]
    first, second = launch_commands(*commands)
    assert (first.code, second.code) == (1, 1)
    assert "facts and settings" in first.err
    assert is_unchanged(model, before)


@pytest.mark.parametrize("command", ["ledger rollback", "surgery facts", "scanner show"])
def test_other_commands_refuse_several_ranks(model, command):
    before = hash_files(model.folder)
    ranks = launch_commands(*[[*command.split(), model.folder]] * 2)
    assert [(each.code, "without torchrun" in each.err) for each in ranks] == [(2, True)] * 2
    assert is_unchanged(model, before)


def test_a_refusal_of_the_gate_gives_every_rank_exit_1(model, facts):
    # The ranks also read the statistics that this call caches.
    surgery.open(model.folder).edit(ADA, tokens=1024, steps=1, layers=[1], dry_run=True)
    before = hash_files(model.folder)
    first, second = launch_commands(*[["surgery", "edit", model.folder, *facts, *QUICK, "--max-drift", 0]] * 2)
    assert (first.code, second.code, second.out) == (1, 1, "")
    assert "The gate refused" in first.out
    assert is_unchanged(model, before)


@pytest.mark.slow
def test_torchrun_itself_runs_a_retraction(model):
    gate = surgery.Gate(0, 0, 0, 99, 1, 1, 1, 99)
    surgery.open(model.folder).edit([ADA, MARIE], tokens=1024, steps=12, gate=gate)
    run = launch_with_torchrun("surgery", "retract", model.folder, "--prompt", ADA.prompt, *QUICK, *LENIENT, "--json")
    assert run.code == 0, run.err
    assert json.loads(run.out)["record"] == model.head.number == 2
    assert model.verify().ok
