"""Task arithmetic (arXiv:2212.04089), and the methods that sparsify its task vectors or elect their signs."""

from collections.abc import Sequence
from typing import Any

from ledger import Json
from surgery.merging.backends import DeviceArray
from surgery.merging.methods.base import WEIGHT, MergeMethod
from surgery.merging.methods.sparsifiers import Sparsifier, read_task_vector
from surgery.merging.parameters import Parameter
from surgery.merging.tensor_group import TensorGroup, add_blocks


def elect_signs(group: TensorGroup, vectors: Sequence[DeviceArray]) -> list[DeviceArray]:
    """For each block, 1 where it has the sign of the blocks' sum and 0 elsewhere. A sum of 0 counts as positive."""
    signs = group.backend.convert(sum(vectors[1:], vectors[0]) >= 0, group.float_type)
    signs -= 0.5
    return [group.backend.convert(vector * signs > 0, group.float_type) for vector in vectors]


class TaskVectorMerge(MergeMethod):
    """The base, plus `lambda` times the weighted sum of the task vectors.

    Args:
        sparsifier: Drops values from each task vector.
        elects_signs: Sum only the values that have the sign of the sum, as TIES does.
        normalize, rescale: The defaults of those parameters.
    """

    def __init__(
        self,
        name: str,
        sparsifier: Sparsifier | None = None,
        *,
        elects_signs: bool = False,
        normalize: bool = False,
        rescale: bool = False,
    ) -> None:
        self.name, self._sparsifier, self._elects_signs = name, sparsifier, elects_signs
        self.parameters = (WEIGHT, Parameter("normalize", bool, normalize), Parameter("lambda", float, 1.0))
        if sparsifier:
            self.parameters += (*sparsifier.parameters, Parameter("rescale", bool, rescale))

    def merge(self, group: TensorGroup, parameters: Json) -> Any:
        axis = self._sparsifier.axis if self._sparsifier else -1
        return group.apply_along_axis(axis, lambda vectors: self._merge_rows(vectors, parameters))

    def find_copied_input(self, parameters: Json, input_count: int, has_base: bool) -> int | None:
        return None if any(parameters["weight"]) and parameters["lambda"] else 0

    def validate(self, parameters: Json) -> None:
        if self._sparsifier:
            self._sparsifier.validate(parameters)

    def _merge_rows(self, group: TensorGroup, parameters: Json) -> Any:
        weights, masks, factors = list(parameters["weight"]), {}, []
        if self._elects_signs:  # Rounding decides a near tie, so an election rounds as the working dtype does.
            table = group.xp.asarray(weights, dtype=group.float_type)
            weights = group.round_to_working_dtype(table).tolist()
        for model, weight in enumerate(weights):
            if self._sparsifier and weight and parameters["density"][model] < 1:
                masks[model] = self._sparsifier.compute_mask(group, model, parameters)
            is_rescaled = model in masks and parameters["rescale"]
            factors.append(weight * _compute_rescaling(group, model, masks[model]) if is_rescaled else weight)
        scale = parameters["lambda"]
        if parameters["normalize"] and not self._elects_signs and abs(sum(weights)) >= 1e-8:
            scale /= sum(weights)

        def compute_block(rows: slice) -> DeviceArray:
            base, *models = group.read_inputs(rows)
            vectors = []
            for model, block in enumerate(models):
                vector = group.round_to_working_dtype(block - base) if self._elects_signs else block - base
                if model in masks:
                    vector *= masks[model][rows]
                vector *= factors[model]
                vectors.append(group.round_to_working_dtype(vector) if self._elects_signs else vector)
            votes = elect_signs(group, vectors) if self._elects_signs else []
            for vector, vote in zip(vectors, votes, strict=False):
                vector *= vote
            total = add_blocks(vectors)
            if votes and parameters["normalize"]:
                divisor = add_blocks(vote * weight for vote, weight in zip(votes, weights, strict=True))
                total /= add_blocks([divisor, divisor == 0])
            if scale != 1:
                total *= scale
            return add_blocks([total, base])

        return group.compute_result(compute_block)


def _compute_rescaling(group: TensorGroup, model: int, mask: DeviceArray) -> float:
    """The factor that gives a masked task vector its original L1 norm."""

    def sum_magnitudes(rows: slice) -> tuple[float, float]:
        magnitudes = abs(read_task_vector(group, model, rows))
        return group.sum_block(magnitudes), group.sum_block(magnitudes * mask[rows])

    original, masked = map(sum, zip(*group.map_blocks(sum_magnitudes), strict=True))
    return float(original / masked) if masked >= 1e-7 else 1
