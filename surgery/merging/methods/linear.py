"""Weighted sums of models."""

from typing import Any

from ledger import Json
from surgery.merging.methods.base import WEIGHT, MergeMethod, find_unit_weight, normalize_weights
from surgery.merging.parameters import Parameter
from surgery.merging.tensor_group import TensorGroup


class Linear(MergeMethod):
    """Model soups, arXiv:2203.05482."""

    name = "linear"
    base = "ignored"
    parameters: tuple[Parameter, ...] = (WEIGHT, Parameter("normalize", bool, True))

    def get_coefficients(self, parameters: Json) -> list[float]:
        return normalize_weights(parameters["weight"]) if parameters["normalize"] else list(parameters["weight"])

    def merge(self, group: TensorGroup, parameters: Json) -> Any:
        return group.combine_offsets(self.get_coefficients(parameters))

    def find_copied_input(self, parameters: Json, input_count: int, has_base: bool) -> int | None:
        return find_unit_weight(self.get_coefficients(parameters))


class Passthrough(Linear):
    name = "passthrough"
    max_models = 1
    parameters = (Parameter("scale", float, 1.0, per_model=True),)

    def get_coefficients(self, parameters: Json) -> list[float]:
        return list(parameters["scale"])
