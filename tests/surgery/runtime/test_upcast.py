"""A model that holds 16-bit weights computes what the same values give in float32."""

import copy
import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from surgery.models.loading import load_model
from surgery.runtime.numerics import kernels
from tests import tiny

TOKENS = torch.arange(2, 26).view(2, 12)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(kernels, "CPU_BLOCK_SIZE", 8000)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny.save_checkpoint(tmp_path_factory.mktemp("llama"), dtype=torch.bfloat16)


def load_stock_model(directory, model_type="llama"):
    return tiny.get_auto_class(model_type).from_pretrained(directory, dtype=torch.float32).requires_grad_(False)


def compute_logits_and_gradient(model):
    """The gradient is at the embeddings' output, so it passes through every frozen matrix."""
    offset = torch.zeros(64, requires_grad=True)
    with model.get_input_embeddings().register_forward_hook(lambda _module, _args, output: output + offset):
        logits = model(TOKENS, use_cache=False).logits
    return logits.detach(), torch.autograd.grad(logits.logsumexp(-1).mean(), offset)[0]


@pytest.mark.parametrize("model_type", tiny.MODEL_TYPES)
def test_bfloat16_weights_give_the_float32_results(tmp_path, model_type):
    model = load_model(tiny.save_checkpoint(tmp_path, model_type, torch.bfloat16))
    stock = load_stock_model(tmp_path, model_type)
    torch.testing.assert_close(
        compute_logits_and_gradient(model), compute_logits_and_gradient(stock), atol=1e-4, rtol=1e-3
    )
    with torch.inference_mode():
        assert torch.equal(*(each.generate(TOKENS[:1], max_new_tokens=2, do_sample=False) for each in (model, stock)))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


def test_each_tensor_keeps_its_own_dtype_whatever_the_config_says(tmp_path):
    path = tiny.save_checkpoint(tmp_path, dtype=torch.bfloat16) / "model.safetensors"
    tensors = load_file(path)
    tensors = {name: value.clone() for name, value in tensors.items()}
    tensors["model.norm.weight"] = torch.linspace(0.5, 1.5, 64)
    tensors["model.layers.1.mlp.up_proj.weight"] = tensors["model.layers.1.mlp.up_proj.weight"].half() * 1.01
    save_file(tensors, path, {"format": "pt"})
    model = load_model(tmp_path)
    torch.testing.assert_close({name: model.get_parameter(name) for name in tensors}, tensors, atol=0, rtol=0)
    torch.testing.assert_close(model(TOKENS).logits, load_stock_model(tmp_path)(TOKENS).logits)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_no_pass_converts_more_than_a_block(tmp_path, model_type):
    model, sizes = load_model(tiny.save_checkpoint(tmp_path, model_type, torch.bfloat16)), []
    multiply = kernels.apply_linear

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "apply_linear", lambda x, weight: sizes.append(weight.numel()) or multiply(x, weight))
        patch.setattr("surgery.runtime.shards.gather_whole", lambda whole: sizes.append(whole.numel()) or whole)
        patch.setattr("surgery.runtime.shards.select_rows", lambda table, indices: table[indices])
        compute_logits_and_gradient(model)
    assert 0 < max(sizes) <= kernels.CPU_BLOCK_SIZE


def test_a_module_called_alone_and_a_copy_compute_in_float32(checkpoint):
    model, expected = load_model(checkpoint), load_stock_model(checkpoint)(TOKENS).logits
    torch.testing.assert_close(model.lm_head(model.model(TOKENS).last_hidden_state), expected)
    duplicate = copy.deepcopy(model)
    model.lm_head.weight.zero_()
    torch.testing.assert_close(duplicate(TOKENS).logits, expected)


def test_an_interrupted_call_leaves_the_parameters_in_place(checkpoint):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = load_model(checkpoint)
    identities = list(map(id, model.parameters()))
    with model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(TOKENS)
    assert list(map(id, model.parameters())) == identities


def test_a_write_during_a_call_is_refused_and_not_lost(checkpoint):
    model = load_model(checkpoint)
    model.lm_head.register_forward_pre_hook(lambda module, _: module.weight.zero_())
    with pytest.raises(RuntimeError, match=r"model\.float"):
        model(TOKENS)


def test_the_weights_are_freed_without_a_garbage_collection(checkpoint):
    gc.disable()
    try:
        weight = weakref.ref(load_model(checkpoint).lm_head.weight)
        assert weight() is None
    finally:
        gc.enable()
