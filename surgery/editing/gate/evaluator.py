"""Measure rounded weights, and hold the figures to the gate's limits."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from surgery.data.facts import Control, Fact
from surgery.editing.examples.probes import ProbeGenerator
from surgery.editing.gate.answers import FactStatus, check_facts, find_control_forms
from surgery.editing.gate.damage import DamageMeter
from surgery.editing.gate.replies import ReplyComparison
from surgery.editing.gate.verdict import Verdict
from surgery.editing.settings import Gate


class GateEvaluator:
    """Judges candidates for one edit. Create it while the runners have the weights from before the edit.

    Attributes:
        controls: Those that hold now, each with the forms in which it does.
    """

    def __init__(
        self,
        meter: DamageMeter,
        probes: ProbeGenerator,
        gate: Gate,
        facts: Sequence[Fact],
        earlier: Sequence[Fact] = (),
        controls: Sequence[Control] = (),
    ) -> None:
        self._meter, self._context, self._gate, self._facts, self._earlier = meter, meter.context, gate, facts, earlier
        self._with_subjects = [meter.baseline.lexicon.infer_subject(fact) for fact in facts]
        forms = dict(zip(controls, find_control_forms(self._context, controls), strict=True))
        self.controls = {control: control_forms for control, control_forms in forms.items() if control_forms}
        self._ignored = tuple(control for control in forms if control not in self.controls)
        self._replies = ReplyComparison(meter.baseline, probes, self._with_subjects)

    def check_all_facts(self) -> dict[Fact, FactStatus]:
        statuses = check_facts(self._context, self._facts, whole=True) + check_facts(self._context, self._earlier)
        return dict(zip([*self._facts, *self._earlier], statuses, strict=True))

    def find_broken_controls(self) -> tuple[Control, ...]:
        forms = zip(self.controls.items(), find_control_forms(self._context, list(self.controls)), strict=True)
        return tuple(control for (control, before), after in forms if before.keys() - after.keys())

    def evaluate(self, matrices: Mapping[int, Tensor], statuses: Mapping[Fact, FactStatus] | None = None) -> Verdict:
        """Judge the model with these down-projections. `statuses` is the result of `check_all_facts` for them."""
        with self._context.override_weights(matrices):
            statuses = self.check_all_facts() if statuses is None else statuses
            broken, replies = self.find_broken_controls(), self._replies.measure()
        missed, lost = (tuple(f for f in facts if not statuses[f].holds) for facts in (self._facts, self._earlier))
        loops = sum(statuses[fact].loops for fact in self._facts) / max(1, len(self._facts))
        figures = {
            "installed": _compute_kept_share(len(missed), len(self._facts)),
            "kept": _compute_kept_share(len(lost), len(self._earlier)),
            "controls": _compute_kept_share(len(broken), len(self.controls)),
            **replies.figures,
            "loops": max(loops, replies.figures["loops"]),
            **self._meter.measure_damage(matrices, self._with_subjects),
        }
        finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        return Verdict(
            finite, self._gate.criteria, missed, lost, broken, self._ignored, (), replies.samples, replies.spoiled
        )


def _compute_kept_share(failure_count: int, total: int) -> float:
    return (total - failure_count) / total if total else 1.0
