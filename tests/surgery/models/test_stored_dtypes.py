"""Every tool gives, on 16-bit weights, what it gives on the same values stored in float32."""

import numpy as np
import pytest
import torch

import ledger
import scanner
import surgery
from tests import tiny
from tests.surgery.editing import bad_edits
from tests.surgery.tracked_models import ADA

WINDOWS = torch.arange(2, 66).view(4, 16)


@pytest.fixture(scope="module")
def tracked_models(tmp_path_factory):
    def open_model(dtype):
        directory = tmp_path_factory.mktemp("model")
        tiny.build_model().bfloat16().to(dtype).save_pretrained(directory)
        tiny.build_tokenizer().save_pretrained(directory)
        return surgery.open(ledger.init(directory).folder)

    return open_model(torch.bfloat16), open_model(torch.float32)


def judge_update(tracked_model):
    meter = bad_edits.get_meter(tracked_model, tokens=1024)
    matrix = meter.baseline.read_matrix(1).float() + torch.linspace(-0.1, 0.1, 192)
    return list(meter.measure_damage({1: matrix}, [ADA]).values())


def train_graft(tracked_model):
    surgery.Graft([1], width=8)(tracked_model)
    surgery.train(tracked_model, surgery.Training(WINDOWS, steps=2))
    opening = surgery.opening(tracked_model.model, WINDOWS)
    tracked_model.rollback(0)
    return opening


TOOLS = {
    "ask": lambda model: list(model.ask(ADA.prompt).encode()),
    "gate": judge_update,
    "scan": lambda model: scanner.scan(model).means,
    "trace": lambda model: scanner.trace(model, ADA.prompt, ADA.subject, samples=1).restored,
    "census": lambda model: [row.share for row in scanner.census(model, WINDOWS).rows],
    "turnover": lambda model: [row.cosine for row in scanner.turnover(model, WINDOWS).rows],
    "metric": lambda model: surgery.Metric.loss(WINDOWS)(model.model),
    "trunk": lambda model: surgery.Trunk(model, 2).states([[2, 3, 4]])[0],
    "parity": lambda model: surgery.check_parity(model, prefixes=[8], bursts=[2]).checks[0].prefix_effect,
    "graft": train_graft,
}


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_computes_in_float32(tracked_models, tool):
    np.testing.assert_allclose(*map(TOOLS[tool], tracked_models), rtol=1e-4, atol=1e-6)
    assert tracked_models[0].model.dtype == torch.bfloat16


def test_training_rounds_once_and_not_at_each_step(tracked_models):
    # One step of this size is under half of the spacing of bfloat16 values near 1.
    training = surgery.Training(WINDOWS, steps=8, learning_rate=1e-3, trainable="model.norm.weight")
    for tracked_model in tracked_models:
        surgery.train(tracked_model, training)
    actual, expected = (each.model.model.norm.weight.clone() for each in tracked_models)
    assert (actual != 1).any() and torch.equal(actual, expected.bfloat16())
    for tracked_model in tracked_models:
        tracked_model.rollback(0)
