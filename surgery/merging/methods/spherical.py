"""Interpolation on a sphere. Each result is a weighted sum of the inputs, with weights from their Gram matrix."""

__lazy_modules__ = ["numpy"]

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ledger import Json
from surgery.merging.methods.base import WEIGHT, MergeMethod, find_unit_weight, normalize_weights
from surgery.merging.parameters import Parameter
from surgery.merging.tensor_group import TensorGroup


def _compute_slerp_weights(gram: Any, t: float, min_norm: float, max_cosine: float) -> Any:
    """Shoemake's weights, `[..., 2]`, from `gram` of `[..., 2, 2]`. Nearly collinear pairs get linear weights."""
    norms = np.sqrt(np.diagonal(gram, axis1=-2, axis2=-1)).clip(min=min_norm)
    cosine = (gram[..., 0, 1] / norms.prod(-1))[..., None]
    is_linear, fractions = abs(cosine) > max_cosine, np.array([1 - t, t])
    angle = np.arccos(np.where(is_linear, 0, cosine))
    return np.where(is_linear, fractions, np.sin(fractions * angle) / np.sin(angle))


class _Sphere:
    """Vectors in the span of the normalised inputs, represented by their coefficients."""

    def __init__(self, gram: Any, norms: Any) -> None:
        self._cosines = gram / np.outer(norms, norms)

    def compute_norm(self, vector: Any) -> float:
        return math.sqrt(max(vector @ self._cosines @ vector, 0))

    def compute_mean_tangent(self, point: Any, weights: Any, min_angle: float = 0) -> Any:
        """The weighted sum of the inputs' logarithmic maps at `point`."""
        cosines = (self._cosines @ point).clip(-1, 1)
        angles = np.arccos(cosines)
        # An antipodal input has no direction, and an angle over its sine is 1 in the limit of 0.
        scales = weights * (angles >= min_angle) / np.sinc(np.where(cosines > 1e-12 - 1, angles, 0) / np.pi)
        return scales - (scales @ cosines) * point

    def move_point(self, point: Any, tangent: Any) -> Any:
        """The exponential map."""
        length = self.compute_norm(tangent)
        return math.cos(length) * point + np.sinc(length / np.pi) * tangent


class Slerp(MergeMethod):
    name = "slerp"
    max_models = 1
    parameters = (Parameter("t", float),)

    def merge(self, group: TensorGroup, parameters: Json) -> Any:
        pair = replace(group, has_base=False)
        return pair.combine_offsets(_compute_slerp_weights(pair.compute_gram(), parameters["t"], 1e-8, 0.9995))

    def find_copied_input(self, parameters: Json, input_count: int, has_base: bool) -> int | None:
        return find_unit_weight([1 - parameters["t"], parameters["t"]])


class NuSlerp(MergeMethod):
    """Between two models, or between their offsets from a base, over whole tensors or one vector at a time."""

    name = "nuslerp"
    base = "optional"
    min_models = max_models = 2
    parameters = (WEIGHT, Parameter("nuslerp_row_wise", bool, False), Parameter("nuslerp_flatten", bool, True))

    def merge(self, group: TensorGroup, parameters: Json) -> Any:
        first, second = parameters["weight"]
        t = second / (first + second) if abs(first + second) >= 1e-6 else 0.5
        by_row = not parameters["nuslerp_flatten"]

        def interpolate(vectors: TensorGroup) -> Any:
            return vectors.combine_offsets(_compute_slerp_weights(vectors.compute_gram(by_row), t, 1e-7, 1 - 1e-12))

        return group.apply_along_axis(0 if by_row and parameters["nuslerp_row_wise"] else -1, interpolate)


class MultiSlerp(MergeMethod):
    """A weighted mean in the tangent space at the inputs' normalised Euclidean mean."""

    name = "multislerp"
    base = "optional"
    parameters = (WEIGHT, Parameter("normalize_weights", bool, True), Parameter("eps", float, 1e-8, minimum=1e-30))

    def merge(self, group: TensorGroup, parameters: Json) -> Any:
        weights = parameters["weight"]
        weights = np.array(normalize_weights(weights) if parameters["normalize_weights"] else weights, float)
        gram = group.compute_gram()
        norms = np.sqrt(gram.diagonal())
        sphere = _Sphere(gram, norms + parameters["eps"])
        if (mean_norm := sphere.compute_norm(weights)) < parameters["eps"]:
            return group.combine_offsets(weights)
        mean = weights / mean_norm
        point = sphere.move_point(mean, sphere.compute_mean_tangent(mean, weights))
        return group.combine_offsets(point * (weights @ norms) / (norms + parameters["eps"]))

    def find_copied_input(self, parameters: Json, input_count: int, has_base: bool) -> int | None:
        return input_count - 1 if input_count - has_base == 1 else None

    def validate(self, parameters: Json) -> None:
        if parameters["normalize_weights"]:
            normalize_weights(parameters["weight"])


class Karcher(MergeMethod):
    """The Riemannian mean of the inputs' directions, at the mean of their norms."""

    name = "karcher"
    base = "ignored"
    parameters = (Parameter("max_iter", int, 10, minimum=0, maximum=10_000), Parameter("tol", float, 1e-5, minimum=0))

    def merge(self, group: TensorGroup, parameters: Json) -> Any:
        gram, tolerance = group.compute_gram(), parameters["tol"]
        norms = np.sqrt(gram.diagonal())
        if not (is_nonzero := norms > tolerance).any():
            return group.combine_offsets(np.zeros(len(norms)))
        divisors, weights = np.where(is_nonzero, norms, 1), is_nonzero / is_nonzero.sum()
        sphere = _Sphere(gram, divisors)
        mean_norm = sphere.compute_norm(weights)
        point = weights / mean_norm if mean_norm > tolerance else np.eye(len(norms))[is_nonzero.argmax()]
        for _ in range(int(parameters["max_iter"])):
            tangent = sphere.compute_mean_tangent(point, weights, min_angle=tolerance)
            if sphere.compute_norm(tangent) < tolerance:
                break
            point = sphere.move_point(point, tangent)
            point /= sphere.compute_norm(point)
        return group.combine_offsets(point * norms.mean() / divisors)

    def find_copied_input(self, parameters: Json, input_count: int, has_base: bool) -> int | None:
        return 0 if input_count == 1 else None
