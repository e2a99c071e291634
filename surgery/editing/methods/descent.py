"""Closed-form readers at the subject and at each position of the answer, with values found by descent.

The subject's reader steers a reply towards the fact's wording. The answer's readers, which respond where the model is
about to give the old answer, supply the target and end the reply.
"""

import torch
from torch import Tensor

from surgery.editing.methods.base import EDITED_NEURONS, EditMethod, EditTask, fit_examples, spread_layers
from surgery.editing.optimization.factors import Factors
from surgery.editing.optimization.readers import Measurement, ReaderKind

# The bounds on a value's whitened norm, for up to FULL_RADIUS_FACTS facts in FULL_RADIUS_LAYERS layers.
RADII = {ReaderKind.SUBJECT: 0.5, ReaderKind.ANSWER: 0.5, ReaderKind.CONTINUATION: 0.3}
FULL_RADIUS_FACTS, FULL_RADIUS_LAYERS = 16, 16
MIN_LAYERS = 6


class DescentMethod(EditMethod):
    # A step's cost per token grows with the rank, which is about six for each fact.
    max_facts = 64

    def select_layers(self, depth: int, width: int) -> tuple[int, ...]:
        return spread_layers(depth, max(depth - 2, 0), max(MIN_LAYERS, EDITED_NEURONS // width), exponent=0.8)

    def fit_update(self, task: EditTask) -> dict[int, Factors]:
        hidden_size = task.baseline.context.adapter.hidden_size
        load = max(0.4, min(1, FULL_RADIUS_FACTS / task.fact_count) ** 0.35)
        scale = task.settings.strength * load * (FULL_RADIUS_LAYERS / max(len(task.layers), MIN_LAYERS)) ** 0.25

        def initialize(measurement: Measurement) -> tuple[dict[int, Factors], Tensor]:
            rank, device = len(measurement.reader_kinds), task.baseline.context.exact.device
            zeros = torch.zeros(hidden_size, rank, device=device)
            radii = torch.tensor([scale * RADII[kind] for kind in measurement.reader_kinds], device=device)
            return {layer: Factors(zeros, readers) for layer, readers in measurement.readers.items()}, radii

        return fit_examples(task, task.baseline.get_whiteners(task.layers), initialize)
