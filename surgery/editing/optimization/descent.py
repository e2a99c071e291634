"""Gradient descent on an update's values, through the whole model with the update in it."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from ledger import track_progress
from surgery.editing.examples.example import Example, Kind
from surgery.editing.optimization.factors import Factors, compute_updated_logits, replace_values, stack_values
from surgery.editing.optimization.optimizer import BoundedAdam, get_learning_rate
from surgery.runtime import threads
from surgery.runtime.budget import release_free_memory
from surgery.runtime.runner import ModelRunner

# Examples of each kind in a step, for each fact.
STEP_RATES = {
    Kind.REQUIRED: 0.5,
    Kind.PARAPHRASE: 0.6,
    Kind.STATEMENT: 0.5,
    Kind.ASSOCIATION: 0.25,
    Kind.PRESERVED: 0.5,
    Kind.RELATED: 0.8,
    Kind.RELATED_SLOT: 1.0,
    Kind.SWAPPED_SLOT: 0.55,
    Kind.NEIGHBOUR: 0.2,
    Kind.NEIGHBOUR_SLOT: 1.1,
    Kind.REFERENCE: 0.25,
}
# Until the values have grown, nothing else is disturbed.
WARMUP_STEPS = 3
DIVERGENCE_WEIGHT, LEAD_IN_WEIGHT, ASSOCIATION_WEIGHT = 1.1, 0.4, 0.15
# In nats: how far a label should lead, and how improbable the target should be where it doesn't belong.
LABEL_MARGIN, SUPPRESSION_MARGIN = 2.0, 3.0
# Every token of a fact's own reply should lead by enough to survive inference in 16 bits, or quantisation.
REQUIRED_MARGIN = 4.0
REFERENCE_TOKENS = 16
# The softmax is restricted to the examples' tokens and those that are at least this likely at some position.
MIN_PROBABILITY = 0.003
BATCH_EXAMPLES = {"cpu": 28, "cuda": 256}


class Reference(NamedTuple):
    """The likeliest predictions before the edit, both [positions, REFERENCE_TOKENS]."""

    probabilities: Tensor
    tokens: Tensor


class ExampleLoss:
    """The loss of any subset of `examples`. `target_tokens` has, for each fact, a token that identifies its target."""

    def __init__(
        self,
        runner: ModelRunner,
        examples: Sequence[Example],
        references: Mapping[Example, Reference],
        target_tokens: Sequence[int],
    ) -> None:
        self._runner, self._references, self._target_tokens = runner, references, target_tokens
        tokens = {token for example in examples for token in example.inputs + example.labels}
        likely = [reference.tokens[reference.probabilities > MIN_PROBABILITY] for reference in references.values()]
        vocabulary = torch.cat([torch.tensor([*tokens, *target_tokens], device=runner.device), *likely]).unique()
        self._head = runner.restrict_head(vocabulary)
        self._columns = torch.full((runner.adapter.config.vocab_size,), -1, device=runner.device)
        self._columns[vocabulary] = torch.arange(len(vocabulary), device=runner.device)

    def __call__(self, factors: Mapping[int, Factors], examples: Sequence[Example]) -> Tensor:
        labelled, unlabelled = ([e for e in examples if bool(e.labels) == has_labels] for has_labels in (True, False))
        rows, counts = zip(*((example.inputs, example.output_count) for example in labelled + unlabelled), strict=True)
        logits = compute_updated_logits(self._runner, factors, rows, counts, self._head)
        label_count = sum(counts[: len(labelled)])
        loss = self._compute_label_loss(labelled, logits[:label_count])
        return loss + self._compute_divergence(unlabelled, logits[label_count:]) if unlabelled else loss

    def _compute_label_loss(self, examples: Sequence[Example], logits: Tensor) -> Tensor:
        columns = self._columns[[label for example in examples for label in example.labels]][:, None]
        log_odds = logits.gather(1, columns)[:, 0] - logits.scatter(1, columns, -torch.inf).logsumexp(-1)
        rows = [_weigh_label(example, index) for example in examples for index in range(example.output_count)]
        weights, margins = torch.tensor(rows, device=logits.device).view(-1, 2).T
        loss: Tensor = (weights * softplus(margins - log_odds)).sum()
        return loss

    def _compute_divergence(self, examples: Sequence[Example], logits: Tensor) -> Tensor:
        log_probabilities = logits.log_softmax(-1)
        probabilities, tokens = map(torch.cat, zip(*(self._references[example] for example in examples), strict=True))
        columns = self._columns[tokens]
        probabilities = torch.nn.functional.normalize(probabilities * (columns >= 0), p=1)
        cross_entropy = -(probabilities * log_probabilities.gather(1, columns.clamp(min=0))).sum()

        targets = [self._target_tokens[example.fact_index] for example in examples for _ in range(example.output_count)]
        target_tokens = torch.tensor(targets, device=logits.device)[:, None]
        # Where the model said the target before, it may go on saying it.
        is_suppressed = (probabilities * (tokens == target_tokens)).sum(1) < math.exp(-SUPPRESSION_MARGIN)
        is_suppressed &= torch.tensor(
            [e.fact_index >= 0 for e in examples for _ in range(e.output_count)], device=logits.device
        )
        suppression = softplus(log_probabilities.gather(1, self._columns[target_tokens])[:, 0] + SUPPRESSION_MARGIN)
        loss: Tensor = DIVERGENCE_WEIGHT * cross_entropy + (suppression * is_suppressed).sum()
        return loss


def _weigh_label(example: Example, index: int) -> tuple[float, float]:
    """The weight and the margin of one label."""
    if example.kind is Kind.REQUIRED:
        return 1.0, REQUIRED_MARGIN
    if index < example.lead_in_length:
        return LEAD_IN_WEIGHT if example.kind is Kind.PARAPHRASE else 1.0, 0.0
    return (ASSOCIATION_WEIGHT, 0.0) if example.kind is Kind.ASSOCIATION and index == 0 else (1.0, LABEL_MARGIN)


def optimize_values(
    runner: ModelRunner,
    loss: ExampleLoss,
    examples: Sequence[Example],
    factors: Mapping[int, Factors],
    optimizer: BoundedAdam,
    step_count: int,
    seed: int,
) -> dict[int, Factors]:
    """`factors` with what `optimizer` finds added to their values. `runner` must run without the update."""
    initial_values = stack_values(factors)
    with track_progress("Optimising values", step_count) as advance:
        for step, step_examples in enumerate(islice(_schedule_examples(examples, random.Random(seed)), step_count)):
            gradient = _compute_gradient(runner, loss, factors, initial_values + optimizer.values, step_examples)
            optimizer.step(gradient, get_learning_rate(step, step_count))
            advance(1)
    release_free_memory()
    return replace_values(factors, initial_values + optimizer.values)


def _schedule_examples(examples: Sequence[Example], rng: random.Random) -> Iterator[list[Example]]:
    """The examples of each step. Each pool is drawn in a random order, at its kind's rate."""
    pools: dict[tuple[int, Kind], list[Example]] = defaultdict(list)
    for example in examples:
        pools[example.fact_index, example.kind].append(example)
    fact_count = max(fact_index for fact_index, _ in pools) + 1
    streams = []
    for (fact_index, kind), pool in sorted(pools.items(), key=lambda item: item[0][0]):
        scale = len(pool) / 2 if kind is Kind.REQUIRED else max(4, fact_count) if fact_index < 0 else 1
        streams.append(
            (cycle(rng.sample(pool, len(pool))), STEP_RATES[kind] * scale, rng.random(), bool(pool[0].labels))
        )
    for step in range(2**31):
        step_examples: list[Example] = []
        for stream, rate, phase, has_labels in streams:
            if has_labels or step >= WARMUP_STEPS:
                step_examples += islice(stream, math.ceil(rate * (step + 1) + phase) - math.ceil(rate * step + phase))
        yield list(dict.fromkeys(step_examples))


def _compute_gradient(
    runner: ModelRunner, loss: ExampleLoss, factors: Mapping[int, Factors], values: Tensor, examples: Sequence[Example]
) -> Tensor:
    """The gradient, summed over batches in a fixed order."""
    batch_size = BATCH_EXAMPLES.get(runner.device.type, BATCH_EXAMPLES["cpu"])
    batch_count = (
        1
        if len(examples) <= batch_size // 2
        else threads.MAX_WORKERS * -(-len(examples) // (threads.MAX_WORKERS * batch_size))
    )
    bounds = np.linspace(0, len(examples), batch_count + 1).round().astype(int).tolist()
    batches = [examples[start:end] for start, end in pairwise(bounds) if end > start]
    gradients: dict[int, Tensor] = {}

    @torch.enable_grad()
    def differentiate(index: int) -> Iterator[None]:
        leaf = values.detach().requires_grad_()
        gradients[index] = torch.autograd.grad(loss(replace_values(factors, leaf), batches[index]), leaf)[0]
        yield

    threads.run_in_threads(differentiate, range(len(batches)), runner.device)
    return sum((gradients[index] for index in range(len(batches))), torch.zeros_like(values))
