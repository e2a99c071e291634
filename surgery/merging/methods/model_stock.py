"""Model Stock, arXiv:2403.19522."""

__lazy_modules__ = ["numpy"]

from typing import Any

import numpy as np

from ledger import Json
from surgery.merging.methods.base import MergeMethod
from surgery.merging.parameters import Parameter
from surgery.merging.tensor_group import TensorGroup


class ModelStock(MergeMethod):
    """Moves from the base towards the models' mean, further as their offsets point the same way."""

    name = "model_stock"
    min_models = 2
    parameters = (Parameter("filter_wise", bool, False),)

    def merge(self, group: TensorGroup, parameters: Json) -> Any:
        gram, count = group.compute_gram(parameters["filter_wise"]), group.model_count
        first, second = np.triu_indices(count, 1)
        norm_products = np.sqrt(gram[..., first, first] * gram[..., second, second]).clip(min=1e-6)
        cosine = (gram[..., first, second] / norm_products).clip(-1, 1).mean(-1, keepdims=True)
        denominator = 1 + (count - 1) * cosine
        # The paper's t, over `count`. Where it has a pole, the base is kept.
        weight = cosine / np.where(abs(denominator) < 1e-6, np.inf, denominator)
        return group.combine_offsets(weight.repeat(count, -1))
