"""A trial is validated, then signed, and only then measured."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path

from torch import Tensor

import ledger
from ledger import ArmKind, Attempt, Criterion, Declaration, DeclaredTrial, Mismatch, StrPath, UsageError
from surgery.api import TrackedModel
from surgery.data.datasets import count_examples
from surgery.data.digests import compute_digest
from surgery.evaluation.metrics import Metric, compute_window_losses
from surgery.evaluation.statistics import estimate_mean
from surgery.grafts.graft import Graft
from surgery.grafts.opening import opening
from surgery.models.versioned import VersionedModel
from surgery.runtime.sequences.batching import require_context_length
from surgery.trials.arm_runner import ArmResult, ArmRunner
from surgery.trials.arms import Arm, Conditions
from surgery.trials.results import TrialResult
from surgery.trials.schedules import Schedule
from surgery.trials.training import compute_next_token_loss

_OPENING_WINDOW_COUNT = 8


@dataclass(frozen=True)
class Trial:
    """A comparison of arms, whose criteria are signed into the ledger before anything is measured.

    A trial that applies a graft gains the metric `opening`, and raises `UsageError` if it has no `Metric.loss`.
    """

    name: str
    """Unique in the ledger: a name is declared once."""
    arms: Sequence[Arm]
    metrics: Sequence[Metric]
    criteria: Sequence[Criterion]
    """On figures such as `loss[real]` and `loss[real-control].high`. The trial passes if all hold."""
    conditions: Conditions = field(default_factory=Conditions)
    confidence: float = 0.95
    """The level of each figure's interval."""

    def __post_init__(self) -> None:
        applied = {arm.name: arm.intervention for arm in self.arms if arm.kind is ArmKind.APPLY}
        if not (graft_names := {arm: graft.name for arm, graft in applied.items() if isinstance(graft, Graft)}):
            return
        # `dataclasses.replace` passes in the metric added here. A user's own of that name is refused as a duplicate.
        metrics = [m for m in self.metrics if (m.name, getattr(m.measure, "func", None)) != ("opening", opening)]
        windows = next((metric.data for metric in self.metrics if metric.measure is compute_window_losses), None)
        if not isinstance(windows, Tensor):
            raise UsageError("a graft trial needs a `Metric.loss`, on whose windows the gates' opening is measured")
        sample = windows[:: -(-len(windows) // _OPENING_WINDOW_COUNT)]
        measure = partial(opening, names=tuple(graft_names.values()))
        object.__setattr__(self, "metrics", (*metrics, Metric("opening", measure, sample, arms=list(graft_names))))

    def declare(self, model: VersionedModel | StrPath) -> DeclaredTrial:
        """Sign the trial into the ledger without measuring anything. `run` does this first.

        Args:
            model: A model from `surgery.open`, a `Specimen`, or a tracked directory.

        Returns:
            The declaration with its record and attempts. Declaring the same trial again adds no record.

        Raises:
            UsageError: The trial couldn't give a verdict on this model.
            Mismatch: The arms' conditions differ, or the model in memory isn't the head.
            Refused: A different trial was declared under this name.
        """
        model = _resolve_model(model)
        if not self.arms:
            raise UsageError("a trial needs arms")
        signature = ledger.require_same_conditions(
            {arm.name: (arm.conditions or self.conditions).compute_signature(model.ledger) for arm in self.arms}
        )
        conditions, arm_names = self._shared_conditions, [arm.name for arm in self.arms]
        public = {"cursor": conditions.cursor, "training": conditions.training and conditions.training.describe()}
        metrics = [
            {"name": m.name, "better": m.better, "examples": count_examples(m.data), "arms": list(m.arms or arm_names)}
            for m in self.metrics
        ]
        arms = [arm.describe() for arm in self.arms]
        declaration = Declaration(self.name, arms, metrics, tuple(self.criteria), signature | public, self.confidence)
        self._validate_arms()
        arm_inputs = self._validate_against(model)
        if not signature["base"] == model.record.state == model.ledger.head.state:
            raise Mismatch("base", "the base, the model in memory and the head of the ledger must have the same files")
        if changes := model.find_changes():
            raise Mismatch("base", f"{min(changes)} in memory differs from the ledger: call `commit` or `sync`")
        inputs = {
            "arms": {arm.name: compute_digest([arm.intervention, arm_inputs.get(arm.name)]) for arm in self.arms},
            "metrics": {metric.name: compute_digest([metric.measure, metric.data]) for metric in self.metrics},
            "training": compute_digest([signature["cursor"], signature["training"]]),
        }
        return ledger.declare_trial(model.ledger, declaration, inputs)

    def run(self, model: VersionedModel | StrPath, out: StrPath | None = None, keep: str | None = None) -> TrialResult:
        """Declare the trial, run one attempt, and record its verdict. Each arm is rolled back after it is measured.

        Args:
            model: A model from `surgery.open`, a `Specimen`, or a tracked directory.
            out: A new directory for `result.json` and `result.png`.
            keep: The arm whose weights become the head if the trial passes.

        Returns:
            The verdict, passed or failed. Any exception during the run is recorded as an aborted attempt instead.

        Raises:
            UsageError: `keep` or `out` is invalid, or as for `declare`.
            Mismatch: The arms didn't share their conditions, before or during the run.
            Refused: A value isn't finite, a shadow arm's digests differ from its apply arm's, or as for `declare`.
        """
        model = _resolve_model(model)
        if keep is not None and keep not in (arm.name for arm in self.arms):
            raise UsageError(f"there is no arm {keep} to keep")
        if out is not None:
            ledger.require_empty_directory(ledger.require_outside(model.ledger.folder, out))
        attempt = ledger.start_attempt(model.ledger, self.declare(model))
        try:
            runner = ArmRunner(model, attempt.start, self._shared_conditions, self.metrics)
            arms = runner.run_arms(self.arms)
            attempt = self._record_verdict(model.ledger, attempt, arms)
        except BaseException as error:
            # The first error is the cause. If it can't be recorded, the attempt shows as unfinished.
            with suppress(ledger.LedgerError, OSError):
                ledger.abort_attempt(model.ledger, attempt, error)
            raise
        specimens = {name: arm.fork for name, arm in arms.items() if arm.fork is not model}
        result = TrialResult(attempt, {name: arm.values for name, arm in arms.items()}, specimens)
        if out is not None:
            result.save(Path(out))
        if keep is not None and result.passed:
            result = replace(result, kept=runner.keep_arm(arms[keep], f"keep arm {keep} of trial {self.name}"))
            model.adopt_fork(arms[keep].fork)
        model.follow_head()
        return result

    @property
    def _shared_conditions(self) -> Conditions:
        return self.arms[0].conditions or self.conditions

    def _record_verdict(self, repository: ledger.Ledger, attempt: Attempt, arms: dict[str, ArmResult]) -> Attempt:
        figures = {
            ledger.format_metric_label(metric, arm, baseline): estimate_mean(
                arms[arm].values[metric] - (arms[baseline].values[metric] if baseline else 0), self.confidence
            )
            for metric, arm, baseline in attempt.declaration.list_comparisons()
        }
        values = {ledger.format_metric_label(m, arm): row for arm in arms for m, row in arms[arm].values.items()}
        descriptions = {name: arm.describe() for name, arm in arms.items()}
        sealed_values = ledger.seal(values, attempt.start.state)
        return ledger.conclude_attempt(repository, attempt, figures, descriptions, sealed_values)

    def _validate_arms(self) -> None:
        training, cursor = self._shared_conditions.training, self._shared_conditions.cursor
        if training is None and cursor:
            raise UsageError(f"cursor is {cursor}, but the conditions have no training")
        for metric in self.metrics:
            if unknown := set(metric.arms or ()) - {arm.name for arm in self.arms}:
                raise UsageError(f"the metric {metric.name} names an arm {min(unknown)}, which this trial lacks")
        applied = [arm.intervention for arm in self.arms if arm.kind is ArmKind.APPLY]
        steps = training.steps if training else 0
        for arm in self.arms:
            change = arm.intervention
            if isinstance(change, Schedule) and max((phase.step for phase in change.phases), default=steps) >= steps:
                raise UsageError(f"the schedule of {arm.name} needs moves, all within the {steps} training steps")
            has_donor = isinstance(change, Graft) and change.donor is not None and change in applied
            if isinstance(change, Graft) and has_donor and replace(change, noise=not change.noise) not in applied:
                raise UsageError(
                    "a graft trial needs three arms: the real donor, the same graft with noise=True, and "
                    f"a control. {arm.name} lacks its {'real' if change.noise else 'noise'} arm"
                )

    def _validate_against(self, model: VersionedModel) -> dict[str, object]:
        """Refuse now what would abort every attempt. Returns each arm's external inputs, which are signed too."""
        validators = {arm.name: f for arm in self.arms if (f := getattr(arm.intervention, "validate_against", None))}
        if not isinstance(model, TrackedModel):
            if validators:
                raise UsageError(f"the intervention of {min(validators)} needs a language model from `surgery.open`")
            return {}
        model.require_writable()
        datasets = [metric.data for metric in self.metrics if metric.measure is compute_window_losses]
        if (training := self._shared_conditions.training) and training.loss is compute_next_token_loss:
            datasets.append(training.data)
        for windows in datasets:
            if not isinstance(windows, Tensor) or windows.ndim != 2:
                raise UsageError("next-token loss needs token ids [rows, length], such as `surgery.windows` returns")
            require_context_length(model.model, windows.shape[1])
        return {name: validate(model) for name, validate in validators.items()}


def _resolve_model(model: VersionedModel | StrPath) -> VersionedModel:
    if isinstance(model, str | PathLike):
        return TrackedModel(ledger.open(model))
    model.follow_head()
    return model
