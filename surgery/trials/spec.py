"""Read a trial from a TOML or JSON file. Paths in it are relative to the file."""

import json
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ledger import Criterion, StrPath, UsageError
from surgery.data.datasets import DEFAULT_WINDOW_LENGTH, read_windows
from surgery.data.fact_files import read_controls, read_facts
from surgery.data.facts import Fact
from surgery.data.neuron_lists import parse_neurons, read_neurons
from surgery.data.tables import read_text
from surgery.editing.settings import Gate
from surgery.evaluation.metrics import Metric
from surgery.grafts.graft import Graft
from surgery.trials import schedules
from surgery.trials.arms import Arm, Conditions, Intervention
from surgery.trials.interventions import AblateNeurons, EditFacts, RunRecipe
from surgery.trials.training import Training
from surgery.trials.trial import Trial

MAX_ARMS = 100


class _Section(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    def get_set_fields(self, *excluded: str) -> dict[str, Any]:
        """The fields that the file sets. The others keep the defaults of the Python API."""
        values = msgspec.structs.asdict(self)
        return {name: value for name, value in values.items() if value is not None and name not in excluded}


class _Training(_Section, frozen=True):
    text: str
    length: int = DEFAULT_WINDOW_LENGTH
    steps: int | None = None
    batch: int | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    trainable: tuple[str, ...] | None = None


class _Conditions(_Section, frozen=True, kw_only=True):
    base: int | str | None = None
    cursor: int | None = None
    seed: int | None = None
    training: _Training | None = None


class _Metric(_Section, frozen=True):
    name: str
    text: str | None = None
    facts: str | None = None
    controls: str | None = None
    length: int = DEFAULT_WINDOW_LENGTH
    windows: int = 64


class _Graft(_Section, frozen=True):
    layers: list[int]
    donor: str | None = None
    donor_layers: list[int] | None = None
    text: str | None = None
    maps: Literal["fitted", "random", "none"] | None = None
    width: int | None = None
    noise: bool | None = None
    name: str | None = None


class _Ablate(_Section, frozen=True):
    neurons: str = ""
    table: str | None = msgspec.field(default=None, name="from")


class _Transplant(_Section, frozen=True):
    recipe: str


class _BeforeLoss(_Section, tag_field="phase", tag="before_loss", frozen=True):
    step: int
    scale: float
    term: str = "loss"


class _AfterBackward(_Section, tag_field="phase", tag="after_backward", frozen=True):
    step: int
    scale: float
    parameters: str = "*"


class _AfterStep(_Section, tag_field="phase", tag="after_step", frozen=True):
    step: int
    learning_rate: float


class _Arm(_Conditions, frozen=True):
    name: str
    kind: str
    edit: dict[str, Any] | None = None
    ablate: _Ablate | None = None
    transplant: _Transplant | None = None
    graft: _Graft | None = None
    schedule: list[_BeforeLoss | _AfterBackward | _AfterStep] | None = None


class _Trial(_Conditions, frozen=True):
    name: str
    arms: Annotated[list[_Arm], Meta(max_length=MAX_ARMS)]
    metrics: list[_Metric]
    criteria: list[str]
    confidence: float = Trial.confidence
    skip_invalid: bool = False


_CONDITION_FIELDS = _Conditions.__struct_fields__


class TrialSpec:
    """The constructor validates the file against the schema. `build_trial` then reads the data that it names."""

    def __init__(self, path: StrPath, *, skip_invalid: bool = False) -> None:
        self._root, text = Path(path).resolve().parent, read_text(Path(path))
        try:
            self._spec = msgspec.convert(json.loads(text) if text.lstrip()[:1] == "{" else tomllib.loads(text), _Trial)
        except msgspec.ValidationError as error:
            raise UsageError(f"{path}: {error}") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is neither TOML nor JSON: {error}") from None
        self._criteria = [Criterion.parse(text) for text in self._spec.criteria]
        self._skip_invalid = skip_invalid or self._spec.skip_invalid

    def build_trial(self, tokenizer: Any) -> Trial:
        spec, arms = self._spec, []
        sections = {owner.training for owner in (spec, *spec.arms) if owner.training}
        trainings = {section: self._build_training(section, tokenizer) for section in sections}
        for arm in spec.arms:
            merged = spec.get_set_fields() | arm.get_set_fields()
            options = {name: value for name, value in merged.items() if name in _CONDITION_FIELDS}
            if "training" in options:
                options["training"] = trainings[options["training"]]
            conditions = Conditions(**options)
            kind: Any = arm.kind.lower()
            arms.append(Arm(arm.name, kind, self._build_intervention(arm, conditions.seed), conditions))
        metrics = [self._build_metric(metric, tokenizer) for metric in spec.metrics]
        return Trial(spec.name, arms, metrics, self._criteria, confidence=spec.confidence)

    def _build_training(self, section: _Training, tokenizer: Any) -> Training:
        windows = read_windows(tokenizer, self._root / section.text, section.length)
        return Training(windows, **section.get_set_fields("text", "length"))

    def _build_metric(self, metric: _Metric, tokenizer: Any) -> Metric:
        match metric.text, metric.facts, metric.controls:
            case str(text), None, None:
                windows = read_windows(tokenizer, self._root / text, metric.length, metric.windows)
                return Metric.loss(windows, metric.name)
            case None, str(facts), None:
                return Metric.answers(tokenizer, self._read_facts(facts), metric.name)
            case None, None, str(controls):
                return Metric.answers(tokenizer, read_controls(self._root / controls), metric.name)
        raise UsageError(f"the metric {metric.name} needs exactly one of `text`, `facts` and `controls`")

    def _build_intervention(self, arm: _Arm, seed: int) -> Intervention | None:
        if len(keys := arm.get_set_fields("name", "kind", *_CONDITION_FIELDS)) > 1:
            raise UsageError(f"the arm {arm.name} has more than one intervention: {', '.join(keys)}")
        if arm.edit is not None:
            options = {"seed": seed} | arm.edit
            if not isinstance(facts := options.pop("facts", None), str):
                raise UsageError(f"the edit of {arm.name} needs `facts`, the path of a file")
            options |= {key: self._resolve_path(options[key]) for key in ("corpus", "templates") if key in options}
            controls = read_controls(self._root / str(options.pop("controls"))) if "controls" in options else ()
            if "skip_invalid" in options:
                raise UsageError(f"skip_invalid is a top-level key, not an option of the edit of {arm.name}")
            if "gate" in options:
                raise UsageError("an edit has no key `gate`: set the gate's limits directly, such as `max_drift`")
            gate = Gate(**{field.name: options.pop(field.name) for field in fields(Gate) if field.name in options})
            return EditFacts(
                self._read_facts(facts), controls=controls, gate=gate, skip_invalid=self._skip_invalid, **options
            )
        if arm.ablate:
            from_table = read_neurons(self._root / arm.ablate.table) if arm.ablate.table else []
            return AblateNeurons(parse_neurons(arm.ablate.neurons) + from_table)
        if arm.transplant:
            return RunRecipe(self._root / arm.transplant.recipe)
        if graft := arm.graft:
            text = None if graft.text is None else read_text(self._root / graft.text)
            donor = graft.donor and self._resolve_path(graft.donor)
            return Graft(**graft.get_set_fields("text", "donor"), text=text, donor=donor, seed=seed)
        return None if arm.schedule is None else schedules.Schedule(*map(_build_phase, arm.schedule))

    def _read_facts(self, name: str) -> list[Fact]:
        return read_facts(self._root / name, skip_invalid=self._skip_invalid)

    def _resolve_path(self, name: object) -> str:
        """The path relative to the spec if that exists, and otherwise `name`, which may be a Hub id."""
        path = self._root / str(name)
        return str(path.resolve()) if path.exists() else str(name)


def _build_phase(section: _BeforeLoss | _AfterBackward | _AfterStep) -> schedules.Phase:
    if isinstance(section, _BeforeLoss):
        return schedules.BeforeLoss(section.step, schedules.SetLossScale(section.term, section.scale))
    if isinstance(section, _AfterBackward):
        return schedules.AfterBackward(section.step, schedules.ScaleGradients(section.parameters, section.scale))
    return schedules.AfterStep(section.step, schedules.SetLearningRate(section.learning_rate))
