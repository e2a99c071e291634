"""The ledger with torch's tensors and transformers' loader."""

import itertools
import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import ledger
from tests import tiny
from tests.ledger.crashes import Scenario, kill_at_step
from tests.ledger.helpers import increment_tensors


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float32"])
@pytest.mark.parametrize("shape", [(2, 3), (), (0, 3)])
def test_read_returns_a_torch_tensor_of_the_stored_dtype(repository, dtype, shape):
    expected = torch.full(shape, 1.5).to(getattr(torch, dtype))
    with repository.change("put") as change:
        change.put("new", expected)
    actual = repository.read("new", framework=torch)
    assert actual.dtype == expected.dtype and torch.equal(actual.float(), expected.float())


def test_torch_tensors_are_stored_as_their_values(repository):
    values = torch.randn(48, 32, requires_grad=True).T
    with repository.change("from torch") as change:
        change.write("a", values)
        change.put("half", values.bfloat16()[:, 3])
        change.put("scalar", torch.tensor(7))
        change.put("empty", torch.zeros(0, 4))
    assert np.array_equal(repository.read("a"), values.detach().numpy())
    assert np.array_equal(repository.read("half").astype("f4"), values.bfloat16()[:, 3].float().detach().numpy())
    assert repository.read("scalar") == 7 and repository.read("empty").shape == (0, 4)
    assert repository.verify(deep=True).ok


def test_tied_head_stays_absent_and_digests_are_of_the_stored_bytes(tmp_path):
    tiny.save_checkpoint(tmp_path / "model", "llama", dtype=torch.bfloat16, tie_word_embeddings=True)
    config = tmp_path / "model" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "float32"}))
    repository = ledger.init(tmp_path / "model")
    with repository.change("x") as change:
        change.write(name := "model.embed_tokens.weight", np.zeros_like(change.read(name)))
    model = AutoModelForCausalLM.from_pretrained(repository.folder)
    assert "lm_head.weight" not in repository.tensors() and not model.lm_head.weight.any()
    assert {tensor.dtype for tensor in repository.tensors().values()} == {"BF16"} and repository.verify().ok


def test_model_loaded_here_does_not_change(tmp_path):
    tiny.save_checkpoint(tmp_path / "model", "llama")
    repository, name = ledger.init(tmp_path / "model"), "model.layers.0.mlp.down_proj.weight"
    model = AutoModelForCausalLM.from_pretrained(repository.folder)
    before = model.get_parameter(name).detach().clone()
    increment_tensors(repository, name)
    assert model.get_parameter(name).equal(before)
    assert AutoModelForCausalLM.from_pretrained(repository.folder).get_parameter(name).equal(before + 1)
    assert repository.verify().ok


def test_transformers_never_loads_a_mixture(tmp_path):
    def loader(directory):
        return {
            name: values.numpy().copy()
            for name, values in AutoModelForCausalLM.from_pretrained(directory).state_dict().items()
        }

    tiny.save_checkpoint(tmp_path / "model", "llama", shard="40KB")
    repository = ledger.init(tmp_path / "model")
    names = list({tensor.file: name for name, tensor in repository.tensors().items()}.values())[:2]
    scenario = Scenario(repository, lambda repository: increment_tensors(repository, *names), loader)
    assert len(names) == 2
    for step_index in itertools.count():
        scenario.reset()
        if not kill_at_step(step_index, scenario.action):
            break
        scenario.check_loader()
