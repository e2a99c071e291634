"""Rules for which values of a task vector, a model minus the base, are kept."""

from abc import ABC, abstractmethod
from typing import Any

from ledger import Json, UsageError
from surgery.merging.backends import DeviceArray
from surgery.merging.parameters import Parameter
from surgery.merging.selection import select_largest
from surgery.merging.tensor_group import TensorGroup

_DRAW_RANGE = 1 << 16


def read_task_vector(group: TensorGroup, model: int, rows: Any) -> DeviceArray:
    """A block of it, rounded as a subtraction in the working dtype rounds. That decides which magnitudes are equal."""
    return group.round_to_working_dtype(group.read_input(model + 1, rows) - group.read_input(0, rows))


class Sparsifier(ABC):
    parameters: tuple[Parameter, ...] = (Parameter("density", float, 1.0, per_model=True, minimum=0),)
    axis = -1
    """The axis along which the group's rows must lie."""

    @abstractmethod
    def compute_mask(self, group: TensorGroup, model: int, parameters: Json) -> DeviceArray:
        """The values of `model` that are kept, for a `density` below 1."""

    def validate(self, parameters: Json) -> None:  # noqa: B027
        """As `MergeMethod.validate`."""


class LargestMagnitudes(Sparsifier):
    """TIES, arXiv:2306.01708."""

    def compute_mask(self, group: TensorGroup, model: int, parameters: Json) -> DeviceArray:
        density = parameters["density"][model]
        count = max(int(density * group.size), density > 0)
        return select_largest(group, lambda rows: abs(read_task_vector(group, model, rows)), count)


class MiddleMagnitudes(Sparsifier):
    """Model Breadcrumbs, arXiv:2312.06795: the largest magnitudes, after the fraction `gamma` of outliers."""

    parameters = (*Sparsifier.parameters, Parameter("gamma", float, 0.01, per_model=True, minimum=0, maximum=1))

    def compute_mask(self, group: TensorGroup, model: int, parameters: Json) -> DeviceArray:
        def select(count: int) -> DeviceArray:
            return select_largest(group, lambda rows: abs(read_task_vector(group, model, rows)), count, True)

        kept_count = int(parameters["density"][model] * group.size)
        outlier_count = min(int(parameters["gamma"][model] * group.size), group.size - kept_count)
        mask = select(kept_count + outlier_count)
        mask ^= select(outlier_count)
        return mask


class UniformDropout(Sparsifier):
    """DARE, arXiv:2311.03099: each value is kept with the probability `density`."""

    def compute_mask(self, group: TensorGroup, model: int, parameters: Json) -> DeviceArray:
        mask = group.create_mask()

        def draw_block(rows: slice) -> None:
            mask[rows] = group.draw_uniform(model, rows) < self.compute_limits(group, model, parameters, rows)

        group.map_blocks(draw_block)
        return mask

    def compute_limits(self, group: TensorGroup, model: int, parameters: Json, rows: slice) -> Any:
        """The probabilities of keeping a block's values, times the range of `draw_uniform`."""
        return parameters["density"][model] * _DRAW_RANGE


class RankedDropout(UniformDropout):
    """DELLA, arXiv:2406.11617: along a row, the probability rises with the rank of the magnitude by 2 `epsilon`."""

    parameters = (*Sparsifier.parameters, Parameter("epsilon", float, 0.15, per_model=True, minimum=0, maximum=0.5))
    axis = 1

    def compute_limits(self, group: TensorGroup, model: int, parameters: Json, rows: slice) -> Any:
        density, epsilon = parameters["density"][model], parameters["epsilon"][model]
        if group.row_length == 1 or density == 0:
            return density * _DRAW_RANGE
        ranks = group.backend.rank_rows(abs(read_task_vector(group, model, rows)))
        slope = 2 * epsilon * _DRAW_RANGE / (group.row_length - 1)
        return group.backend.convert(ranks, group.float_type) * slope + (density - epsilon) * _DRAW_RANGE

    def validate(self, parameters: Json) -> None:
        for density, epsilon in zip(parameters["density"], parameters["epsilon"], strict=True):
            if 0 < density < 1 and not (density - epsilon > 0 and density + epsilon < 1):
                raise UsageError(f"`density` {density:g} plus and minus `epsilon` {epsilon:g} must be between 0 and 1")
