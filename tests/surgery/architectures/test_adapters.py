"""What every `ArchitectureAdapter` must satisfy. A new adapter adds its model types to `MODEL_TYPES`."""

import copy
import dataclasses

import pytest
import torch
from safetensors.torch import load_file, save_file

import ledger
import scanner
import surgery
from surgery import Unsupported
from surgery.architectures import registry
from surgery.architectures.components import FeedForward, Projection
from surgery.architectures.construction import build_meta_model
from surgery.architectures.dense import DenseAdapter
from surgery.architectures.registry import create_adapter
from surgery.models.loading import load_model
from surgery.runtime.partial_forward import capture_activations
from tests import tiny
from tests.checksums import hash_files

WITHOUT_DENSE_FFN = ["mixtral", "mamba"]
MODEL_TYPES = {DenseAdapter: [*tiny.EDITABLE, *tiny.OTHERS, *tiny.PER_LAYER_INPUT, "gemma3"]}
TOKENS = torch.tensor([[5, 9, 14, 20]])
FACT = surgery.Fact("Ada Lovelace was born in", "Ada Lovelace", "Rome")


@pytest.fixture(
    scope="module",
    params=[(cls, name) for cls, names in MODEL_TYPES.items() for name in names],
    ids=lambda case: case[1],
)
def case(request, tmp_path_factory):
    """The model type, its adapter, its stored tensors and its directory."""
    adapter_class, model_type = request.param
    directory = tiny.save_checkpoint(tmp_path_factory.mktemp(model_type), model_type)
    adapter = create_adapter(load_model(directory))
    assert type(adapter) is adapter_class
    return model_type, adapter, load_file(directory / "model.safetensors"), directory


def test_every_registered_adapter_is_tested():
    assert set(registry.ADAPTERS) == set(MODEL_TYPES)


def test_layers_and_their_writers_are_modules_that_run(case):
    _, adapter, _, _ = case
    assert [adapter.model.get_submodule(layer.path) for layer in adapter.layers] == list(adapter.blocks)
    writers = [adapter.model.get_submodule(path) for path in adapter.list_residual_writers(adapter.layers[1])]
    _, outputs = capture_activations(adapter.model, TOKENS, outputs=writers)
    assert writers and [outputs[writer].shape[-1] for writer in writers] == [adapter.hidden_size] * len(writers)


def test_exported_tensors_are_the_checkpoint(case):
    _, adapter, stored, _ = case
    exported = adapter.export_tensors(stored)
    assert exported.keys() == stored.keys()
    assert all(torch.equal(exported[name], stored[name]) for name in stored)


def test_the_ffn_maps_to_its_stored_tensors_with_or_without_weights(case):
    model_type, adapter, stored, directory = case
    if model_type in WITHOUT_DENSE_FFN:
        with pytest.raises(Unsupported, match=adapter.architecture):
            adapter.get_ffn(1)
        return
    ffn, specs = adapter.get_ffn(1), ledger.Donor(directory).tensor_specs
    assert ffn.down.matrix.shape == (64, ffn.width)
    assert ffn.fused == (model_type == "phi3")
    layout = adapter.get_neuron_layout(1, specs)
    assert torch.equal(stored[layout.down.name], ffn.down.weight)
    meta_adapter = create_adapter(build_meta_model((directory / "config.json").read_bytes()))
    assert meta_adapter.get_neuron_layout(1, specs) == layout


def test_reordering_the_neurons_keeps_the_logits(case):
    model_type, adapter, _, _ = case
    if model_type not in WITHOUT_DENSE_FFN:
        model, ffn = copy.deepcopy(adapter.model), adapter.get_ffn(1)
        for name, by_column in ffn.list_neuron_parameters():
            runs = model.get_parameter(name).unflatten(int(by_column), (-1, ffn.width))
            runs.copy_(runs.flip(by_column + 1))
        torch.testing.assert_close(model(TOKENS).logits, adapter.model(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("model_type", "option"), [("gpt2", "n_inner"), ("llama", "intermediate_size")])
def test_square_matrices_are_told_apart(model_type, option):
    ffn = create_adapter(tiny.build_model(model_type, **{option: 64})).get_ffn(0)
    keys = torch.randn(3, 64)
    assert ffn.down.path.endswith(("c_proj", "down_proj"))
    assert torch.allclose(ffn.down.module(keys), keys @ ffn.down.matrix.T, atol=1e-5)


def test_stored_names_may_lack_the_prefix(tmp_path):
    path = tiny.save_checkpoint(tmp_path, "gpt2") / "model.safetensors"
    stored = {name.removeprefix("transformer."): value.clone() for name, value in load_file(path).items()}
    save_file(stored, path)
    adapter = create_adapter(load_model(tmp_path))
    assert adapter.get_stored_name(adapter.get_ffn(2).down.name, stored) == "h.2.mlp.c_proj.weight"


@pytest.mark.parametrize("model_type", ["gemma4_text", pytest.param("gemma3n_text", marks=pytest.mark.slow)])
def test_gemma_operations_use_the_real_ffn(tmp_path, model_type):
    repository = ledger.init(tiny.save_checkpoint(tmp_path, model_type))
    tracked_model = surgery.open(tmp_path)
    widths = [layer.mlp.down_proj.in_features for layer in tracked_model.adapter.blocks]
    assert scanner.scan(tracked_model).widths.tolist() == widths

    surgery.assemble(tmp_path, {"steps": [{"op": "permute", "seed": 0}]})
    assert all(".mlp." in change.name for change in repository.head.tensors)
    assert surgery.compare(tmp_path).max_logit_error < 1e-3

    record = surgery.ablate(tmp_path, [(1, 3)])
    assert [change.name for change in record.tensors] == ["model.layers.1.mlp.down_proj.weight"]

    gate = surgery.Gate(max_drift=99, max_attractor=1, max_repetition=1, max_loops=1, max_growth=99)
    record = tracked_model.edit(FACT, layers=[0, 1], strength=4, steps=8, tokens=1024, gate=gate).record
    assert all(change.name.endswith(".mlp.down_proj.weight") for change in record.tensors)
    assert surgery.open(tmp_path).ask(FACT.prompt, 1) == " Rome"
    assert scanner.trace(tracked_model, FACT.prompt, FACT.subject, samples=1).answer == "Rome"


class MisdetectingAdapter(DenseAdapter):
    """Takes Gemma's per-layer input projections for the FFN."""

    def describe_layer(self, index, path, block):
        names = "per_layer_input_gate", "per_layer_projection"
        ffn = FeedForward(None, *(Projection(f"{path}.{name}", getattr(block, name)) for name in names))
        return dataclasses.replace(super().describe_layer(index, path, block), ffn=ffn)


def test_a_wrongly_detected_ffn_is_refused_before_use(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "ADAPTERS", [MisdetectingAdapter])
    repository = ledger.init(tiny.save_checkpoint(tmp_path, "gemma4_text", vocab_size_per_layer_input=513))
    original_files = hash_files(tmp_path)
    for operation in (
        scanner.scan,
        lambda path: surgery.ablate(path, [(1, 3)]),
        lambda path: surgery.assemble(path, {"steps": [{"op": "permute", "seed": 0}]}),
        lambda path: surgery.open(path).edit(FACT),
    ):
        with pytest.raises(Unsupported, match="per_layer_projection"):
            operation(tmp_path)
    assert (hash_files(tmp_path), repository.head.number) == (original_files, 0)
