"""The interface of an edit method, and the steps that the methods share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from surgery.data.facts import Control, Fact
from surgery.data.templates import Templates
from surgery.data.tokenization import Question
from surgery.editing.examples.builder import ExampleBuilder
from surgery.editing.examples.subject_rows import SubjectExampleBuilder
from surgery.editing.optimization.descent import ExampleLoss, optimize_values
from surgery.editing.optimization.factors import Factors
from surgery.editing.optimization.optimizer import BoundedAdam
from surgery.editing.optimization.readers import Measurement, measure_examples
from surgery.editing.settings import Settings
from surgery.editing.statistics.baseline import Baseline

# Readers in different layers err independently, so damage falls with the number of neurons that a fact is spread over.
# Time and memory rise with it.
EDITED_NEURONS = 24_576
# In a model that holds this many facts, each value is short, and their damage together comes to matter.
MANY_FACTS = 64


@dataclass(frozen=True)
class EditTask:
    """What a method has to do. The context's runners have the weights that the update will be added to."""

    baseline: Baseline
    examples: ExampleBuilder
    templates: Templates
    settings: Settings
    layers: Sequence[int]
    facts: Sequence[Fact]
    """To install. All facts here have a subject, where one could be inferred."""
    preserved: Sequence[Fact]
    """Installed already."""
    controls: Mapping[Control, Sequence[Question]]
    """Each with the forms in which the model answers it."""
    earlier_updates: Mapping[int, Tensor]
    """By layer, how far those weights are from the anchor's, [hidden, width]."""
    fact_count: int
    """How many facts the model will hold."""
    attempt: int
    """0 unless an earlier update of this edit missed these facts."""

    @property
    def seed(self) -> int:
        return self.settings.seed + self.attempt

    def create_subject_builder(self) -> SubjectExampleBuilder:
        baseline, context = self.baseline, self.baseline.context
        return SubjectExampleBuilder(
            context.encoder,
            context.chat,
            self.templates,
            baseline.corpus,
            baseline.lexicon,
            self.settings.steps,
            self.seed,
            has_long_values=self.fact_count < MANY_FACTS,
        )


class EditMethod(ABC):
    """Turns facts into a low-rank update. Rounding, repair, the gate and the record are common to all methods."""

    max_facts: int | None = None
    """A larger edit is fitted in parts of this size, each on the result of those before."""

    writes_at_subject_only = False
    """Whether a value is of use only in a layer whose output a later token reads."""

    @abstractmethod
    def select_layers(self, depth: int, width: int) -> tuple[int, ...]:
        """The default layers, ascending, for this many layers of this many neurons. The last is never among them."""

    @abstractmethod
    def fit_update(self, task: EditTask) -> dict[int, Factors]:
        """An update for each of `task.layers`, all of one rank."""


def spread_layers(depth: int, last: int, count: int, exponent: float = 1.0) -> tuple[int, ...]:
    """Up to `count` layers from a tenth of the depth to `last`. An `exponent` below 1 puts more of them near `last`."""
    first = min(-(-depth // 10), depth // 6)
    gaps = min(last - first, count - 1)
    return tuple(
        sorted({first + round((last - first) * (index / max(1, gaps)) ** exponent) for index in range(gaps + 1)})
    )


def fit_examples(
    task: EditTask,
    whiteners: Mapping[int, Tensor],
    initialize: Callable[[Measurement], tuple[dict[int, Factors], Tensor]],
) -> dict[int, Factors]:
    """Descend on the task's examples, from the factors and within the radii [rank] that `initialize` returns."""
    context, transforms = task.baseline.context, task.baseline.get_value_transforms(task.layers)
    controls = [question for questions in task.controls.values() for question in questions]
    examples = task.examples.build_all(task.facts, task.preserved, controls)
    measurement = measure_examples(context.fast, examples, whiteners)
    factors, radii = initialize(measurement)
    loss = ExampleLoss(
        context.fast, examples, measurement.references, [_find_target_token(task, f) for f in task.facts]
    )
    optimizer = BoundedAdam(torch.stack([transforms[layer] for layer in factors]), radii)
    return optimize_values(context.fast, loss, examples, factors, optimizer, task.settings.steps, task.seed)


def _find_target_token(task: EditTask, fact: Fact) -> int:
    """The target's first token that isn't a space or a function word, which other replies need."""
    encoder = task.baseline.context.encoder
    answer = encoder.encode_question(fact.prompt, fact.target).answer
    texts = (encoder.tokenizer.decode([token]).strip() for token in answer)
    is_content = [bool(text) and (text[0].isupper() or task.baseline.lexicon.is_content_word(text)) for text in texts]
    return answer[is_content.index(True) if any(is_content) else -1]
