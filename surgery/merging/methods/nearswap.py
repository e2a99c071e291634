"""NearSwap."""

from typing import Any

from ledger import Json
from surgery.merging.backends import DeviceArray
from surgery.merging.methods.base import MergeMethod
from surgery.merging.parameters import Parameter
from surgery.merging.tensor_group import TensorGroup


class NearSwap(MergeMethod):
    """Moves each value of the base towards the model's, by at most `t`."""

    name = "nearswap"
    max_models = 1
    parameters = (Parameter("t", float, minimum=0),)

    def merge(self, group: TensorGroup, parameters: Json) -> Any:
        def compute_block(rows: slice) -> DeviceArray:
            base, model = group.read_inputs(rows)
            distance = abs(model - base).clip(min=1e-6)
            weight = (group.xp.full_like(distance, parameters["t"]) / distance).clip(max=1)
            return weight * model + (1 - weight) * base

        return group.compute_result(compute_block)

    def find_copied_input(self, parameters: Json, input_count: int, has_base: bool) -> int | None:
        return 0 if parameters["t"] == 0 else None
