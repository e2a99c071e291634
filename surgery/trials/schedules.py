"""Interventions during training. Each phase of a step accepts one type of move."""

from dataclasses import asdict, dataclass
from math import isfinite
from typing import ClassVar

from ledger import Json, UsageError


@dataclass(frozen=True)
class SetLossScale:
    """From this step on, multiply the loss term `term` by `scale`."""

    term: str
    scale: float


@dataclass(frozen=True)
class ScaleGradients:
    """In this step, multiply the gradients of the parameters that match a pattern."""

    parameters: str
    scale: float


@dataclass(frozen=True)
class SetLearningRate:
    """From the next step on, use the learning rate `rate`."""

    rate: float


@dataclass(frozen=True)
class _Phase:
    """Raises `TypeError` for a move of another type, and `UsageError` for a negative or non-finite number."""

    step: int
    """Counted from 0."""
    move: SetLossScale | ScaleGradients | SetLearningRate
    move_type: ClassVar[type]

    def __post_init__(self) -> None:
        if type(self.move) is not self.move_type:
            raise TypeError(f"the only move in {type(self).__name__} is {self.move_type.__name__}, not {self.move!r}")
        value = self.move.rate if isinstance(self.move, SetLearningRate) else self.move.scale
        if type(self.step) is not int or self.step < 0 or not (isfinite(value) and value >= 0):
            raise UsageError(f"{self} needs an integer step >= 0 and a finite value >= 0")


@dataclass(frozen=True)
class BeforeLoss(_Phase):
    """Apply `move` before the loss of `step` is computed."""

    move: SetLossScale
    move_type = SetLossScale


@dataclass(frozen=True)
class AfterBackward(_Phase):
    """Apply `move` between the backward pass of `step` and the optimizer's update."""

    move: ScaleGradients
    move_type = ScaleGradients


@dataclass(frozen=True)
class AfterStep(_Phase):
    """Apply `move` after the optimizer's update of `step`."""

    move: SetLearningRate
    move_type = SetLearningRate


Phase = BeforeLoss | AfterBackward | AfterStep


@dataclass(frozen=True, init=False)
class Schedule:
    """An intervention that applies moves during training. Raises `TypeError` for an argument that isn't a phase."""

    phases: tuple[Phase, ...]

    def __init__(self, *phases: Phase) -> None:
        if not all(isinstance(phase, Phase) for phase in phases):
            raise TypeError("a schedule holds only BeforeLoss, AfterBackward and AfterStep")
        object.__setattr__(self, "phases", phases)

    def select_moves[T](self, step: int, move_type: type[T]) -> list[T]:
        return [phase.move for phase in self.phases if phase.step == step and isinstance(phase.move, move_type)]

    def describe(self) -> Json:
        return {"schedule": [{"phase": type(phase).__name__} | asdict(phase) for phase in self.phases]}
