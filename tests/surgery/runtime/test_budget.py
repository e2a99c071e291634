"""Staying within the memory budget changes no result."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

import surgery
from surgery.architectures.registry import create_adapter
from surgery.editing import planning
from surgery.editing.optimization.factors import Factors, compute_updated_logits
from surgery.editing.statistics import baseline, moments
from surgery.models.loading import load_model
from surgery.runtime.budget import MemoryBudget, get_packed_size
from surgery.runtime.numerics import kernels
from surgery.runtime.numerics.kernels import Int8Linear
from surgery.runtime.runner import ModelRunner
from tests import tiny
from tests.surgery.tracked_models import ADA, QUICK_OPTIONS, open_trained_model

ROWS = [tuple(range(start, start + 12)) for start in (2, 30, 60)]


def create_runner(directory, model_type, dtype=torch.float32):
    adapter = create_adapter(load_model(tiny.save_checkpoint(directory, model_type, torch.bfloat16)))
    (exact := ModelRunner(adapter, torch.float32)).verify()
    return ModelRunner(adapter, dtype, capabilities=exact.capabilities)


def compute_gradient(runner):
    """The gradient of an update's values, and how many times layer 2 ran."""
    layer, calls = runner.adapter.layers[0], []
    width = layer.ffn.width if layer.ffn else layer.experts.count * layer.experts.width
    values = torch.zeros(64, 1, requires_grad=True)
    with next(runner._model.get_submodule(runner.adapter.layers[2].path).children()).register_forward_pre_hook(
        lambda *_: calls.append(None)
    ):
        logits = compute_updated_logits(runner, {0: Factors(values, torch.ones(width, 1))}, ROWS, [3] * len(ROWS))
        return torch.autograd.grad(logits.logsumexp(-1).sum(), values)[0], len(calls)


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [(name, torch.float32) for name in ("llama", "gpt_oss", "gemma4_text", "qwen3_5_text")]
    + [("llama", torch.bfloat16)],
)
def test_recomputed_layers_give_the_same_gradient(tmp_path, model_type, dtype):
    runner = create_runner(tmp_path, model_type, dtype)
    expected, call_count = compute_gradient(runner)
    runner.budget = replace(runner.budget, total=1)
    actual, recomputed_call_count = compute_gradient(runner)
    assert (call_count, recomputed_call_count) == (1, 2)
    assert (actual - expected).norm() < (1e-5 if dtype == torch.float32 else 0.03) * expected.norm()


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs AVX2")
def test_a_weight_quantised_block_by_block_gives_the_packed_product(monkeypatch):
    monkeypatch.setattr(kernels, "CPU_BLOCK_SIZE", 2048)
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(72, 72, generator=generator).bfloat16(), torch.randn(160, 72, generator=generator)
    packed, unpacked = (Int8Linear(weight, None, torch.float32, pack) for pack in (True, False))
    for backward in (False, True):
        torch.testing.assert_close(unpacked.multiply(x, backward), packed.multiply(x, backward))
    assert not unpacked._operands


def test_only_a_small_model_has_packed_copies():
    with torch.device("meta"):
        small, large = torch.nn.Linear(10_000, 10_000), torch.nn.Linear(20_000, 20_000)
    assert [get_packed_size(*case) > 0 for case in ((small, 1), (small, 4), (large, 1))] == [True, False, False]


@pytest.mark.parametrize("is_cache_writable", [True, False])
def test_an_edit_that_holds_one_layers_matrices_at_a_time_gives_the_same_update(
    tmp_path, monkeypatch, is_cache_writable
):
    options = QUICK_OPTIONS | {
        "method": "descent",
        "steps": 1,
        "layers": [0, 1],
        "gate": surgery.Gate(*[0] * 3, *[99] * 5, *[0] * 3),
    }
    monkeypatch.setattr(planning, "REPAIR_ROUNDS", 0)
    reference, tracked_model = open_trained_model(tmp_path / "reference"), open_trained_model(tmp_path / "model")
    reference.edit(ADA, **options)

    measured_layers, measure = [], moments.compute_key_moments
    monkeypatch.setattr(moments, "compute_key_moments", lambda *args: measured_layers.append(args[2]) or measure(*args))
    monkeypatch.setattr(MemoryBudget, "count_grams", lambda *_: 1)
    monkeypatch.setattr(baseline, "MAX_RESIDENT_WHITENER_BYTES", 0)
    if not is_cache_writable:
        monkeypatch.setattr("ledger.storage.seals.write_file", Mock(side_effect=PermissionError))
    tracked_model.edit(ADA, **options)
    assert measured_layers == [[0], [1]] * (1 if is_cache_writable else 2)
    torch.testing.assert_close(tracked_model.model.state_dict(), reference.model.state_dict())
