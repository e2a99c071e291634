"""Steps that compute new values. No certificate can cover these, so the ledger measures their drift."""

__lazy_modules__ = ["numpy", "surgery.transplant.evaluation"]

import hashlib
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, field

from ledger import DTYPES, UsageError
from surgery.architectures.config import set_dtype
from surgery.merging.backends import Backend
from surgery.transplant.casts import CAST, cast_expression, parse_dtype
from surgery.transplant.draft import Draft, Tensors
from surgery.transplant.evaluation import create_zeros, map_elementwise
from surgery.transplant.expressions import Computed, Expression, Operation
from surgery.transplant.layer_tables import find_source_blocks, iter_layer_tables
from surgery.transplant.pairing import pair_components, pair_renamed
from surgery.transplant.selectors import Indices, Patterns, match_names, pair_layers, parse_indices
from surgery.transplant.steps.base import Seed, Step, StepContext


def _add_noise(expression: Computed, operands: list[Any], _: Backend) -> Any:
    settings = expression.settings
    stream = int.from_bytes(hashlib.sha256(settings["stream"].encode()).digest(), "big")

    def add_to_block(block_index: int, block: Any) -> Any:
        rng = np.random.Generator(np.random.PCG64([stream, block_index, settings["seed"]]))
        return block + settings["std"] * rng.standard_normal(len(block), np.float32)

    return map_elementwise(expression, operands, add_to_block)


def _interpolate(expression: Computed, operands: list[Any], _: Backend) -> Any:
    weight = expression.settings["weight"]
    return map_elementwise(expression, operands, lambda _, first, second: (1 - weight) * first + weight * second)


def _scale(expression: Computed, operands: list[Any], _: Backend) -> Any:
    return map_elementwise(expression, operands, lambda _, block: expression.settings["factor"] * block)


ZERO = Operation("zero", lambda expression, *_: create_zeros(expression))
NOISE = Operation("noise", _add_noise)
SCALE = Operation("scale", _scale)
INTERPOLATE = Operation("interpolate", _interpolate)


class Cast(Step, tag="cast", frozen=True):
    dtype: str
    tensors: Patterns = "*"
    operations: ClassVar[tuple[Operation, ...]] = (CAST,)

    def apply(self, context: StepContext) -> None:
        draft, dtype = context.draft, parse_dtype(self.dtype)
        for name, expression in draft.select_weights(self.tensors).items():
            draft.tensors[name] = cast_expression(expression, dtype)
        # The loader converts to the config's dtype, which would undo the cast.
        if {expression.dtype for expression in draft.select_weights("*").values()} == {dtype}:
            set_dtype(draft.config, str(DTYPES[dtype][1]))


class Zero(Step, tag="zero", frozen=True):
    tensors: Patterns
    operations: ClassVar[tuple[Operation, ...]] = (ZERO,)

    def apply(self, context: StepContext) -> None:
        for name, current in context.draft.select_weights(self.tensors).items():
            context.draft.tensors[name] = Computed(current.dtype, current.shape, ZERO, {})


class Noise(Step, tag="noise", frozen=True):
    tensors: Patterns
    std: Annotated[float, Meta(gt=0, le=1e30)]
    seed: Seed = 0
    operations: ClassVar[tuple[Operation, ...]] = (NOISE,)

    def apply(self, context: StepContext) -> None:
        for name, current in context.draft.select_weights(self.tensors).items():
            settings = {"std": self.std, "seed": self.seed, "stream": name}
            context.draft.tensors[name] = Computed(current.dtype, current.shape, NOISE, settings, (current,))


class Scale(Step, tag="scale", frozen=True):
    tensors: Patterns
    factor: Annotated[float, Meta(ge=-1e30, le=1e30)]
    operations: ClassVar[tuple[Operation, ...]] = (SCALE,)

    def apply(self, context: StepContext) -> None:
        for name, current in context.draft.select_weights(self.tensors).items():
            settings = {"factor": self.factor}
            context.draft.tensors[name] = Computed(current.dtype, current.shape, SCALE, settings, (current,))


class Interpolate(Step, tag="interpolate", kw_only=True, frozen=True):
    tensors: Patterns | None = None
    weight: Annotated[float, Meta(ge=-1e6, le=1e6)]
    donor: str | None = field(name="from", default=None)
    layers: Indices | None = None
    to: Indices | None = None
    """With `layers`, the layers that change. Without it, a pattern for the tensors that change, as in `copy`."""
    operations: ClassVar[tuple[Operation, ...]] = (INTERPOLATE, CAST)

    def apply(self, context: StepContext) -> None:
        draft, source = context.draft, context.get_donor(self.donor)
        if self.donor is None and self.to is None:
            raise UsageError("give `from` or `to`: without them, each tensor would be interpolated with itself")
        source.require_unquantized()
        results: Tensors = {}
        if self.layers is not None:
            layer_pairs = pair_layers(parse_indices(self.layers, source.depth, "layer"), self.to, draft.depth)
            counterparts = pair_components(draft, source, layer_pairs, "layer", self.tensors or "*")
            results = self._interpolate_tables(draft, source, layer_pairs)
        elif self.tensors is None or not isinstance(self.to, str | None):
            raise UsageError("give `layers`, or else `tensors` and optionally a pattern in `to`")
        elif self.to is None:
            counterparts = draft.find_counterparts(source, self.tensors)
        else:
            counterparts = pair_renamed(draft, source, self.tensors, self.to)
        patterns = self.to if self.layers is None and isinstance(self.to, str) else self.tensors or "*"
        for name, current in draft.select_weights(patterns).items():
            if name in counterparts:
                draft.adapt_tensor(name, counterparts[name], source, current, allow_cast=True)
                results[name] = self._interpolate(current, counterparts[name])
        if not results:
            raise UsageError(f"{patterns} matches no weights of the layers that would change")
        draft.tensors.update(results)

    def _interpolate(self, own: Expression, other: Expression) -> Expression:
        return Computed(own.dtype, own.shape, INTERPOLATE, {"weight": self.weight}, (own, other))

    def _interpolate_tables(self, draft: Draft, source: Draft, layer_pairs: list[tuple[int, int]]) -> Tensors:
        results = {}
        for table in iter_layer_tables(draft):
            if match_names(self.tensors or "*", [table.name]):
                source_blocks, blocks = find_source_blocks(draft, table, source, allow_cast=True), list(table.blocks)
                own = table.join_blocks([blocks[target] for _, target in layer_pairs])
                mixed = self._interpolate(own, table.join_blocks([source_blocks[layer] for layer, _ in layer_pairs]))
                for (_, target), block in zip(layer_pairs, table.split_blocks(mixed), strict=True):
                    blocks[target] = block
                results[table.name] = table.join_blocks(blocks)
        return results
