"""Tensors outside the stack with a block of rows or columns for each layer, such as Gemma's per-layer embeddings."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ledger import UsageError
from surgery.architectures.tensor_names import get_per_layer_axis
from surgery.data.vocabulary import require_same_vocabulary
from surgery.transplant.casts import match_dtype
from surgery.transplant.draft import Draft
from surgery.transplant.expressions import Expression, Slice, join_slices, split_slices


class LayerTable(NamedTuple):
    name: str
    axis: int
    blocks: list[list[Slice]]
    """The slices that belong to each layer."""

    def join_blocks(self, blocks: Sequence[Sequence[Slice]]) -> Expression:
        """A repeated block has no certificate, so the result is then measured."""
        return join_slices([item for block in blocks for item in block], self.axis, allow_repeats=True)

    def split_blocks(self, expression: Expression) -> list[list[Slice]]:
        slices, size = split_slices(expression, self.axis), len(self.blocks[0])
        return [slices[start : start + size] for start in range(0, len(slices), size)]


def iter_layer_tables(draft: Draft) -> Iterator[LayerTable]:
    for name, expression in list(draft.tensors.items()):
        if (axis := get_per_layer_axis(name)) is not None:
            slices, depth = split_slices(expression, axis), draft.depth
            if not slices or len(slices) % depth:
                raise UsageError(f"{name} is {expression}, which doesn't divide among {depth} layers")
            size = len(slices) // depth
            yield LayerTable(name, axis, [slices[layer * size : (layer + 1) * size] for layer in range(depth)])


def find_source_table(draft: Draft, table: LayerTable, source: Draft) -> LayerTable:
    """The table of `source` that corresponds to `table` of `draft`. Raises `UsageError` if it is incompatible."""
    counterpart = next((other for other in iter_layer_tables(source) if other.axis == table.axis), None)
    if counterpart is None:
        raise UsageError(f"{source.name} has no tensor for {table.name}")
    # The depths may differ, so only one block of each is compared.
    source_block, block = (item.join_blocks(item.blocks[:1]) for item in (counterpart, table))
    draft.require_compatible(table.name, source_block, source, block)
    if table.axis == 1 and source.donor is not draft.donor:  # It has a row for each token.
        require_same_vocabulary(draft.donor, source.donor)
    return counterpart


def find_source_blocks(draft: Draft, table: LayerTable, source: Draft, allow_cast: bool) -> list[list[Slice]]:
    """The blocks of `find_source_table`'s result, in the dtype of `table`."""
    if source is draft:
        return table.blocks
    expression = source.tensors[find_source_table(draft, table, source).name]
    return table.split_blocks(match_dtype(table.name, expression, draft.tensors[table.name].dtype, allow_cast))
