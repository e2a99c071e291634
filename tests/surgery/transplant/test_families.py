"""Steps on every family, checked against the logits of stock transformers."""

import pytest
import torch

import ledger
import surgery
from surgery.architectures.registry import create_adapter
from surgery.architectures.tensor_names import is_multimodal_tensor, parse_layer_tensor_name
from tests import tiny
from tests.surgery.transplant.helpers import (
    apply_steps,
    assert_refused,
    assert_same_logits,
    create_randomized_repository,
    read_tensors,
)


def get_stack_path(names):
    return next(parsed.stack_path for parsed in map(parse_layer_tensor_name, names) if parsed and parsed.layer == 3)


def create_mtp_tensors(tensors):
    """Multi-token prediction, in both of the ways that checkpoints store it."""
    names = "mtp.layers.0.mlp.down_proj.weight", f"{get_stack_path(tensors)}.4.eh_proj.weight"
    return {name: torch.full((4, 64), index + 1.0) for index, name in enumerate(names)}


def zero_neurons(adapter, select_neurons):
    """`select_neurons` maps an FFN's width to the neurons to silence."""
    for layer in adapter.layers:
        matrices = [layer.ffn.down.matrix] if layer.ffn else []
        if experts := layer.experts:
            matrices += [experts.get_values(experts.get_slices(expert).down) for expert in range(experts.count)]
        for matrix in matrices:
            matrix[:, select_neurons(matrix.shape[1])] = 0


@pytest.mark.parametrize("model_type", [*tiny.MODEL_TYPES, "qwen2_moe", "llama4_text", "jamba", "nemotron_h"])
def test_neuron_steps_and_restacking_compute_what_they_should(tmp_path, model_type):
    repository, model = create_randomized_repository(tmp_path, model_type, create_mtp_tensors)
    before = repository.tensors()
    prefix = get_stack_path(before)
    steps = [{"op": "permute", "seed": 0}]
    steps.insert(0, {"op": "select_neurons", "neurons": "5-68"})
    zero_neurons(create_adapter(model), lambda width: [*range(5), *range(69, width)])
    # Two more layers at the bottom shift every other. With zero weights they pass their input on.
    inserted = [name for name in before if name.startswith((f"{prefix}.0.", f"{prefix}.1.")) and "scalar" not in name]
    steps = [
        *steps * (model_type != "mamba"),
        {"op": "stack", "layers": ["0-1", "0-3"]},
        {"op": "zero", "tensors": inserted},
    ]
    result = apply_steps(repository, *steps)
    assert_same_logits(tmp_path, model)
    assert all("per_layer" in e.name for e in result.tensors if e.provenance == "measured" and e.name not in inserted)
    after = {name.replace(f"{prefix}.6.", f"{prefix}.4."): tensor for name, tensor in repository.tensors().items()}
    unused = [name for name in before if is_multimodal_tensor(name) or "mtp" in name or "eh_proj" in name]
    assert [after[name].sha256 for name in unused] == [before[name].sha256 for name in unused]
    assert f"{prefix}.6.eh_proj.weight" in repository.tensors()


@pytest.mark.parametrize(
    ("model_type", "op", "layer", "parts"),
    [
        ("qwen3_next", "attention", 0, {"linear_attn"}),
        ("lfm2", "attention", 0, {"conv"}),
        ("falcon_h1", "attention", 0, {"self_attn"}),
        ("nemotron_h", "ffn", 3, {"mixer"}),
        ("granitemoeshared", "ffn", 0, {"block_sparse_moe", "shared_mlp"}),
    ],
)
def test_components_are_found_by_structure(tmp_path, model_type, op, layer, parts):
    repository = ledger.init(tiny.save_checkpoint(tmp_path / "model", model_type))
    donor = tiny.save_checkpoint(tmp_path / "donor", model_type, seed=1)
    result = apply_steps(repository, {"op": op, "from": "d", "layers": layer}, donor=donor)
    parsed = {name: parse_layer_tensor_name(name) for name in repository.tensors()}
    expected = {name for name, p in parsed.items() if p and p.layer == layer and p.suffix.split(".")[0] in parts}
    assert {entry.name for entry in result.tensors} == expected and not result.count("measured")


def test_norm_of_the_activations_moves_with_its_neurons(tmp_path):
    model = tiny.build_model("bitnet", intermediate_size=96, num_key_value_heads=2)
    model.model.layers[1].mlp.ffn_sub_norm.weight.copy_(torch.linspace(0, 2, 96))
    model.save_pretrained(tmp_path)
    assert apply_steps(ledger.init(tmp_path), {"op": "permute", "layers": 1, "seed": 0}).count("certified") == 4
    assert_same_logits(tmp_path, model)


def test_layers_keep_their_own_widths_where_the_config_has_a_list(tmp_path):
    repository, model = create_randomized_repository(tmp_path, "gemma3n_text")
    steps = {"op": "stack", "layers": ["0-1", "0-3"]}, {"op": "drop_neurons", "layers": 3, "neurons": "0-9"}
    result = apply_steps(repository, *steps, {"op": "drop_layers", "layers": "0-1"})
    model.model.layers[1].mlp.down_proj.weight[:, :10] = 0
    assert result.config == {"intermediate_size": [192, 182, 192, 192]} and not result.count("measured")
    assert_same_logits(tmp_path, model)


def test_merged_slices_take_their_per_layer_embeddings_and_keep_the_mtp_layer(tmp_path):
    first, _ = create_randomized_repository(tmp_path / "first", "gemma4_text", create_mtp_tensors, num_mtp_layers=1)
    second, _ = create_randomized_repository(tmp_path / "second", "gemma4_text", seed=1)
    slices = [
        {"sources": [{"model": repository.folder, "layer_range": layer_range} for repository in (first, second)]}
        for layer_range in ([0, 2], [0, 4])
    ]
    surgery.merge(tmp_path / "new", {"merge_method": "linear", "slices": slices, "parameters": {"weight": 1}})
    merged, name = read_tensors(tmp_path / "new"), "model.embed_tokens_per_layer.weight"
    average = (read_tensors(first.folder)[name] + read_tensors(second.folder)[name]) / 2
    torch.testing.assert_close(merged[name], torch.cat([average.chunk(2, 1)[0], average], 1))
    assert "model.layers.6.eh_proj.weight" in merged and "model.layers.4.eh_proj.weight" not in merged


def test_per_layer_embeddings_follow_their_layers(tmp_path):
    repository = ledger.init(tiny.save_checkpoint(tmp_path / "model", "gemma4_text", num_kv_shared_layers=0))
    donor = tiny.save_checkpoint(tmp_path / "donor", "gemma4_text", num_kv_shared_layers=0, seed=1)
    own, other = (read_tensors(directory) for directory in (repository.folder, donor))
    own = {name: value.clone() for name, value in own.items()}
    result = apply_steps(
        repository,
        {"op": "layer", "from": "d", "layers": 0, "to": 2},
        {"op": "stack", "layers": [2, "d:1", 0, 3]},
        donor=donor,
    )
    assert not result.count("measured")
    apply_steps(repository, {"op": "interpolate", "layers": 3, "to": 1, "weight": 0.5})
    for name, axis in (("model.embed_tokens_per_layer.weight", 1), ("model.per_layer_model_projection.weight", 0)):
        blocks, donor_blocks = own[name].chunk(4, axis), other[name].chunk(4, axis)
        expected = torch.cat([donor_blocks[0], (donor_blocks[1] + blocks[3]) / 2, blocks[0], blocks[3]], axis)
        torch.testing.assert_close(read_tensors(repository.folder)[name], expected)
    assert repository.verify(deep=True, donors=[donor]).require().deep["unchecked"] == []


@pytest.mark.parametrize(
    ("model_type", "step", "named"),
    [
        ("deepseek_v3", {"op": "stack", "layers": [0, 2, 1, 3]}, "layer 2 unlike layer 1"),
        ("gemma4_text", {"op": "drop_layers", "layers": 1}, "stack of layers"),
        ("gemma4_text", {"op": "drop_neurons", "neurons": 0}, "191 in layer 0, 384 to 383 in layer 2"),
        ("mixtral", {"op": "drop_neurons", "experts": 1, "neurons": 0}, "192 .* expert 1 of layer 0 191"),
    ],
)
def test_result_that_no_config_describes_is_refused(tmp_path, model_type, step, named):
    assert_refused(ledger.init(tiny.save_checkpoint(tmp_path, model_type)), named, step)


@pytest.mark.parametrize(
    "step",
    [
        {"op": "copy"},
        {"op": "interpolate", "weight": 1},
        {"op": "linear", "models": ["d"], "parameters": {"weight": 1}},
    ],
)
def test_donor_needs_no_counterpart_of_an_unused_tensor(tmp_path, step):
    repository, _ = create_randomized_repository(tmp_path / "model", "deepseek_v3", create_mtp_tensors)
    _, donor_model = create_randomized_repository(tmp_path / "donor", "deepseek_v3", seed=1)
    keys = {"tensors": "*.layers.*"} | ({} if "models" in step else {"from": "d"})
    result = apply_steps(repository, step | keys, donor=tmp_path / "donor")
    assert not create_mtp_tensors(repository.tensors()).keys() & {entry.name for entry in result.tensors}
    name = "model.layers.3.mlp.gate.weight"
    assert torch.equal(read_tensors(repository.folder)[name], donor_model.get_parameter(name))
