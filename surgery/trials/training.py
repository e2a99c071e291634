"""The training configuration that a trial's arms share, and its training loop."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ledger import Json, Mismatch, Record, Refused, UsageError, track_progress
from surgery.data.datasets import Examples, count_examples, select_examples
from surgery.evaluation.metrics import compute_token_losses
from surgery.models.graft_modules import Router
from surgery.models.versioned import VersionedModel
from surgery.runtime.acceleration import use_fast_kernels
from surgery.runtime.modes import use_mode, use_seed
from surgery.runtime.numerics.upcast import has_float32_calls
from surgery.trials.schedules import ScaleGradients, Schedule, SetLearningRate, SetLossScale


def compute_next_token_loss(model: Any, tokens: Tensor) -> Tensor:
    return compute_token_losses(model, tokens).mean()


@dataclass(frozen=True)
class Training:
    """AdamW on batches drawn from `data` in a seeded order, epoch after epoch.

    Raises:
        UsageError: `data` is empty, or a number is out of range.
    """

    data: Examples = field(repr=False)
    steps: int = 80
    batch: int = 2
    learning_rate: float = 0.02
    weight_decay: float = 0.0
    trainable: Sequence[str] | None = None
    """Patterns for the names of parameters, such as `grafts.*.body.write.*`. By default, the routers."""
    loss: Callable[[Any, Any], Tensor | Mapping[str, Tensor]] = compute_next_token_loss
    """From the model and a batch: a scalar, whose term is called `loss`, or named terms that are summed."""

    def __post_init__(self) -> None:
        if isinstance(self.trainable, str):
            object.__setattr__(self, "trainable", (self.trainable,))
        for name, count in (("steps", self.steps), ("batch", self.batch), ("data's length", count_examples(self.data))):
            if not (type(count) is int and count > 0):
                raise UsageError(f"{name} must be a positive integer, not {count!r}")
        if not 0 < self.learning_rate < math.inf:
            raise UsageError(f"learning_rate must be finite and positive, not {self.learning_rate}")
        if not 0 <= self.weight_decay < math.inf:
            raise UsageError(f"weight_decay must be finite and not negative, not {self.weight_decay}")

    def describe(self) -> Json:
        """The public details of a record or declaration."""
        numbers = {name: getattr(self, name) for name in ("steps", "batch", "learning_rate", "weight_decay")}
        trainable = None if self.trainable is None else list(self.trainable)
        return numbers | {"optimiser": "AdamW", "examples": count_examples(self.data), "trainable": trainable}

    def matches_pattern(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.trainable or ())

    def select_parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """The parameters to train, by name."""
        if self.trainable is not None:
            return {name: parameter for name, parameter in model.named_parameters() if self.matches_pattern(name)}
        router_ids = {id(p) for module in model.modules() if isinstance(module, Router) for p in module.parameters()}
        return {name: parameter for name, parameter in model.named_parameters() if id(parameter) in router_ids}

    def require_matches(self, trained_names: Sequence[str]) -> None:
        """Raise `UsageError` if a pattern matches none of `trained_names`."""
        for pattern in self.trainable or ("*",):
            if not any(fnmatchcase(name, pattern) for name in trained_names):
                raise UsageError(f"no parameter to train matches {pattern}" if self.trainable else "there is no router")

    def iterate_batches(self, cursor: int, seed: int) -> Iterator[Any]:
        """Each step's batch, starting at offset `cursor` in the order that `seed` gives."""
        size = count_examples(self.data)
        epochs = (np.random.default_rng([seed, epoch]).permutation(size) for epoch in itertools.count(cursor // size))
        order = map(int, itertools.islice(itertools.chain.from_iterable(epochs), cursor % size, None))
        return (select_examples(self.data, list(itertools.islice(order, self.batch))) for _ in range(self.steps))


def train(model: VersionedModel, training: Training, *, cursor: int = 0, seed: int = 0) -> Record | None:
    """Train the parameters that `training` selects, and commit them. After an error the model is as it was.

    Args:
        model: A model from `surgery.open`, or a `Specimen`.
        training: The data, the optimizer's settings and the loss.
        cursor: The offset, in examples, into the shuffled data.
        seed: Seeds the order of the data and the global generators.

    Returns:
        The new record, or None if no stored value changed.

    Raises:
        UsageError: A pattern matches no parameter, or the loss depends on none that is trained.
        UncommittedChanges: The model has changes in memory.
        Mismatch: A frozen parameter changed, or the loss function seeded torch.
        Refused: The loss or a trained weight isn't finite.
    """
    model.require_writable()
    model.require_committed()
    training.require_matches(list(training.select_parameters(model.model)))
    try:
        return train_and_commit(model, training, cursor, seed, Schedule(), f"train for {training.steps:,} steps")
    except BaseException:
        model.load(model.record)
        raise


def train_and_commit(
    versioned_model: VersionedModel, training: Training, cursor: int, seed: int, schedule: Schedule, message: str
) -> Record | None:
    model = versioned_model.model
    if not (parameters := training.select_parameters(model)):
        return None
    optimizer = torch.optim.AdamW(parameters.values(), training.learning_rate, weight_decay=training.weight_decay)
    scales: dict[str, float] = {}
    with (
        use_seed(seed),
        _use_float32_values(parameters.values() if has_float32_calls(model) else ()),
        _track_gradients(model, parameters),
        use_mode(model, training=versioned_model.trains_in_training_mode),
        use_fast_kernels(model, pack=True),
        torch.enable_grad(),
        track_progress("Training", training.steps, "step") as advance,
    ):
        _freeze_running_statistics(model, training, parameters)
        for step, batch in enumerate(training.iterate_batches(cursor, seed)):
            scales |= {move.term: move.scale for move in schedule.select_moves(step, SetLossScale)}
            _sum_loss_terms(training.loss(model, batch), scales, step).backward()
            for scaling in schedule.select_moves(step, ScaleGradients):
                _scale_gradients(parameters, scaling)
            optimizer.step()
            optimizer.zero_grad()
            for move in schedule.select_moves(step, SetLearningRate):
                optimizer.param_groups[0]["lr"] = move.rate
            advance(1)
    if not all(parameter.isfinite().all() for parameter in parameters.values()):
        raise Refused("training left weights that aren't finite")
    changes = versioned_model.find_changes()
    frozen_addresses = {p.data_ptr() for p in model.parameters()} - {p.data_ptr() for p in parameters.values()}
    for name, (_, current) in changes.items():
        if current is not None and current.data_ptr() in frozen_addresses:
            raise Mismatch("training", f"the frozen parameter {name} changed during training")
    details = {"training": training.describe(), "cursor": cursor, "seed": seed} | schedule.describe()
    return versioned_model.commit_changes(changes, message, "train", details)


@contextmanager
def _use_float32_values(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Hold `parameters` in float32, since most steps would round away in 16 bits, and round them once on exit."""
    originals = [(parameter, parameter.data) for parameter in parameters if parameter.dtype.itemsize < 4]
    try:
        for parameter, original in originals:
            parameter.data = original.float()
        yield
    finally:
        for parameter, original in originals:
            parameter.data = original.copy_(parameter.data)


@contextmanager
def _track_gradients(model: nn.Module, parameters: Mapping[str, nn.Parameter]) -> Iterator[None]:
    """Track the gradients of `parameters` and of no others."""
    previous_flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in parameters).grad = None
        yield
    finally:
        for parameter, flag in previous_flags:
            parameter.requires_grad_(flag).grad = None


def _freeze_running_statistics(model: nn.Module, training: Training, parameters: Mapping[str, nn.Parameter]) -> None:
    """A batch norm updates with no gradient, so one that isn't selected would adapt in only the arms that train."""
    for path, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            buffer_matches = any(training.matches_pattern(name) for name, _ in module.named_buffers(path))
            module.training &= buffer_matches or any(name in parameters for name, _ in module.named_parameters(path))


def _sum_loss_terms(loss: Tensor | Mapping[str, Tensor], scales: Mapping[str, float], step: int) -> Tensor:
    terms = loss if isinstance(loss, Mapping) else {"loss": loss}
    if unknown := scales.keys() - terms.keys():
        raise UsageError(f"the loss has no term {min(unknown)}: it has {', '.join(terms)}")
    total = torch.stack([term * scales.get(name, 1.0) for name, term in terms.items()]).sum()
    if not total.isfinite():
        raise Refused(f"the loss isn't finite at step {step}")
    if not total.requires_grad:
        raise UsageError("the loss doesn't depend on any parameter that is trained")
    return total


def _scale_gradients(parameters: Mapping[str, nn.Parameter], move: ScaleGradients) -> None:
    if not (matches := [parameter for name, parameter in parameters.items() if fnmatchcase(name, move.parameters)]):
        raise UsageError(f"no parameter that is trained matches {move.parameters}")
    for parameter in matches:
        if parameter.grad is not None:
            parameter.grad *= move.scale
