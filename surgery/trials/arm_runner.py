"""Run a trial's arms from the same base, and detect anything that makes them incomparable."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from torch import nn

import ledger
from ledger import ArmKind, Json, LedgerError, Mismatch, Record, Refused, Shadow, StaleHead, UsageError
from surgery.data.digests import compute_digest
from surgery.evaluation.metrics import Metric, Values
from surgery.models.versioned import VersionedModel
from surgery.runtime.modes import use_seed
from surgery.trials.arms import Arm, Conditions
from surgery.trials.schedules import Schedule
from surgery.trials.training import train_and_commit


@dataclass(frozen=True)
class ArmResult:
    fork: VersionedModel
    record: Record
    """The revision that was measured."""
    change: Json | None
    """What the intervention changed, or in a shadow arm would have changed."""
    trained_names: list[str]
    values: dict[str, Values]

    def describe(self) -> Json:
        revision = {"revision": self.record.number, "state": self.record.state}
        return revision | {"trained": len(self.trained_names), "intervention": self.change}


class ArmRunner:
    """Runs the arms of one attempt, which started at the record `base`."""

    def __init__(
        self, versioned_model: VersionedModel, base: Record, conditions: Conditions, metrics: Sequence[Metric]
    ) -> None:
        self._original, self._repository, self._base = versioned_model, versioned_model.ledger, base
        self._conditions, self._metrics = conditions, metrics
        self._data_digest, self._structure = self._compute_data_digest(), _list_modules_and_hooks(versioned_model)
        self._own_states: list[str] = []

    def run_arms(self, arms: Sequence[Arm]) -> dict[str, ArmResult]:
        """Apply, measure and roll back each arm. Returns the results by arm name."""
        with ledger.capture_states() as self._own_states:
            try:
                results = {arm.name: self._run_arm(arm) for arm in arms}
            except BaseException:
                self._clean_up()
                raise
        if training := self._conditions.training:
            training.require_matches([name for result in results.values() for name in result.trained_names])
        for shadow in (arm for arm in arms if arm.kind is ArmKind.SHADOW):
            for arm in (arm for arm in arms if arm.intervention == shadow.intervention):
                if results[arm.name].change != results[shadow.name].change:
                    raise Refused(
                        f"the digests of the shadow arm {shadow.name} differ from those of the arm {arm.name}: "
                        "the intervention isn't deterministic, or commits more than one record"
                    )
        return results

    def keep_arm(self, result: ArmResult, message: str) -> Record | None:
        """Make an arm's revision the head. Raises `StaleHead` if that would undo a concurrent commit."""
        try:
            return self._restore_revision(result.record, message)
        except StaleHead as error:
            raise StaleHead(f"the trial passed, and revision {result.record.number} wasn't kept: {error}") from None

    def _clean_up(self) -> None:
        """Roll back after an error. A concurrent commit replaces that error, as it may leave an arm applied."""
        try:
            self._roll_back("undo an aborted arm")
        except Mismatch:
            raise
        except (LedgerError, OSError) as error:
            advice = f"An arm may still be applied, which `ledger rollback --to {self._base.number}` undoes"
            logging.getLogger("ledger").warning("%s: %s", advice, error)
        finally:
            with suppress(LedgerError, OSError):
                self._original.release_fork(reload=_list_modules_and_hooks(self._original) != self._structure)

    def _run_arm(self, arm: Arm) -> ArmResult:
        # The declaration, or the end of the previous arm, has just compared every byte.
        fork, change = self._fork_at_base(verified=True), None
        if arm.kind is ArmKind.SHADOW:
            with ledger.shadow(self._repository.folder) as change:
                self._apply_intervention(arm, fork)
            fork = self._fork_at_base()
        elif arm.kind is ArmKind.APPLY:
            self._apply_intervention(arm, fork)
            state = self._repository.state()
            differences = self._repository.state(self._base).differences(state)
            change = Shadow(self._repository.folder, state.digest if differences else None, differences)
        if not (arm.kind is ArmKind.APPLY and isinstance(arm.intervention, Schedule)):
            self._train_arm(arm, fork, Schedule())
        record, model, training = fork.follow_head(), fork.model, self._conditions.training
        trained_names, values = list(training.select_parameters(model)) if training else [], {}
        for metric in (metric for metric in self._metrics if metric.arms is None or arm.name in metric.arms):
            with use_seed(self._conditions.seed, enforce=False):
                values[metric.name] = metric(model)
        if self._repository.head.state != record.state or fork.find_changes():
            raise Mismatch("base", f"the weights changed while the arm {arm.name} was measured")
        if self._compute_data_digest() != self._data_digest:
            raise Mismatch("cursor", f"the data changed while the arm {arm.name} ran")
        self._roll_back(f"undo arm {arm.name}")
        self._release_fork()
        return ArmResult(fork, record, None if change is None else change.to_json(), trained_names, values)

    def _fork_at_base(self, *, verified: bool = False) -> VersionedModel:
        if self._repository.head.state != self._base.state:
            raise Mismatch("base", "the directory changed during the trial")
        if not verified:
            self._release_fork()
        self._original.follow_head()
        return self._original.fork()

    def _release_fork(self) -> None:
        """Undo the arm in memory, and raise `Mismatch` if the original model isn't as it was."""
        if self._original.release_fork():
            raise Mismatch("base", "an arm changed the trial's own model instead of the copy that it was given")
        if _list_modules_and_hooks(self._original) != self._structure:
            raise Mismatch("base", "an arm changed the model's modules or hooks, which a record can't store")

    def _apply_intervention(self, arm: Arm, fork: VersionedModel) -> None:
        if isinstance(arm.intervention, Schedule):
            self._train_arm(arm, fork, arm.intervention)
        elif arm.intervention is not None:
            with use_seed(self._conditions.seed):
                arm.intervention(fork)
            fork.follow_head()
            fork.commit(f"apply arm {arm.name}")
            if fork is self._original and fork.record.state == self._base.state:
                raise UsageError(f"the intervention of {arm.name} changed nothing, in memory or in the ledger")

    def _train_arm(self, arm: Arm, fork: VersionedModel, schedule: Schedule) -> None:
        if training := self._conditions.training:
            cursor, seed = self._conditions.cursor, self._conditions.seed
            train_and_commit(fork, training, cursor, seed, schedule, f"train arm {arm.name}")

    def _roll_back(self, message: str) -> None:
        try:
            self._restore_revision(self._base, message)
        except StaleHead as error:
            raise Mismatch("base", str(error)) from None

    def _restore_revision(self, record: Record, message: str) -> Record | None:
        return ledger.roll_back_own_changes(self._repository, record, message, self._base, self._own_states)

    def _compute_data_digest(self) -> str:
        training = self._conditions.training
        return compute_digest([training and training.data, [metric.data for metric in self._metrics]])


def _list_modules_and_hooks(versioned_model: VersionedModel) -> list[tuple[str, str, int]]:
    """Each module's path, class and number of hooks. They change what the model computes, and no record holds them."""

    def count_hooks(module: nn.Module) -> int:
        # transformers installs hooks of its own the first time that hidden states are requested.
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        return sum(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)

    modules = versioned_model.model.named_modules()
    return [(path, type(module).__name__, count_hooks(module)) for path, module in modules]
