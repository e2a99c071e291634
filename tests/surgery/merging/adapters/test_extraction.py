import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ledger
import surgery
from ledger import LowRank, Refused, UsageError
from surgery.merging.adapters.decomposition import decompose_matrix, measure_error
from surgery.merging.adapters.extraction import extract_adapter
from surgery.merging.adapters.folding import merge_adapter
from tests.surgery.merging.adapters.reference import (
    assert_same_weights,
    compute_logits,
    load_model,
    load_with_peft,
    merge_with_peft,
    save_adapter,
)

DOWN = "model.layers.1.mlp.down_proj.weight"


def add_noise(repository, names=None):
    rng = np.random.default_rng(0)
    with repository.change("Fine-tune") as change:
        for name in names or repository.tensors():
            values = change.read(name)
            change.write(name, values + (0.02 * rng.standard_normal(values.shape)).astype(values.dtype))


def add_low_rank_update(repository, name, rank, seed):
    rng = np.random.default_rng(seed)
    factors = [0.1 * rng.standard_normal((size, rank)) for size in repository.tensors()[name].shape]
    with repository.change("Edit") as change:
        change.update(name, LowRank.quantise(*factors))


def assert_adapter_reproduces(repository, checkpoint, adapter):
    """Served unmerged, merged by PEFT, and merged back here."""
    expected = load_model(repository.folder)
    logits = compute_logits(load_with_peft(checkpoint, adapter))
    torch.testing.assert_close(logits, compute_logits(expected), rtol=2e-4, atol=2e-4)
    assert_same_weights(merge_with_peft(checkpoint, adapter), expected, 1e-6)
    copy = ledger.init(repository.folder.with_name("copy"), checkpoint, thin=True)
    merge_adapter(copy.folder, adapter)
    assert_same_weights(load_model(copy.folder), expected, 1e-6)


def test_edits_over_several_records_come_from_stored_factors(repository, get_checkpoint, tmp_path):
    for seed, (name, rank) in enumerate([(DOWN, 1), (DOWN, 2), (DOWN.replace(".1.", ".0."), 1)]):
        add_low_rank_update(repository, name, rank, seed)
    result = extract_adapter(repository.folder, tmp_path / "adapter", 0)
    assert [(item.method, item.rank) for item in result.parameters.values()] == [("factors", 1), ("factors", 3)]
    assert result.rank == 3 and result.error < 1e-5 and result.omitted == []
    assert_adapter_reproduces(repository, get_checkpoint("tied"), result.path)
    assert extract_adapter(repository.folder, tmp_path / "second", 1, 2).parameters[DOWN].rank == 2
    truncated = extract_adapter(repository.folder, tmp_path / "truncated", 0, rank=1)
    assert truncated.rank == 1 and truncated.error > 0.3


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
        ("untied", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("mixtral", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_merged_lora_is_extracted_at_its_own_rank(get_checkpoint, tmp_path, model, options):
    repository = ledger.init(tmp_path / "model", checkpoint := get_checkpoint(model))
    merge_adapter(repository.folder, save_adapter(checkpoint, tmp_path / "trained", r=2, **options))
    result = extract_adapter(repository.folder, tmp_path / "adapter", 0)
    assert {(item.method, item.rank) for item in result.parameters.values()} == {("factors", 2)}
    assert_adapter_reproduces(repository, checkpoint, result.path)


@pytest.mark.parametrize("model", ["biased", "untied", "gpt2", "qwen3_moe", "granitemoe", "gpt_oss", "mamba", "gemma3"])
def test_full_fine_tune_is_exact_at_full_rank(get_checkpoint, tmp_path, model):
    repository = ledger.init(tmp_path / "model", get_checkpoint(model))
    add_noise(repository)
    result = extract_adapter(repository.folder, tmp_path / "adapter", 0, rank=64)
    assert result.error < 1e-5 and result.omitted == []
    assert all(item.method == "svd" for name, item in result.parameters.items() if ".experts." in name)
    assert_adapter_reproduces(repository, get_checkpoint(model), result.path)


def test_change_without_a_matrix_is_saved_whole(repository, get_checkpoint, tmp_path):
    add_noise(repository, ["model.norm.weight"])
    result = extract_adapter(repository.folder, tmp_path / "adapter", 0)
    assert {name: item.method for name, item in result.parameters.items()} == {"model.norm.weight": "whole"}
    assert_adapter_reproduces(repository, get_checkpoint("tied"), result.path)


def test_reported_error_is_that_of_the_written_adapter(repository, get_checkpoint, tmp_path):
    add_noise(repository, [DOWN])
    result = extract_adapter(repository.folder, tmp_path / "adapter", 0, rank=8)
    old, new = (repository.read(DOWN, rev, framework=torch) for rev in (0, 1))
    merged = merge_with_peft(get_checkpoint("tied"), result.path).state_dict()[DOWN]
    singular_values = torch.linalg.svdvals(new - old)
    assert result.error == pytest.approx(float((merged - new).norm() / (new - old).norm()), rel=1e-4)
    assert result.error == pytest.approx(float(singular_values[8:].norm() / singular_values.norm()), rel=1e-4)


@pytest.mark.parametrize("shape", [(40, 7), (7, 40), (1, 5)])
def test_decomposition_of_a_zero_or_low_rank_matrix_has_its_rank(shape):
    matrix = np.outer(np.arange(1, shape[0] + 1), np.arange(shape[1])).astype(np.float32)
    factors = decompose_matrix(matrix, 4)
    assert factors[0].shape == (shape[0], 1) and measure_error(matrix, factors)[1] < 1e-12
    assert decompose_matrix(0 * matrix, 4)[0].shape == (shape[0], 0)


def test_fine_tune_saved_with_another_prefix_is_matched(get_checkpoint, tmp_path):
    repository = ledger.init(tmp_path / "model", get_checkpoint("gpt2"))
    path = repository.folder / "model.safetensors"
    tensors = {name.removeprefix("transformer."): values for name, values in load_file(path).items()}
    save_file(tensors | {"h.0.mlp.c_fc.weight": tensors["h.0.mlp.c_fc.weight"] + 0.01}, path, {"format": "pt"})
    repository.commit("Save without the prefix")
    result = extract_adapter(repository.folder, tmp_path / "adapter", 0, rank=1)
    assert list(result.parameters) == ["transformer.h.0.mlp.c_fc.weight"] and result.error < 1e-4


def test_other_changes_are_listed(repository, tmp_path):
    add_low_rank_update(repository, DOWN, 1, 0)
    config = json.loads(repository.read_file("config.json")) | {"eos_token_id": 5}
    with repository.change("Change other things") as change:
        change.write_file("config.json", json.dumps(config).encode())
        change.write_file("chat_template.jinja", b"{{ messages }}")
        change.put("mtp.weight", np.ones(2, np.float32))
    result = extract_adapter(repository.folder, tmp_path / "adapter", 0)
    assert [item.split(",")[0] for item in sorted(result.omitted)] == [
        *("chat_template.jinja", "config.json (eos_token_id)", "mtp.weight")
    ]
    assert all(item in str(result) for item in result.omitted)


@pytest.mark.parametrize(
    ("edit", "options", "error_type", "named"),
    [
        (lambda change: change.write(DOWN, change.read(DOWN) + 1), {}, UsageError, "--rank"),
        (lambda change: change.write(DOWN, change.read(DOWN) + 1), {"rank": 0}, UsageError, "rank"),
        (lambda change: change.write(DOWN, change.read(DOWN) + np.inf), {"rank": 1}, Refused, DOWN),
        (lambda change: change.put(DOWN, change.read(DOWN)[:, :8]), {"rank": 1}, Refused, "[64, 8]"),
        (lambda change: change.remove(DOWN), {"rank": 1}, Refused, DOWN),
        (lambda change: change.put("gate", np.ones(1), "grafts/new.safetensors"), {}, Refused, "graft"),
        (lambda change: change.write_file("README.md", b"Text"), {}, UsageError, "0 and 1"),
    ],
    ids=["no-rank", "invalid-rank", "infinite", "resized", "removed", "graft", "no-change"],
)
def test_refusal_writes_nothing(repository, tmp_path, edit, options, error_type, named):
    with repository.change("Edit") as change:
        edit(change)
    with pytest.raises(error_type) as raised:
        extract_adapter(repository.folder, tmp_path / "adapter", 0, **options)
    assert named in str(raised.value) and list(tmp_path.iterdir()) == [repository.folder]


def test_adapter_is_as_private_as_the_weights(repository, tmp_path):
    add_low_rank_update(repository, DOWN, 1, 0)
    (repository.folder / "model.safetensors").chmod(0o600)
    path = extract_adapter(repository.folder, tmp_path / "adapter", 0).path / "adapter_model.safetensors"
    assert path.stat().st_mode & 0o777 == 0o600


def test_command(repository, tmp_path, run):
    add_low_rank_update(repository, DOWN, 2, 0)
    code, result = run(surgery, "extract", repository.folder, "--from", 0, "--out", tmp_path / "adapter", "--json")
    assert (code, result["from"], result["to"], result["parameters"][DOWN]["rank"]) == (0, 0, 1, 2)
    for occupied in (tmp_path / "adapter", repository.folder / "adapter"):
        assert run(surgery, "extract", repository.folder, "--from", 0, "--out", occupied)[0] == 2
