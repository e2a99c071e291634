"""A trial's arms, and the conditions that they must share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from ledger import ArmKind, Json, Ledger, Revision, UsageError
from surgery.data.digests import compute_digest
from surgery.trials.schedules import Schedule
from surgery.trials.training import Training

Intervention = Callable[[Any], object] | Schedule
"""A schedule, or a function of the tracked model or specimen that commits a change or makes one in memory."""


@dataclass(frozen=True)
class Conditions:
    """What all arms of a trial must share. Raises `UsageError` if `cursor` or `seed` isn't in [0, 2^32)."""

    base: Revision = None
    """The revision that the arm starts from. It must have the weights of the head, which is the default."""
    cursor: int = 0
    """The offset, in examples, into the shuffled training data."""
    seed: int = 0
    training: Training | None = None
    """Run in every arm, after its intervention."""

    def __post_init__(self) -> None:
        for name, value in (("cursor", self.cursor), ("seed", self.seed)):
            if not (type(value) is int and 0 <= value < 2**32):
                raise UsageError(f"{name} must be an integer from 0 to 2^32 - 1, not {value!r}")

    def compute_signature(self, repository: Ledger) -> Json:
        """The values that arms are compared on, with digests of the training data and of the loss function."""
        training = self.training
        return {
            "base": repository.record(self.base).state,
            "cursor": {"position": self.cursor, "data": training and compute_digest(training.data)},
            "seed": self.seed,
            "training": training and training.describe() | {"loss": compute_digest(training.loss)},
        }


@dataclass(frozen=True)
class Arm:
    """One variant of the model in a trial. Raises `UsageError` if `intervention` doesn't suit `kind`."""

    name: str
    kind: ArmKind
    intervention: Intervention | None = None
    conditions: Conditions | None = None
    """By default the trial's."""

    def __post_init__(self) -> None:
        if self.kind not in list(ArmKind):
            raise UsageError(f"an arm's kind must be control, shadow or apply, not {self.kind!r}")
        object.__setattr__(self, "kind", ArmKind(self.kind))
        if self.kind is ArmKind.CONTROL and self.intervention is not None:
            raise UsageError(f"the control arm {self.name} takes no intervention")
        if self.kind is not ArmKind.CONTROL and not isinstance(self.intervention, Callable | Schedule):  # type: ignore
            raise UsageError(f"the arm {self.name} needs an intervention: a function of the model, or a schedule")

    @classmethod
    def control(cls, name: str = "control", conditions: Conditions | None = None) -> Self:
        """An arm with no intervention."""
        return cls(name, ArmKind.CONTROL, None, conditions)

    @classmethod
    def shadow(cls, name: str, intervention: Intervention, conditions: Conditions | None = None) -> Self:
        """An arm that records the digests that `intervention` would give, and is measured without it."""
        return cls(name, ArmKind.SHADOW, intervention, conditions)

    @classmethod
    def apply(cls, name: str, intervention: Intervention, conditions: Conditions | None = None) -> Self:
        """An arm that commits `intervention`, and is measured with it."""
        return cls(name, ArmKind.APPLY, intervention, conditions)

    def describe(self) -> Json:
        """The arm's entry in the public declaration."""
        intervention: Any = self.intervention
        description = None
        if intervention is not None:
            name = getattr(getattr(intervention, "func", intervention), "__qualname__", type(intervention).__qualname__)
            description = intervention.describe() if hasattr(intervention, "describe") else {"function": name}
        return {"name": self.name, "kind": self.kind.value, "intervention": description}
