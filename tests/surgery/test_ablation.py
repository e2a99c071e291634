import hashlib
import subprocess
import sys

import pytest
import torch

import ledger
from surgery.ablation import ablate
from surgery.architectures.families import Trait, list_model_types
from surgery.architectures.neuron_layouts import find_llama_layouts
from surgery.architectures.registry import create_adapter
from surgery.data.neuron_lists import Neuron, parse_neurons, read_neurons
from surgery.errors import Unsupported
from surgery.models.loading import load_model
from surgery.models.neurons import StoredNeurons, find_ffns_by_structure
from tests import tiny


def compute_identity(directory, layer, neuron):
    return next(StoredNeurons(ledger.open(directory)).compute_identities([layer]))[1][neuron].tobytes().hex()


@pytest.mark.parametrize(("model_type", "dtype"), [("gpt2", "float32"), ("llama", "bfloat16"), ("phi3", "float16")])
def test_identity_is_sha256_of_the_neurons_stored_slices(tmp_path, model_type, dtype):
    dtype = getattr(torch, dtype)
    ledger.init(tiny.save_checkpoint(tmp_path, model_type, dtype))
    block = create_adapter(load_model(tmp_path)).blocks[2].mlp
    slices = {
        "gpt2": lambda: [block.c_fc.weight[:, 70], block.c_proj.weight[70], block.c_fc.bias[70:71]],
        "llama": lambda: [block.gate_proj.weight[70], block.up_proj.weight[70], block.down_proj.weight[:, 70]],
        "phi3": lambda: [*block.gate_up_proj.weight[[70, 192 + 70]], block.down_proj.weight[:, 70]],
    }[model_type]()
    assert compute_identity(tmp_path, 2, 70) == hashlib.sha256(torch.cat(slices).view(torch.uint8).numpy()).hexdigest()


@pytest.mark.parametrize("model_type", list_model_types(Trait.LLAMA_FFN))
def test_layout_table_agrees_with_transformers(tmp_path, model_type):
    repository = ledger.init(tiny.save_checkpoint(tmp_path, model_type))
    config, tensors = repository.read_file("config.json"), repository.tensors()
    assert find_llama_layouts(config, tensors)
    assert StoredNeurons(repository).layers == find_ffns_by_structure(config, tensors)


def test_llama_with_biases_keeps_them_in_its_identities(tmp_path):
    assert len(StoredNeurons(ledger.init(tiny.save_checkpoint(tmp_path, mlp_bias=True))).get_digests(0)) == 5


def test_llama_is_ablated_and_compared_without_torch(tmp_path):
    repository = ledger.init(tiny.save_checkpoint(tmp_path, dtype=torch.bfloat16))
    script = (
        "import sys, scanner, surgery; surgery.ablate('.', [(1, 3)]); print(scanner.diff('.').changed, *sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.startswith("[(1, 3)]") and "torch" not in output.split()
    assert repository.verify().ok


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "bamba"])
def test_ablation_equals_zeroing_the_activation_and_rolls_back(tmp_path, model_type):
    repository = ledger.init(tiny.save_checkpoint(tmp_path, model_type, torch.bfloat16))
    original, ids = (tmp_path / "model.safetensors").read_bytes(), torch.tensor([[5, 9, 14, 20]])
    model = load_model(tmp_path)
    original_logits = model(ids).logits
    down = create_adapter(model).get_ffn(1).down.module
    down.register_forward_pre_hook(lambda _, x: x[0].index_fill(-1, torch.tensor([3, 100]), 0))

    record = ablate(tmp_path, [(1, 100), (1, 3), (1, 3)])
    assert (record.details, len(record.tensors)) == ({"neurons": {"1": [3, 100]}}, 1)
    assert torch.equal(load_model(tmp_path)(ids).logits, model(ids).logits)
    assert not torch.equal(model(ids).logits, original_logits)
    assert ablate(tmp_path, [(1, 3)]) is None

    repository.rollback()
    assert (tmp_path / "model.safetensors").read_bytes() == original
    assert repository.verify().ok


def test_invalid_index_or_identity_changes_nothing(tmp_path):
    repository = ledger.init(tiny.save_checkpoint(tmp_path))
    for neurons, cause in [
        ([(4, 0)], "no layer 4"),
        ([(0, 192)], "no neuron 192"),
        ([(0, -1)], "-1"),
        ([], "no neurons"),
    ]:
        with pytest.raises(ledger.UsageError, match=cause):
            ablate(tmp_path, neurons)
    with pytest.raises(ledger.SealError, match="1:7"):
        ablate(tmp_path, [Neuron(1, 7, compute_identity(tmp_path, 1, 8))])
    assert repository.head.number == 0
    assert ablate(tmp_path, [Neuron(1, 7, compute_identity(tmp_path, 1, 7))]).number == 1
    assert repository.verify().ok


def test_an_experts_neuron_needs_its_expert_and_has_the_dense_identity_rule(tmp_path):
    repository = ledger.init(tiny.save_checkpoint(tmp_path, "gpt_oss"))
    for neuron, cause in [
        ((0, 0), "LAYER:EXPERT:NEURON"),
        ((0, 4, 0), "no expert 4"),
        ((0, 3, 96), "no neuron 96"),
        ((0, 1.5), "1.5"),
    ]:
        with pytest.raises(ledger.UsageError, match=cause):
            ablate(tmp_path, [neuron])
    experts = tiny.build_model("gpt_oss").model.layers[1].mlp.experts
    inputs, biases = experts.gate_up_proj[2], experts.gate_up_proj_bias[2]
    slices = torch.cat([inputs[:, 14], inputs[:, 15], experts.down_proj[2, 7], biases[14:16]])
    identity = hashlib.sha256(slices.numpy()).hexdigest()
    with pytest.raises(ledger.SealError, match="1:3:7"):
        ablate(tmp_path, [Neuron(1, 7, identity, 3)])
    assert repository.head.number == 0
    assert ablate(tmp_path, [Neuron(1, 7, identity, 2), (1, 0, 5)]).details == {"neurons": {"1:0": [5], "1:2": [7]}}


def test_a_model_without_an_ffn_is_refused(tmp_path):
    ledger.init(tiny.save_checkpoint(tmp_path, "mamba"))
    with pytest.raises(Unsupported, match="Mamba"):
        ablate(tmp_path, [(0, 0)])


def test_neurons_are_parsed_from_text_and_tables(tmp_path):
    path = tmp_path / "neurons.csv"
    path.write_text("Layer;Neuron\n3;17\n4.0;200\n")
    assert read_neurons(path) == parse_neurons("3:17, 4:200") == [Neuron(3, 17), Neuron(4, 200)]
    path.write_text("layer,neuron,expert\n3,17,\n4,200,0\n")
    assert read_neurons(path) == parse_neurons("3:17,4:0:200") == [Neuron(3, 17), Neuron(4, 200, expert=0)]
    path.write_text("layer,neuron\n3,1.200\n")
    with pytest.raises(ledger.UsageError, match="row 2"):
        read_neurons(path)
    with pytest.raises(ledger.UsageError, match="LAYER:NEURON"):
        parse_neurons("3-17")
