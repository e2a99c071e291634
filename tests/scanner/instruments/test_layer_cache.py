from contextlib import nullcontext

import pytest
import torch

import scanner
from surgery import Metric
from surgery.architectures.families import Trait, list_model_types
from surgery.architectures.registry import create_adapter
from surgery.evaluation import metrics
from tests import tiny

WINDOWS = torch.randint(2, 400, (3, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def two_batches(monkeypatch):
    monkeypatch.setattr(metrics, "split_windows", lambda windows: windows.split(2))


def measure_with_and_without_cache(model, **sites):
    """The rows for next-token loss, which may skip layers, and for an equivalent metric that can't."""
    wrapped_loss = Metric("loss", lambda model, data: metrics.compute_window_losses(model, data), WINDOWS, "lower")
    return [scanner.severance(model, metric, **sites).rows for metric in (Metric.loss(WINDOWS), wrapped_loss)]


@pytest.mark.parametrize("model_type", list_model_types(Trait.INDEPENDENT_LAYERS))
def test_skipping_the_lower_layers_changes_no_row(model_type):
    model, calls = tiny.build_model(model_type), []
    adapter = create_adapter(model)
    adapter.get_ffn(0).down.module.register_forward_hook(lambda *_: calls.append(1))
    cached, uncached = measure_with_and_without_cache(
        model, modules=f"{adapter.stack_path}.3.mlp", blocks=f"{adapter.stack_path}.1"
    )
    assert cached == uncached
    assert len(calls) == 2 * (1 + 3)  # 2 batches, in the cached baseline run and in all 3 uncached runs.


@pytest.mark.parametrize("is_severed", [False, True])
def test_an_enclosing_severed_block_still_applies(is_severed):
    model = tiny.build_model()
    with scanner.severed(model, blocks="model.layers.1") if is_severed else nullcontext():
        cached, uncached = measure_with_and_without_cache(model, modules=["model.layers.[02].mlp", "model.norm"])
    assert cached == uncached
