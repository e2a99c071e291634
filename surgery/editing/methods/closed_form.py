"""ROME and MEMIT: one value for each subject, found on its own, and a least-squares reader for it."""

from collections.abc import Collection, Iterable
from contextlib import nullcontext, suppress

import torch

from ledger import UsageError
from surgery.data.facts import Control, Fact
from surgery.editing.examples.subject_rows import PRESERVED_WEIGHT, KeySpan
from surgery.editing.layer_mapping import LayerMapping
from surgery.editing.methods import value_search
from surgery.editing.methods.base import EDITED_NEURONS, EditMethod, EditTask, fit_examples, spread_layers
from surgery.editing.optimization.factors import Factors
from surgery.editing.optimization.solver import MEMIT_CONFIG, ROME_CONFIG, solve_update

# The scale of a value's norm, which is the square root of twice its cost in nats under the gradients' second moment.
# It was fitted for 100 facts on GPT-2 and SmolLM2-135M.
RADIUS = 0.79
MIN_LAYERS = 4
# Whole replies need more of a value than a first token does.
CHAT_RADIUS_SCALE = 1.5


class MemitMethod(EditMethod):
    solver_config, uses_mean_key = MEMIT_CONFIG, False
    writes_at_subject_only = True

    def select_layers(self, depth: int, width: int) -> tuple[int, ...]:
        last = max(round(0.85 * depth) - 2, min(depth // 2, depth - 2), 0)
        return spread_layers(depth, last, max(MIN_LAYERS, EDITED_NEURONS // width))

    def fit_update(self, task: EditTask) -> dict[int, Factors]:
        factors, radius = self._solve(task), compute_radius(task)
        if not task.baseline.context.chat:
            return factors
        values = next(iter(factors.values())).values
        radii = torch.full((values.shape[1],), CHAT_RADIUS_SCALE * radius, device=values.device)
        return fit_examples(task, {}, lambda _: (factors, radii))

    def _solve(self, task: EditTask) -> dict[int, Factors]:
        context, transforms = task.baseline.context, task.baseline.get_value_transforms(task.layers)
        builder = task.create_subject_builder()
        # Whatever shares a subject with a new fact shares its keys, so it can only be kept by being trained with it.
        topics = dict.fromkeys(fact.topic for fact in task.facts)
        same_subject = [fact for fact in task.preserved if fact.topic in topics]
        subjects = builder.build_examples([*task.facts, *same_subject, *convert_controls(topics, task.controls)])
        negative_keys = [key for examples in subjects for key in examples.negative_keys]
        negative_keys += builder.build_preserved_keys([fact for fact in task.preserved if fact.topic not in topics])
        negative_keys += [
            KeySpan(question.input_tokens, 0, PRESERVED_WEIGHT)
            for forms in task.controls.values()
            for question in forms
        ]

        # Earlier edits' readers amplify directions that the anchor's G treats as harmless. A search on the edited model
        # finds those, and damage then multiplies from edit to edit.
        earlier_layers = [layer for layer in task.earlier_updates if layer in transforms]
        earlier = LayerMapping(earlier_layers, task.earlier_updates.__getitem__)
        anchor_matrices = {layer: task.baseline.read_matrix(layer) for layer in earlier}
        with context.override_weights(anchor_matrices) if earlier else nullcontext():
            values = value_search.search_values(context.fast, subjects, transforms, compute_radius(task))
        keys, whiteners = [examples.keys for examples in subjects], task.baseline.get_whiteners(task.layers)
        return solve_update(
            context.fast, values, keys, negative_keys, whiteners, self.solver_config, self.uses_mean_key, earlier
        )


class RomeMethod(MemitMethod):
    solver_config, uses_mean_key = ROME_CONFIG, True

    def select_layers(self, depth: int, width: int) -> tuple[int, ...]:
        # Taking one of MEMIT's layers lets both methods use the same second moments.
        return (min(super().select_layers(depth, width), key=lambda layer: abs(layer - depth // 4)),)


def compute_radius(task: EditTask) -> float:
    """Damage adds up over facts, so a model that holds few can afford larger values than one that holds many."""
    capacity = 100 / max(1, task.fact_count)
    load = min(1.4, capacity**0.25, max(0.35, capacity**0.5))
    # The layers share the work. With few of them, a full share would soon outgrow the matrix that has to hold it.
    share = max(len(task.layers), 6) ** -0.25
    return float(RADIUS * load * share * task.settings.strength)


def convert_controls(subjects: Collection[str], controls: Iterable[Control]) -> list[Fact]:
    """The controls that mention one of these subjects, as facts about it."""
    facts = []
    for control in controls:
        for subject in (subject for subject in subjects if subject in control.prompt):
            with suppress(UsageError):
                fact = Fact(control.prompt, subject, control.answer)
                if fact.prompt == control.prompt and fact.phrases[0].is_whole_word:
                    facts.append(fact)
    return facts
