"""An edit, an ablation or a transplant as a trial's intervention, fully described before it is applied."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import msgspec

from ledger import Json, UsageError
from surgery import ablation
from surgery.api import TrackedModel
from surgery.data.digests import compute_digest
from surgery.data.facts import Control, Fact, require_consistent_targets
from surgery.data.neuron_lists import Neuron
from surgery.data.templates import BUILTIN_TEMPLATES, load_templates
from surgery.editing.settings import Gate, Settings
from surgery.editing.statistics.reference_corpus import read_corpus
from surgery.models.neurons import StoredNeurons
from surgery.transplant.assembler import assemble
from surgery.transplant.plan import plan_transplant
from surgery.transplant.recipe import RecipeLike, read_recipe


@dataclass(frozen=True, init=False)
class EditFacts:
    """An intervention that calls `TrackedModel.edit` with these arguments. `options` are the fields of `Settings`.

    Raises:
        UsageError: An option is unknown or out of range, or two facts conflict.
    """

    facts: tuple[Fact, ...]
    controls: tuple[Control, ...]
    settings: Settings
    gate: Gate
    skip_invalid: bool = field(compare=False)
    """Signed by `describe` only if set, so that a declaration without it keeps its digest."""

    def __init__(
        self,
        facts: Iterable[Fact],
        *,
        controls: Iterable[Control] = (),
        gate: Gate | None = None,
        skip_invalid: bool = False,
        **options: Any,
    ) -> None:
        if unknown := options.keys() - {setting.name for setting in fields(Settings)}:
            raise UsageError(f"an edit has no option {min(unknown)}")
        vars(self).update(facts=tuple(facts), controls=tuple(controls))
        vars(self).update(settings=Settings(**options), gate=gate or Gate(), skip_invalid=skip_invalid)
        if not skip_invalid:
            require_consistent_targets(self.facts)

    def describe(self) -> Json:
        """The public description, which omits the facts and the paths."""
        settings = {key: value for key, value in asdict(self.settings).items() if key not in ("corpus", "templates")}
        gate = [criterion.to_json() for criterion in self.gate.criteria]
        description = {"edit": settings, "facts": len(self.facts), "controls": len(self.controls), "gate": gate}
        return description | ({"skip_invalid": True} if self.skip_invalid else {})

    def validate_against(self, tracked_model: TrackedModel) -> object:
        """Returns the user's own corpus and templates, to be signed."""
        for layer in self.settings.layers or ():
            tracked_model.adapter.get_ffn(layer)
        corpus, templates = self.settings.corpus, self.settings.templates
        return [corpus and read_corpus(corpus), None if templates in BUILTIN_TEMPLATES else load_templates(templates)]

    def __call__(self, tracked_model: TrackedModel) -> object:
        options: dict[str, Any] = vars(self.settings) | {"skip_invalid": self.skip_invalid}
        return tracked_model.edit(self.facts, controls=self.controls, gate=self.gate, **options)


@dataclass(frozen=True, init=False)
class AblateNeurons:
    """An intervention that calls `surgery.ablate` with `neurons`, in the forms that it takes."""

    neurons: tuple[tuple[Any, ...], ...]
    """The fields of each `Neuron`. A declaration signs them, and has `expert` only for a routed expert's."""

    def __init__(self, neurons: Iterable[tuple[int, ...] | Neuron]) -> None:
        rows = map(Neuron.from_location, neurons)
        vars(self).update(neurons=tuple(row[:3] if row.expert is None else row for row in rows))

    def _list_neurons(self) -> list[Neuron]:
        return [Neuron(*row) for row in self.neurons]

    def describe(self) -> Json:
        return {"ablate": [list(map(operator.index, neuron.location)) for neuron in self._list_neurons()]}

    def validate_against(self, tracked_model: TrackedModel) -> None:
        ablation.group_by_ffn(StoredNeurons(tracked_model.ledger, adapter=tracked_model.adapter), self._list_neurons())

    def __call__(self, tracked_model: TrackedModel) -> object:
        return ablation.ablate(tracked_model.ledger.folder, self._list_neurons())


@dataclass(frozen=True, init=False)
class RunRecipe:
    """An intervention that runs a transplant in place. `recipe` is a recipe's path or its contents as a dict."""

    recipe: Any
    parsed: Json

    def __init__(self, recipe: RecipeLike) -> None:
        resolved = dict(recipe) if isinstance(recipe, Mapping) else Path(recipe).resolve()
        vars(self).update(recipe=resolved, parsed=msgspec.to_builtins(read_recipe(recipe)[0]))

    def describe(self) -> Json:
        return {
            "transplant": [step["op"] for step in self.parsed.get("steps", ())],
            "recipe": compute_digest(self.parsed),
        }

    def validate_against(self, tracked_model: TrackedModel) -> object:
        """Returns the digests of the source tensors, to be signed: a donor's path doesn't identify them."""
        return plan_transplant(tracked_model.ledger.folder, self.recipe).list_input_digests()

    def __call__(self, tracked_model: TrackedModel) -> object:
        if RunRecipe(self.recipe) != self:
            raise UsageError(f"{self.recipe} has changed since the trial was declared")
        return assemble(tracked_model.ledger.folder, self.recipe)
