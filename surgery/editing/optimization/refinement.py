"""Repair facts that a rounded update misses, by descent on its values. The readers, and so the rank, stay."""

from collections.abc import Mapping, Sequence
from itertools import batched

import torch
from torch import Tensor

from surgery.data.tokenization import Question
from surgery.editing.optimization.factors import Factors, compute_updated_logits, replace_values, stack_values
from surgery.editing.optimization.optimizer import MARGIN, MOMENTUM
from surgery.runtime.runner import ModelRunner

MAX_STEPS = 40
# For each token that fails, in units of the radius.
RATE = 0.06
BATCH_QUESTIONS = 32


@torch.enable_grad()
def refine_values(
    runner: ModelRunner,
    factors: Mapping[int, Factors],
    transforms: Mapping[int, Tensor],
    expected: Sequence[Question],
    radius: float,
) -> dict[int, Factors]:
    """Factors under which the `expected` answers are the greedy ones.

    `runner` must run without the update. `transforms` whiten each layer's values.
    """
    values, transform = stack_values(factors), torch.stack([transforms[layer] for layer in factors])
    direction = torch.zeros_like(values)
    for _ in range(MAX_STEPS):
        values, failure_count = values.detach().requires_grad_(), 0
        for batch in batched(expected, BATCH_QUESTIONS):
            losses = _compute_hinge_losses(runner, replace_values(factors, values), batch)
            if count := int(losses.count_nonzero()):
                losses.sum().backward()
                failure_count += count
        if values.grad is None:
            break
        gradient = torch.bmm(values.grad, transform.mT)
        direction.lerp_(gradient / (gradient.norm() + 1e-12), 1 - MOMENTUM)
        step = torch.bmm(direction / (direction.norm() + 1e-12), transform)
        values = values - RATE * radius * failure_count**0.5 * step
    return replace_values(factors, values.detach())


def _compute_hinge_losses(runner: ModelRunner, factors: Mapping[int, Factors], batch: Sequence[Question]) -> Tensor:
    """How far each answer token is from leading by the margin."""
    rows, counts = [question.input_tokens for question in batch], [len(question.answer) for question in batch]
    logits = compute_updated_logits(runner, factors, rows, counts)
    labels = torch.tensor([[token] for question in batch for token in question.answer], device=logits.device)
    margins = logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).amax(-1)
    return (MARGIN - margins).relu()
