"""`drop_experts`, and neuron steps on single experts."""

import json

import pytest
import torch
from torch.overrides import TorchFunctionMode

import ledger
import surgery
from surgery.architectures.registry import create_adapter
from surgery.errors import Unsupported
from surgery.transplant import config_updates
from tests import tiny
from tests.checksums import hash_files
from tests.surgery.transplant.helpers import (
    apply_steps,
    assert_refused,
    assert_same_logits,
    create_randomized_repository,
)

GROUPED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}


class MaskedRouters(TorchFunctionMode):
    """Gives the `dropped` experts, by layer, a router logit of -1e4. Other models are unaffected."""

    def __init__(self, model, dropped):
        super().__init__()
        layers, self.dropped = create_adapter(model).layers, {}
        for layer, experts in dropped.items():
            matrix = next(value for value in layers[layer].experts.router.parameters() if value.ndim == 2)
            self.dropped[matrix.data_ptr()] = experts
            for name, value in layers[layer].block.named_buffers():
                if name.endswith(("correction_bias", "expert_bias")):
                    value[experts] = -1e4

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.nn.functional.linear and args[1].data_ptr() in self.dropped:
            result[..., self.dropped[args[1].data_ptr()]] = -1e4
        return result


def write_saliencies(path, saliencies, **fields):
    rows = [
        {"layer": layer, "expert": expert, "tokens": 0 if value is None else 9, "saliency": value}
        for layer, values in saliencies.items()
        for expert, value in enumerate(values)
    ]
    path.write_text(json.dumps({"experts": rows, **fields}))
    return path


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *((name, {}) for name in [*tiny.EXPERT_TYPES, "lfm2_moe", "llama4_text", "nemotron_h"]),
        ("gemma4", GEMMA_EXPERTS),
    ],
)
def test_dropping_experts_equals_masking_the_router(tmp_path, model_type, options):
    repository, model = create_randomized_repository(tmp_path, model_type, **options)
    dropped = {layer.index: [(layer.index + 2) % 4] for layer in create_adapter(model).layers if layer.experts}
    result = apply_steps(repository, {"op": "drop_experts", "experts": dropped})
    assert result.count("certified") and not result.count("measured")
    with MaskedRouters(model, dropped):
        assert_same_logits(tmp_path, model)


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    return create_randomized_repository(tmp_path_factory.mktemp("grouped"), "deepseek_v3", **GROUPED)[0]


def test_least_salient_experts_of_each_group_are_dropped(tmp_path):
    repository, model = create_randomized_repository(tmp_path / "model", "deepseek_v3", **GROUPED)
    saliencies = {2: [2, 1, 3, 4, 8, 7, 5, 6], 3: [0.5, 0.5, 0.25, None, 9, 9, 9, 9]}
    step = {"op": "drop_experts", "table": write_saliencies(tmp_path / "experts.json", saliencies), "fraction": 0.3}
    before, result = hash_files(repository.folder), apply_steps(repository, step)
    assert result.config == {"n_routed_experts": 6} and result.record.details["steps"][0]["table"] == "experts.json"
    with MaskedRouters(model, {2: [1, 6], 3: [3, 4]}):
        assert_same_logits(repository.folder, model)
    assert repository.verify(deep=True).require().deep["certificates"] == result.count("certified")
    assert_refused(repository, "expert 6 in layer 2", step | {"count": 2, "fraction": None})
    repository.rollback()
    assert hash_files(repository.folder) == before


def test_saliencies_of_another_state_are_refused(grouped, tmp_path):
    table, saliencies = tmp_path / "experts.json", {2: range(8), 3: range(8)}
    step = {"op": "drop_experts", "table": write_saliencies(table, saliencies, state="ab" * 32), "count": 2}
    assert_refused(grouped, "abab", step, error=ledger.SealError)
    write_saliencies(table, saliencies, state=grouped.head.state)
    assert surgery.plan_transplant(grouped.folder, {"steps": [step]}).settings == {"n_routed_experts": 6}


def test_table_without_a_count_lists_the_experts_to_drop(grouped, tmp_path):
    (table := tmp_path / "drop.csv").write_bytes("\ufeffLayer;Expert\r\n2;0\r\n2;4\r\n\r\n3;3\r\n3;7\r\n".encode())
    result = apply_steps(grouped, {"op": "drop_experts", "table": table}, dry_run=True)
    sources = {entry.name: entry.how for entry in result.tensors}
    assert sources["model.layers.2.mlp.experts.3.up_proj.weight"].startswith("model.layers.2.mlp.experts.5.up_proj")
    assert result.count("removed") == 2 * 2 * 3


@pytest.mark.parametrize(
    ("keys", "saliencies", "named"),
    [
        ({"experts": [0, 1]}, None, "2 groups of 4"),
        ({"experts": "0-2,4-6"}, None, r"mlp\.gate"),
        ({"experts": "0-6"}, None, "routes each token to 2"),
        ({"experts": 8}, None, "expert 8"),
        ({"experts": {}}, None, "no expert"),
        ({"experts": {2: [0, 4]}}, None, "6 experts and layer 3 8"),
        ({"experts": {"1-3": [0, 4]}}, None, "layer 1"),
        ({"count": 2}, None, "`table`"),
        ({}, {2: [1] * 8, 3: [1] * 8}, "`count` or `fraction`"),
        ({"count": 1}, {2: [1] * 8, 3: [1] * 8}, "`count` is 1"),
        ({"fraction": 0.2}, {2: [1] * 8, 3: [1] * 8}, "`fraction` is 0.2"),
        ({"count": 2}, {2: [1] * 8, 3: [1] * 7}, "expert 7 of layer 3"),
        ({"count": 2}, {2: [1] * 8, 3: ["high"] * 8}, "'high'"),
    ],
)
def test_invalid_selection_is_refused(grouped, tmp_path, keys, saliencies, named):
    table = {"table": write_saliencies(tmp_path / "experts.json", saliencies)} if saliencies else {}
    assert_refused(grouped, named, {"op": "drop_experts", **keys, **table})


def test_experts_that_the_loader_transposes(tmp_path):
    """Released Qwen3-VL checkpoints store [experts, in, out], and transformers holds [experts, out, in]."""

    def transpose_experts(tensors):
        experts = {name: value for name, value in model.state_dict().items() if ".experts." in name}
        assert experts.keys() <= tensors.keys()
        return {name: value.transpose(1, 2).contiguous() for name, value in experts.items()}

    model = tiny.build_model("qwen3_vl_moe")
    repository, model = create_randomized_repository(tmp_path, "qwen3_vl_moe", transpose_experts)
    apply_steps(repository, {"op": "permute", "seed": 0}, {"op": "drop_experts", "experts": 1})
    with MaskedRouters(model, {layer: [1] for layer in range(4)}):
        assert_same_logits(tmp_path, model)


def test_router_that_selects_by_something_else_is_refused(grouped, monkeypatch):
    router_class = type(
        config_updates._build_adapter((grouped.folder / "config.json").read_text()).layers[2].experts.router
    )
    forward = router_class.forward

    def select_fixed_experts(self, states):
        logits, weights, indices = forward(self, states)
        return logits, weights, torch.arange(2).expand_as(indices)

    monkeypatch.setattr(router_class, "forward", select_fixed_experts)
    assert_refused(grouped, r"mlp\.gate", {"op": "drop_experts", "experts": [0, 4]}, error=Unsupported)


@pytest.mark.parametrize(("model_type", "is_stacked"), [("qwen3_next", False), ("gpt_oss", True)])
def test_table_selects_other_neurons_in_each_expert(tmp_path, model_type, is_stacked):
    repository, model = create_randomized_repository(tmp_path / "model", model_type)
    donor, donor_model = create_randomized_repository(tmp_path / "donor", model_type, seed=1)
    rows = []
    for layer, donor_layer in zip(create_adapter(model).layers, create_adapter(donor_model).layers, strict=True):
        for expert in range(4):
            slices = layer.experts.get_slices(expert)
            for part in filter(None, slices._replace(down_bias=None)):
                values, donated = (item.experts.get_values(part) for item in (layer, donor_layer))
                values, donated = (values.T, donated.T) if part is slices.down else (values, donated)
                values[50] = donated[50] if expert == 2 else values[50]
            layer.experts.get_values(slices.down)[:, expert + layer.index] = 0
            rows.append(f"{layer.index},{expert},{expert + layer.index}\n")
    (table := tmp_path / "neurons.csv").write_text("layer,expert,neuron\n" + "".join(rows))
    steps = {"op": "scatter", "from": "d", "experts": 2, "neurons": 50}, {"op": "drop_neurons", "table": table}
    result = apply_steps(repository, *steps, donor=donor.folder)
    assert_same_logits(repository.folder, model)
    assert result.count("measured" if is_stacked else "certified") == len(result.tensors)
    assert repository.verify(deep=True, donors=[donor.folder]).require().deep["unchecked"] == []


@pytest.mark.parametrize(
    ("row", "named", "error"),
    [
        ("2,8,0,", "expert 8", ledger.UsageError),
        ("0,1,0,", "layer 0", ledger.UsageError),
        ("2,1,5,ab", "2:1:5", ledger.SealError),
    ],
)
def test_table_of_other_experts_is_refused(grouped, tmp_path, row, named, error):
    (table := tmp_path / "neurons.csv").write_text(f"layer,expert,neuron,identity\n{row}\n")
    assert_refused(grouped, named, {"op": "scatter", "table": table}, error=error)
