"""A method's parameters, and mergekit's settings for them: a value, a gradient over layers, or a list of filters."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from ledger import UsageError
from surgery.architectures.tensor_names import HEAD_NAMES

MAX_MAGNITUDE = 1e6

type Value = bool | int | float


class Parameter(NamedTuple):
    """A parameter of a merge method. One without a `default` is required."""

    name: str
    type: type[Value]
    default: Value | None = None
    per_model: bool = False
    minimum: float = -MAX_MAGNITUDE
    maximum: float = MAX_MAGNITUDE

    def parse_value(self, value: object) -> Value:
        try:
            # YAML 1.1 reads 1e-4 as a string, and its notation for numbers is wider than msgspec's.
            number = float(value) if isinstance(value, str) and self.type is not bool else value
            parsed: Value = msgspec.convert(number, self.type, strict=False)
        except (ValueError, msgspec.ValidationError):
            expected = {bool: "true or false", int: "an integer", float: "a number"}[self.type]
            raise UsageError(f"`{self.name}` is {value!r:.60}, and must be {expected}") from None
        if not self.minimum <= parsed <= self.maximum:
            raise UsageError(f"`{self.name}` is {parsed}, and must be from {self.minimum:g} to {self.maximum:g}")
        return parsed


class Rule(NamedTuple):
    """A gradient for the tensors whose names contain `filter`. A constant is a gradient of one value."""

    filter: str
    values: list[Value]

    def interpolate(self, position: float) -> Value:
        """The value at `position`, from 0 for the first layer to 1 for the last. Only floats are interpolated."""
        index, fraction = divmod(position * (len(self.values) - 1), 1)
        value = self.values[int(index)]
        return (
            (1 - fraction) * value + fraction * self.values[int(index) + 1]
            if fraction and type(value) is float
            else value
        )


type Scope = dict[str, list[Rule]]
"""One parsed `parameters` mapping."""


class _ConditionalValue(msgspec.Struct, forbid_unknown_fields=True):
    value: Any
    filter: str | None = None


def parse_setting(parameter: Parameter, setting: Any) -> list[Rule]:
    items = setting if isinstance(setting, list) else [setting]
    if not any(isinstance(item, Mapping) for item in items):
        items = [{"value": items}]
    try:
        conditions = msgspec.convert(items, list[_ConditionalValue])
    except msgspec.ValidationError as error:
        raise UsageError(f"`{parameter.name}` isn't a list of `filter` and `value`: {error}") from None
    rules = []
    for condition in conditions:
        values = condition.value if isinstance(condition.value, list) else [condition.value]
        if not values:
            raise UsageError(f"`{parameter.name}` is an empty list")
        name_filter = "" if condition.filter in (None, "*") else str(condition.filter)
        rules.append(Rule(name_filter, [parameter.parse_value(value) for value in values]))
    return rules


def require_matching_filters(scopes: Iterable[Scope], tensor_names: Collection[str]) -> None:
    """Raise `UsageError` for a filter that selects nothing, as a misspelt one would. A tied head counts as present."""
    names = "\n".join([*HEAD_NAMES, *tensor_names])
    for key, rule in ((key, rule) for scope in scopes for key, rules in scope.items() for rule in rules):
        if rule.filter not in names:
            raise UsageError(
                f"the `filter` {rule.filter!r} of `{key}` is part of no tensor's name: "
                f"the names look like {max(tensor_names, key=len)}"
            )


def resolve_parameter(parameter: Parameter, scopes: Iterable[Scope], tensor_name: str, position: float) -> Value:
    """The value of the first rule that matches, in the first of `scopes` that has one, or else the default."""
    for scope in scopes:
        for rule in scope.get(parameter.name, ()):
            if rule.filter in tensor_name:
                return rule.interpolate(position)
    if parameter.default is None:
        raise UsageError(f"the parameter `{parameter.name}` has no value for {tensor_name}")
    return parameter.default
