"""Routed experts: their slices in memory and in the checkpoint, and hooks on their activations."""

import copy
import functools

import pytest
import torch
from safetensors.torch import load_file

import ledger
from surgery import Unsupported
from surgery.architectures.construction import build_meta_model
from surgery.architectures.experts import RoutedExperts
from surgery.architectures.registry import create_adapter
from tests import tiny

TOKENS = torch.tensor([[5, 9, 14, 20, 7], [8, 3, 99, 41, 60]])
WITH_SHARED_EXPERT = {"deepseek_v3", "qwen3_next", "llama4_text", "nemotron_h", "qwen3_5_moe"}
LAYER = 3


@pytest.fixture(scope="module", params=[*tiny.EXPERT_TYPES, "lfm2_moe", "llama4_text", "nemotron_h", "qwen3_5_moe"])
def adapter(request):
    model = tiny.build_model(request.param)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    return create_adapter(model)


def test_the_router_and_the_shared_expert_are_found(adapter):
    experts, has_shared_expert = adapter.get_experts(LAYER), adapter.model.config.model_type in WITH_SHARED_EXPERT
    assert experts.count == 4 and experts.router_path.endswith(("gate", "router"))
    assert (adapter.layers[LAYER].ffn is not None) == has_shared_expert
    assert not has_shared_expert or "shared" in adapter.get_ffn(LAYER).path


def test_stored_slices_equal_the_parameters(adapter, tmp_path):
    adapter.model.save_pretrained(tmp_path)
    stored, experts = load_file(tmp_path / "model.safetensors"), adapter.get_experts(LAYER)
    meta_adapter = create_adapter(build_meta_model((tmp_path / "config.json").read_bytes()))
    for expert, slices in enumerate(meta_adapter.get_stored_experts(LAYER, ledger.Donor(tmp_path).tensor_specs)):
        assert slices.down.select(stored[slices.down.name]).shape == (64, experts.width)
        for stored_part, part in zip(slices, experts.get_slices(expert), strict=True):
            assert (stored_part is None) == (part is None)
            assert not part or torch.equal(stored_part.select(stored[stored_part.name]), experts.get_values(part))


def test_hooks_observe_every_route_and_keep_the_logits(adapter):
    experts, expected, routes = adapter.get_experts(LAYER), adapter.model(TOKENS).logits, []
    with experts.register_output_hook(lambda route, keys, output: routes.append(route)):
        torch.testing.assert_close(adapter.model(TOKENS).logits, expected, atol=1e-4, rtol=0)
    assert torch.cat([route.token_indices for route in routes]).bincount().tolist() == [2] * TOKENS.numel()
    assert torch.equal(adapter.model(TOKENS).logits, expected)


def test_hooks_compose_and_match_the_same_change_to_the_weights(adapter):
    experts, reference = adapter.get_experts(LAYER), copy.deepcopy(adapter.model)
    update, mask = torch.ones(64, experts.width).tril() / 50, torch.arange(experts.width) % 3 > 0
    for expert in (1, 2):
        experts.bind(reference).get_values(experts.get_slices(expert).down).add_(update).mul_(mask)
    with (
        experts.register_keys_hook(lambda route, keys: keys * mask if route.expert in (1, 2) else None),
        experts.register_output_hook(
            lambda route, keys, out: out + keys @ update.T if route.expert in (1, 2) else None
        ),
    ):
        logits = adapter.model(TOKENS).logits
    torch.testing.assert_close(logits, reference(TOKENS).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(logits, adapter.model(TOKENS).logits, atol=1e-3)


def test_gradients_pass_through_hooked_experts():
    adapter = create_adapter(tiny.build_model("gpt_oss"))
    embeddings = adapter.model.get_input_embeddings()(TOKENS).requires_grad_()
    run = functools.partial(adapter.model, inputs_embeds=embeddings)
    expected = torch.autograd.grad(run().logits.square().mean(), embeddings)
    with adapter.get_experts(1).register_keys_hook(lambda route, keys: None):
        torch.testing.assert_close(torch.autograd.grad(run().logits.square().mean(), embeddings), expected)


def test_a_wrong_layout_is_refused(monkeypatch):
    adapter = create_adapter(tiny.build_model("gpt_oss"))
    get_slices = RoutedExperts.get_slices

    def get_concatenated_slices(self, expert):
        slices = get_slices(self, expert)
        return slices._replace(gate=slices.gate._replace(rows=slice(96)), up=slices.up._replace(rows=slice(96, None)))

    monkeypatch.setattr(RoutedExperts, "get_slices", get_concatenated_slices)
    with pytest.raises(Unsupported, match=r"layers\.1\.mlp\.experts"):
        adapter.get_experts(1)


def test_experts_that_compute_something_else_are_refused(monkeypatch):
    adapter = create_adapter(tiny.build_model("mixtral"))
    experts_class = type(adapter.layers[1].experts.module)
    forward = experts_class.forward
    monkeypatch.setattr(experts_class, "forward", lambda *args: 2 * forward(*args))
    with pytest.raises(Unsupported, match=r"layers\.1\.mlp\.experts"):
        adapter.get_experts(1)
