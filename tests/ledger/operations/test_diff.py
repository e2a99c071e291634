"""Differences between revisions whose tensors moved, were renamed or were reshaped."""

import numpy as np
import pytest

import ledger
from tests.checksums import hash_files
from tests.ledger.helpers import make_weights, run_command, save_checkpoint

NAMES = ["wte.weight", "h.0.ln_1.weight", "h.1.ln_1.weight"]


@pytest.mark.parametrize(("old", "new"), [("", "transformer."), ("transformer.", "")])
def test_fine_tune_with_another_prefix_is_matched(tmp_path, old, new):
    base = make_weights(names=NAMES)
    repository = ledger.init(save_checkpoint(tmp_path / "model", {old + name: values for name, values in base.items()}))
    recipient, original = repository.checkout(tmp_path / "recipient"), hash_files(repository.folder)
    save_checkpoint(repository.folder, {new + name: values + 1 for name, values in base.items()})
    repository.commit("tuned")
    for changes in (repository.head.tensors, [change for change in repository.diff() if change.name]):
        assert {change.before.name: change.name for change in changes} == {old + name: new + name for name in NAMES}
        assert all(change.drift["max_abs"] == pytest.approx(1) for change in changes)
    for prefix in (old, new):
        assert [entry.record.number for entry in repository.blame(prefix + NAMES[0])] == [1, 0]
    repository.export(tmp_path / "patch")
    ledger.apply(recipient, tmp_path / "patch")
    assert hash_files(recipient) == hash_files(repository.folder)
    repository.rollback()
    assert hash_files(repository.folder) == original and repository.verify(deep=True).ok


def test_diff_counts_moves_apart_and_gives_both_shapes(repository):
    save_checkpoint(repository.folder, make_weights() | {"a": np.ones((33, 48), np.float32)}, shards=2)
    repository.commit("resharded")
    output = run_command("diff", repository.folder).out
    assert "7 tensors moved" in output and "0 values" not in output and "F32 [32, 48] to F32 [33, 48]" in output


def test_components_that_repeat_a_name_are_distinguished(tmp_path):
    for seed, component in enumerate(("unet", "vae")):
        save_checkpoint(tmp_path / "pipeline" / component, make_weights(seed, ["conv_in.weight", "b"]))
    repository = ledger.init(tmp_path / "pipeline")
    for seed, component in enumerate(("unet", "vae"), 2):
        save_checkpoint(repository.folder / component, make_weights(seed, ["conv_in.weight", "b"]), shards=2)
    changes = repository.commit("tuned").tensors
    assert len(changes) == 4 and all(change.before.file[:3] == change.file[:3] for change in changes)
    assert "conv_in.weight in unet/" in str(repository.diff()) and "conv_in.weight in vae/" in str(repository.diff())
