"""SCE (select, calculate, erase), from FuseChat, arXiv:2408.07990."""

from itertools import combinations
from typing import Any

from ledger import Json
from surgery.merging.backends import DeviceArray
from surgery.merging.methods.base import MergeMethod
from surgery.merging.methods.sparsifiers import read_task_vector
from surgery.merging.methods.task_vectors import elect_signs
from surgery.merging.parameters import Parameter
from surgery.merging.selection import select_largest
from surgery.merging.tensor_group import TensorGroup, add_blocks


class Sce(MergeMethod):
    """Keeps the positions where the task vectors vary most, weights each vector by its energy, and elects signs."""

    name = "sce"
    parameters = (Parameter("select_topk", float, 1.0, minimum=0),)

    def merge(self, group: TensorGroup, parameters: Json) -> Any:
        fraction = parameters["select_topk"]
        mask = _select_by_variance(group, fraction) if fraction < 1 else None

        def read_vectors(rows: slice) -> list[DeviceArray]:
            vectors = [read_task_vector(group, model, rows) for model in range(group.model_count)]
            return vectors if mask is None else [vector * mask[rows] for vector in vectors]

        sums = group.map_blocks(lambda rows: [group.sum_block(vector * vector) for vector in read_vectors(rows)])
        energies = [sum(column) / group.size for column in zip(*sums, strict=True)]
        total = sum(energies)
        weights = [energy / total if total >= 1e-6 else 1 / len(energies) for energy in energies]

        def compute_block(rows: slice) -> DeviceArray:
            vectors = read_vectors(rows)
            votes = [vote * weight for vote, weight in zip(elect_signs(group, vectors), weights, strict=True)]
            merged = add_blocks(vector * vote for vector, vote in zip(vectors, votes, strict=True))
            return group.read_input(0, rows) + merged / add_blocks(votes).clip(min=1e-6)

        return group.compute_result(compute_block)

    def find_copied_input(self, parameters: Json, input_count: int, has_base: bool) -> int | None:
        # One task vector has no variance, so nothing of it is selected.
        return 0 if parameters["select_topk"] == 0 or (parameters["select_topk"] < 1 and input_count == 2) else None


def _select_by_variance(group: TensorGroup, fraction: float) -> DeviceArray:
    """The mask of `fraction` of the positions whose variance across the task vectors isn't 0."""
    if group.model_count < 2:
        return group.create_mask()

    def compute_scaled_variance(rows: Any) -> DeviceArray:
        # Pairwise differences give exactly 0 for equal values, which subtracting their mean wouldn't.
        vectors = [read_task_vector(group, model, rows) for model in range(group.model_count)]
        differences = (first - second for first, second in combinations(vectors, 2))
        return add_blocks(difference * difference for difference in differences)

    nonzero_count = sum(group.map_blocks(lambda rows: int(group.xp.count_nonzero(compute_scaled_variance(rows)))))
    return select_largest(group, compute_scaled_variance, int(nonzero_count * fraction))
