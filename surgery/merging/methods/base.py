"""The interface of a merge method."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

from ledger import Json, UsageError
from surgery.merging.parameters import Parameter, Scope, parse_setting
from surgery.merging.tensor_group import TensorGroup

MAX_MODELS = 64

WEIGHT = Parameter("weight", float, per_model=True)
# In mergekit this saves memory and changes no result, so configs carry it from one method to another.
_INT8_MASK = Parameter("int8_mask", bool)


class MergeMethod(ABC):
    """A function from one tensor of several models to the merged tensor.

    To add a method, subclass this and list an instance in `registry.METHODS`. It is then a `merge_method` and a recipe
    step, and tests/surgery/merging/test_methods.py runs on it and requires a reference implementation.

    In the `parameters` that the methods take, a per-model parameter is a list, without an entry for the base.

    Attributes:
        base: Whether the method measures from a base model. If `ignored`, a config's base is one more model.
        min_models, max_models: The number of inputs, without the base.
    """

    name: str
    parameters: tuple[Parameter, ...] = ()
    base: Literal["required", "optional", "ignored"] = "required"
    min_models = 1
    max_models = MAX_MODELS

    @abstractmethod
    def merge(self, group: TensorGroup, parameters: Json) -> Any:
        """The merged NumPy array. It must be the same on every backend: see `surgery.merging.backends`."""

    def find_copied_input(self, parameters: Json, input_count: int, has_base: bool) -> int | None:
        """The index of the input that `merge` would return unchanged, which is then copied and certified."""
        return None

    def validate(self, parameters: Json) -> None:  # noqa: B027
        """Raise `UsageError` if values that are each in range conflict."""

    def require_inputs(self, model_count: int, has_base: bool) -> None:
        if self.base == "required" and not has_base:
            raise UsageError(f"{self.name} needs a `base_model`")
        if not self.min_models <= model_count <= self.max_models:
            expected = f"{self.min_models}{f' to {self.max_models}' * (self.max_models > self.min_models)}"
            besides = " besides the base" * has_base
            raise UsageError(f"{self.name} takes {expected} model{'s' * (expected != '1')}{besides}, not {model_count}")

    def parse_scope(self, settings: Mapping[str, Any] | None, of_model: bool = False) -> Scope:
        """Parse a `parameters` mapping. With `of_model` it is one model's. Raises `UsageError` for an unused key."""
        known = {parameter.name: parameter for parameter in self.parameters}
        scope = {}
        for name, setting in (settings or {}).items():
            if name == _INT8_MASK.name:
                parse_setting(_INT8_MASK, setting)
            elif name not in known:
                raise UsageError(f"{self.name} has no parameter `{name}`: it takes {', '.join(known) or 'none'}")
            elif of_model and not known[name].per_model:
                raise UsageError(f"`{name}` applies to the whole merge: move it out of the model's `parameters`")
            else:
                scope[name] = parse_setting(known[name], setting)
        return scope


def find_unit_weight(weights: list[float]) -> int | None:
    """The index of the one weight that isn't 0, if it is 1."""
    return weights.index(1) if 1 in weights and weights.count(0) == len(weights) - 1 else None


def normalize_weights(weights: list[float]) -> list[float]:
    if abs(total := sum(weights)) < 1e-8:
        raise UsageError(f"`weight` is {weights}, whose sum is 0 and so can't be normalised")
    return [weight / total for weight in weights]
