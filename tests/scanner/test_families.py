"""Every tool on every family, in bfloat16, checked against the model's own output."""

import dataclasses

import numpy as np
import pytest
import torch

import ledger
import scanner
import surgery
from tests import tiny
from tests.scanner import planted

MODEL_TYPES = [*tiny.MODEL_TYPES, "llama4_text", "nemotron_h"]
TOKENS = torch.randint(2, 400, (2, 6), generator=torch.Generator().manual_seed(0))
PROBES = [dataclasses.replace(probe, answer="is") for probe in planted.build_probes(8)]


@pytest.fixture(scope="module", params=MODEL_TYPES)
def tracked_model(request, tmp_path_factory):
    directory = tiny.save_checkpoint(tmp_path_factory.mktemp(request.param), request.param, torch.bfloat16)
    return surgery.open(ledger.init(directory).folder)


def test_the_instruments_and_a_trace_run(tracked_model):
    model, layers = tracked_model.model, tracked_model.adapter.layers
    census = scanner.census(model, TOKENS).rows
    assert len(census) >= len(layers) and all(row.share > 0 for row in census)
    assert [row.module for row in scanner.turnover(model, TOKENS).rows] == [layer.path for layer in layers]
    modules = [row.module for row in census[-2:]]
    assert all(row.cost != 0 for row in scanner.severance(model, surgery.Metric.loss(TOKENS), modules).rows)
    with scanner.severed(model, [row.module for row in census]):  # Then no token affects another.
        logits = model(torch.tensor([[5, 9, 14], [7, 3, 14]]), use_cache=False).logits[:, -1]
    torch.testing.assert_close(logits[0], logits[1])
    if expert_count := sum(layer.experts.count for layer in layers if layer.experts):
        assert len(scanner.experts(model, TOKENS).rows) == expert_count

    trace = scanner.trace(tracked_model, "Paris is in", "Paris", samples=1)
    assert trace.restored[-1, -1] == pytest.approx(trace.clean, rel=1e-3)
    assert trace.corrupted != trace.clean


def test_attribution_is_the_derivative_along_the_weights_that_ablation_zeroes(tracked_model):
    if tracked_model.adapter.config.model_type == "mamba":
        with pytest.raises(surgery.Unsupported, match="feed-forward"):
            scanner.scan(tracked_model, PROBES)
        return
    catalog, folder = scanner.scan(tracked_model, PROBES), tracked_model.ledger.folder
    candidates = np.flatnonzero(catalog.expert >= 0 if catalog.expert.max() >= 0 else catalog.layer == 1)
    index = candidates[np.abs(catalog.attribution[0, candidates]).argmax(keepdims=True)]
    stock_class = type(tracked_model.model)
    model = stock_class.from_pretrained(folder, dtype=torch.float32)
    surgery.ablate(folder, catalog.places(index))
    assert scanner.diff(folder).changed == catalog.places(index)
    ablated = stock_class.from_pretrained(folder, dtype=torch.float32)

    prompts = [probe.prompt for probe in PROBES if probe.label == catalog.classes[0]]
    batch = tracked_model.tokenizer(prompts, padding=True, return_tensors="pt")
    logits = model(batch.input_ids, use_cache=False).logits[range(len(prompts)), batch.attention_mask.sum(1) - 1]
    logits.log_softmax(-1)[:, tracked_model.tokenizer(" is").input_ids[0]].mean().backward()
    pairs = zip(model.parameters(), ablated.parameters(), strict=True)
    expected = sum((old.grad * (old - new).detach()).sum() for old, new in pairs if old.grad is not None)
    assert catalog.attribution[0, index[0]] == pytest.approx(float(expected), rel=1e-2)
