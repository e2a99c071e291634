"""Each merge method as an operation, and as a step whose `op` is the method's name."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
from msgspec import Meta, field

from ledger import Json, UsageError
from surgery.merging.backends import Backend
from surgery.merging.config import Settings
from surgery.merging.methods.base import MergeMethod
from surgery.merging.methods.registry import METHODS
from surgery.merging.parameters import Scope, require_matching_filters, resolve_parameter
from surgery.merging.tensor_group import TensorGroup
from surgery.transplant.casts import CAST, cast_expression
from surgery.transplant.expressions import Computed, Expression, Operation
from surgery.transplant.selectors import Patterns
from surgery.transplant.steps.base import Seed, Step, StepContext


def _compute_merge(expression: Computed, operands: list[Any], backend: Backend) -> Any:
    settings = expression.settings
    seed = int.from_bytes(hashlib.sha256(settings["stream"].encode()).digest()), settings["seed"]
    group = TensorGroup(operands, expression.dtype, backend, settings["has_base"], settings["working_dtype"], seed)
    return METHODS[expression.operation.name].merge(group, settings["parameters"])


class MergeInput(NamedTuple):
    expression: Expression
    name: str
    """The tensor's name in this input, which the filters of per-model parameters are matched against."""
    scope: Scope


@dataclass(frozen=True)
class TensorMerger:
    """Builds the expression that merges one tensor.

    Attributes:
        scopes: The parameters that apply to all inputs, most specific first.
        has_base: Whether the first input is the base.
        dtype, out_dtype: As in a merge config. By default the widest of the inputs' dtypes.
    """

    method: MergeMethod
    scopes: Sequence[Scope]
    has_base: bool
    seed: int
    dtype: str | None = None
    out_dtype: str | None = None

    def merge_tensor(self, name: str, position: float, inputs: Sequence[MergeInput]) -> Expression:
        """`position` is the tensor's on a gradient, from 0 to 1."""
        parameters = self._resolve_parameters(name, position, inputs[self.has_base :])
        self.method.validate(parameters)
        dtype = self.dtype or promote_dtypes(item.expression.dtype for item in inputs)
        out_dtype = self.out_dtype or dtype
        # Only a cast that shortens the significand changes the values by more than the result's own rounding.
        operands = [
            cast_expression(item.expression, dtype) if _is_narrowing(item.expression.dtype, dtype) else item.expression
            for item in inputs
        ]
        copied = self.method.find_copied_input(parameters, len(inputs), self.has_base)
        if copied is not None or 0 in operands[0].shape:
            return cast_expression(operands[copied or 0], out_dtype)
        settings = {"parameters": parameters, "has_base": self.has_base, "working_dtype": dtype}
        settings |= {"seed": self.seed, "stream": name}
        operation = Operation(self.method.name, _compute_merge)
        return Computed(out_dtype, operands[0].shape, operation, settings, tuple(operands))

    def _resolve_parameters(self, name: str, position: float, models: Sequence[MergeInput]) -> Json:
        return {
            parameter.name: (
                [resolve_parameter(parameter, [model.scope, *self.scopes], model.name, position) for model in models]
                if parameter.per_model
                else resolve_parameter(parameter, self.scopes, name, position)
            )
            for parameter in self.method.parameters
        }


def promote_dtypes(dtypes: Iterable[str]) -> str:
    """The narrowest floating-point dtype that holds all of `dtypes`."""
    distinct = set(dtypes)
    return distinct.pop() if len(distinct) == 1 else "F64" if "F64" in distinct else "F32"


def _is_narrowing(source: str, target: str) -> bool:
    order = ("BF16", "F16", "F32", "F64")
    return order.index(target) < order.index(source)


class StepModel(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    donor: str | None = field(name="from", default=None)
    parameters: Settings = None


class _MergeStep(Step, frozen=True):
    models: Annotated[list[str | StepModel], Meta(min_length=1)]
    """Donors' names, or tables with `from` and `parameters`. A table without `from` is the model itself."""
    base: str | None = None
    """A donor's name. By default the model itself, for a method that needs a base."""
    parameters: Settings = None
    tensors: Patterns = "*"
    seed: Seed = 0

    def apply(self, context: StepContext) -> None:
        draft, method = context.draft, METHODS[self.op]
        if self.base and method.base == "ignored":
            raise UsageError(f"{method.name} takes no `base`: list {self.base} in `models`")
        has_base = bool(self.base) or method.base == "required"
        method.require_inputs(len(self.models), has_base)
        models = [StepModel(model) if isinstance(model, str) else model for model in self.models]
        models[:0] = [StepModel(self.base)] * has_base
        sources = [context.get_donor(model.donor) for model in models]
        counterparts = [draft.find_counterparts(source, self.tensors) for source in sources]
        scopes = [method.parse_scope(model.parameters, of_model=True) for model in models]
        shared_scope, positions = method.parse_scope(self.parameters), draft.compute_layer_positions()
        require_matching_filters([shared_scope, *scopes], draft.tensors)
        for source in sources:
            source.require_unquantized()
        merger = TensorMerger(method, [shared_scope], has_base, self.seed)
        for name, current in draft.select_weights(self.tensors).items():
            if draft.is_unused(name) and any(name not in tensors for tensors in counterparts):
                continue
            for source, tensors in zip(sources, counterparts, strict=True):
                draft.adapt_tensor(name, tensors[name], source, current, allow_cast=True)
            inputs = [
                MergeInput(tensors[name], name, scope) for tensors, scope in zip(counterparts, scopes, strict=True)
            ]
            draft.tensors[name] = replace(merger, out_dtype=current.dtype).merge_tensor(name, positions[name], inputs)


def _define_step(name: str) -> type[Step]:
    class MethodStep(_MergeStep, tag=name, frozen=True):
        operations: ClassVar[tuple[Operation, ...]] = (Operation(name, _compute_merge), CAST)

    return MethodStep


MERGE_STEPS = [_define_step(name) for name in METHODS]
