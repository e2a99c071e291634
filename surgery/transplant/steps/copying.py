"""Steps that replace the model's tensors with a donor's: by pattern, or one component of a layer at a time."""

from surgery.transplant.layer_tables import find_source_blocks, iter_layer_tables
from surgery.transplant.pairing import pair_components, pair_renamed
from surgery.transplant.selectors import Indices, Patterns, pair_layers, parse_indices
from surgery.transplant.steps.base import DonorStep, StepContext


class CopyTensors(DonorStep, tag="copy", frozen=True):
    tensors: Patterns
    to: str | None = None

    def apply(self, context: StepContext) -> None:
        draft, source = context.draft, context.get_donor(self.donor)
        if self.to is None:
            copies = draft.find_counterparts(source, self.tensors)
        else:
            copies = pair_renamed(draft, source, self.tensors, self.to)
        for name, expression in copies.items():
            draft.tensors[name] = draft.adapt_tensor(name, expression, source, draft.tensors[name], self.cast)


class _CopyComponent(DonorStep, frozen=True):
    """Copies the component that `op` names."""

    layers: Indices
    to: Indices | None = None

    def apply(self, context: StepContext) -> None:
        draft, source = context.draft, context.get_donor(self.donor)
        layer_pairs = pair_layers(parse_indices(self.layers, source.depth, "layer"), self.to, draft.depth)
        copies = {
            name: draft.adapt_tensor(name, expression, source, draft.tensors[name], self.cast)
            for name, expression in pair_components(draft, source, layer_pairs, self.op).items()
        }
        for table in iter_layer_tables(draft) if self.op == "layer" else ():
            source_blocks, blocks = find_source_blocks(draft, table, source, self.cast), list(table.blocks)
            for source_index, target_index in layer_pairs:
                blocks[target_index] = source_blocks[source_index]
            copies[table.name] = table.join_blocks(blocks)
        draft.tensors.update(copies)


class CopyLayer(_CopyComponent, tag="layer", frozen=True):
    pass


class CopyFfn(_CopyComponent, tag="ffn", frozen=True):
    pass


class CopyAttention(_CopyComponent, tag="attention", frozen=True):
    pass
