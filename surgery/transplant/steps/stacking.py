"""Steps that change which layers a model has, and its config with them."""

__lazy_modules__ = ["surgery.transplant.config_updates"]

from collections.abc import Sequence
from typing import ClassVar

from ledger import UsageError
from surgery.architectures.config import has_uniform_layers, set_depth
from surgery.architectures.tensor_names import is_legacy_buffer
from surgery.transplant.config_updates import restack_config
from surgery.transplant.draft import Draft, Tensors, pair_tensors
from surgery.transplant.layer_tables import find_source_blocks, iter_layer_tables
from surgery.transplant.selectors import Indices, parse_indices, to_list
from surgery.transplant.steps.base import Step, StepContext

MAX_LAYERS = 4096

LayerSource = tuple[Draft, int]


class StackLayers(Step, tag="stack", frozen=True):
    layers: Indices
    """The new stack, bottom first. "name:0-5" takes layers from a donor."""
    cast: bool = False
    changes_stack: ClassVar[bool] = True

    def apply(self, context: StepContext) -> None:
        layer_sources: list[LayerSource] = []
        for item in to_list(self.layers):
            donor_name, _, selection = str(item).rpartition(":")
            source = context.get_donor(donor_name.strip() or None)
            layer_sources += [(source, layer) for layer in parse_indices(selection, source.depth, "layer")]
            require_layer_count(len(layer_sources))
        restack_layers(context.draft, layer_sources, self.cast)


class DropLayers(Step, tag="drop_layers", frozen=True):
    layers: Indices
    changes_stack: ClassVar[bool] = True

    def apply(self, context: StepContext) -> None:
        draft = context.draft
        dropped = set(parse_indices(self.layers, draft.depth, "layer"))
        restack_layers(draft, [(draft, layer) for layer in range(draft.depth) if layer not in dropped], False)


def require_layer_count(count: int) -> None:
    if not 1 <= count <= MAX_LAYERS:
        raise UsageError(f"the model would have {count:,} layers, and must have 1 to {MAX_LAYERS:,}")


def restack_layers(draft: Draft, layer_sources: Sequence[LayerSource], allow_cast: bool) -> None:
    """Replace the layers of `draft` with these, bottom first. Layers for multi-token prediction stay on top."""
    require_layer_count(len(layer_sources))
    layers = {source: source.list_layers() for source in {draft, *(source for source, _ in layer_sources)}}
    if list(layer_sources) == [(draft, layer) for layer in range(len(layers[draft]))]:
        return
    stacked: Tensors = {}
    for index, (source, layer) in enumerate(layer_sources):
        prefix, tensors = draft.get_layer_prefix(index), layers[source][layer]
        if source is not draft:
            template = _find_closest_layer(layers[draft], tensors)
            tensors = {
                suffix: draft.adapt_tensor(prefix + suffix, expression, source, template[suffix], allow_cast)
                for suffix, expression in pair_tensors(template, tensors, source, prefix).items()
            }
        stacked |= {prefix + suffix: expression for suffix, expression in tensors.items()}
    stored_layers = draft.list_layers(with_auxiliary=True)
    for index, tensors in enumerate(stored_layers[len(layers[draft]) :], len(layer_sources)):
        stacked |= {draft.get_layer_prefix(index) + suffix: expression for suffix, expression in tensors.items()}
    for table in iter_layer_tables(draft):
        blocks = {source: find_source_blocks(draft, table, source, allow_cast) for source in layers}
        stacked[table.name] = table.join_blocks([blocks[source][layer] for source, layer in layer_sources])
    if all(has_uniform_layers(source.config) for source in layers):
        if layer_types := draft.config.get("layer_types"):
            draft.config["layer_types"] = layer_types[:1] * len(layer_sources)
        set_depth(draft.config, len(layer_sources))
    else:
        restack_config(draft, layer_sources)
    replaced = {draft.get_layer_prefix(index) + suffix for index, layer in enumerate(stored_layers) for suffix in layer}
    draft.tensors = {name: expression for name, expression in draft.tensors.items() if name not in replaced} | stacked


def _find_closest_layer(layers: list[Tensors], tensors: Tensors) -> Tensors:
    """The layer whose names, then shapes, differ least from those of `tensors`. A hybrid has several types."""

    def count_differences(layer: Tensors) -> tuple[int, int]:
        name_count = sum(not is_legacy_buffer(f".{suffix}") for suffix in layer.keys() ^ tensors.keys())
        return name_count, sum(layer[suffix].shape != tensors[suffix].shape for suffix in layer.keys() & tensors.keys())

    return min(layers, key=count_differences)
