"""The operation that takes other slices from each expert of a stacked tensor."""

__lazy_modules__ = ["numpy"]

from typing import Any

import numpy as np

from surgery.merging.backends import Backend
from surgery.transplant.expressions import Computed, Operation


def _gather(expression: Computed, operands: list[Any], _: Backend) -> Any:
    """Expert `e` of the result has the slices `take[e]` of expert `e` of the operands, concatenated along `axis`."""
    axis, take = expression.settings["axis"], expression.settings["take"]
    experts = (np.concatenate([operand[expert] for operand in operands], axis - 1) for expert in range(len(take)))
    return np.stack([values.take(indices, axis - 1) for values, indices in zip(experts, take, strict=True)])


GATHER = Operation("gather", _gather)
