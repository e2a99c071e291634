"""The shared descent's loss and readers, held equal to textbook versions on stock forward passes."""

import numpy as np
import pytest
import torch
from torch.nn.functional import softplus

from surgery.architectures.registry import create_adapter
from surgery.editing.examples.example import Example, Kind
from surgery.editing.optimization import descent, readers
from surgery.editing.optimization.factors import Factors, stack_values
from surgery.editing.optimization.readers import ReaderKind
from surgery.runtime.runner import ModelRunner
from tests import tiny
from tests.surgery.editing.test_maths import compute_reference_keys, run_reference

TARGET = 70
ANSWER = Example(Kind.PARAPHRASE, 0, (5, 6, 7, 8, 9, TARGET), (1,), 4, (8, 9, TARGET, 71), lead_in_length=2)
RELATED = Example(Kind.RELATED, 0, (5, 20, 21, 22, 23), (), 2)
NEIGHBOUR = Example(Kind.NEIGHBOUR_SLOT, 0, (5, 30, 7, 8), (1,), 1)
EXAMPLES = [ANSWER, RELATED, NEIGHBOUR]


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_the_loss_has_the_gradient_of_a_full_forward(model_type, monkeypatch):
    model, generator = tiny.build_model(model_type), torch.Generator().manual_seed(0)
    runner = ModelRunner(create_adapter(model), torch.float32)
    monkeypatch.setattr(readers, "REFERENCE_TOKENS", model.config.vocab_size)
    monkeypatch.setattr(descent, "MIN_PROBABILITY", 0)
    references = readers.measure_examples(runner, EXAMPLES, {}).references
    values = (0.3 * torch.randn(64, 2, generator=generator)).requires_grad_()
    factors = {1: Factors(values, 0.3 * torch.randn(runner.adapter.get_ffn(1).width, 2, generator=generator))}
    hooks = {1: lambda keys, output: output + keys @ factors[1].readers @ values.T}

    answer = run_reference(model, ANSWER.inputs, hooks)[-4:].log_softmax(-1)[range(4), ANSWER.labels]
    log_odds = answer - torch.log1p(-answer.exp())
    expected = (
        descent.LEAD_IN_WEIGHT * softplus(-log_odds[:2]).sum() + softplus(descent.LABEL_MARGIN - log_odds[2:]).sum()
    )
    for example in (RELATED, NEIGHBOUR):
        before, after = (
            run_reference(model, example.inputs, h)[-example.output_count :].log_softmax(-1) for h in ({}, hooks)
        )
        expected = expected - descent.DIVERGENCE_WEIGHT * (before.exp() * after).sum()
        expected = expected + softplus(after[:, TARGET] + descent.SUPPRESSION_MARGIN).sum()

    actual = descent.ExampleLoss(runner, EXAMPLES, references, [TARGET])(factors, EXAMPLES)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    gradient, expected_gradient = (torch.autograd.grad(loss, values)[0] for loss in (actual, expected))
    assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


def test_readers_solve_the_weighted_ridge_system(monkeypatch):
    monkeypatch.setattr(readers, "BATCH_NODES", 5)
    model, whitener = tiny.build_model("llama"), torch.linspace(5, 30, 192).diag()
    actual = readers.measure_examples(ModelRunner(create_adapter(model), torch.float32), EXAMPLES, {2: whitener})
    assert actual.reader_kinds == [ReaderKind.SUBJECT, ReaderKind.ANSWER, ReaderKind.CONTINUATION]

    answer, related, neighbour = (compute_reference_keys(model, example.inputs, 2) for example in EXAMPLES)
    own, confusable, other = answer[[1, 4, 5]], neighbour[[1, 3]], torch.cat([related[1:], neighbour[[2]]])
    system = readers.RIDGE * 192 * torch.linalg.inv(whitener.T @ whitener) + own.T @ own
    system += readers.CONFUSABLE_WEIGHT * confusable.T @ confusable + readers.OTHER_WEIGHT * other.T @ other
    expected = torch.linalg.solve(system, own.T)
    expected /= (expected * own.T).sum(0).sqrt()
    np.testing.assert_allclose(actual.readers[2], expected, atol=1e-3 * float(expected.abs().max()))


def test_batches_sum_to_the_gradient_of_the_whole_step(monkeypatch):
    runner = ModelRunner(create_adapter(tiny.build_model("llama")), torch.float32)
    measurement = readers.measure_examples(runner, EXAMPLES, {1: 20 * torch.eye(192)})
    factors = {1: Factors(torch.full((64, 3), 0.1), measurement.readers[1])}
    arguments = (
        runner,
        descent.ExampleLoss(runner, EXAMPLES, measurement.references, [TARGET]),
        factors,
        stack_values(factors),
        EXAMPLES,
    )
    whole = descent._compute_gradient(*arguments)
    monkeypatch.setitem(descent.BATCH_EXAMPLES, "cpu", 1)
    assert whole.norm() > 0
    torch.testing.assert_close(descent._compute_gradient(*arguments), whole, rtol=1e-3, atol=1e-5)
