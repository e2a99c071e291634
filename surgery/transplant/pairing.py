"""Find the source of each tensor that a step replaces, when the names differ: by pattern, or by layer."""

__lazy_modules__ = ["surgery.transplant.config_updates"]

from collections.abc import Sequence
from contextlib import suppress

from ledger import UsageError
from surgery.architectures.tensor_names import is_in_component
from surgery.transplant.config_updates import get_adapter
from surgery.transplant.draft import Draft, Tensors, pair_tensors
from surgery.transplant.selectors import Patterns, match_names, to_list


def pair_renamed(draft: Draft, source: Draft, patterns: Patterns, to: str) -> Tensors:
    """For each tensor of `draft` that matches `to`, the one of `source` that has the same text at the `*`."""
    targets, (pattern, *others) = draft.select_tensors(to), to_list(patterns)
    if others or pattern.count("*") != to.count("*") or to.count("*") > 1 or set("?[") & set(pattern):
        raise UsageError("with `to`, give one name, or one pattern with a single * that `to` has as well")
    available = source.tensors if match_names(pattern, source.tensors) else source.rename_for(draft)
    source.require_match(pattern, available)
    prefix, _, suffix = pattern.partition("*")
    renamed = {
        to.replace("*", name.removeprefix(prefix).removesuffix(suffix)): available[name]
        for name in match_names(pattern, available)
    }
    return pair_tensors(targets, renamed, source)


def pair_components(
    draft: Draft, source: Draft, layer_pairs: Sequence[tuple[int, int]], component: str, patterns: Patterns = "*"
) -> Tensors:
    """For each tensor of a target layer's `component` that matches `patterns`, that of the pair's source layer."""
    source_layers, target_layers = source.list_layers(), draft.list_layers()
    paired: Tensors = {}
    for source_index, target_index in layer_pairs:
        prefix = draft.get_layer_prefix(target_index)
        targets = _select_component(draft, target_index, target_layers[target_index], component)
        if not targets:
            raise UsageError(f"layer {target_index} of {draft.name} has no {component}")
        available = _select_component(source, source_index, source_layers[source_index], component)
        sides = ({prefix + suffix: value for suffix, value in side.items()} for side in (targets, available))
        targets, available = ({name: side[name] for name in match_names(patterns, side)} for side in sides)
        paired |= pair_tensors(targets, available, source)
    return paired


def _select_component(draft: Draft, index: int, layer: Tensors, component: str) -> Tensors:
    """The tensors of a layer's `ffn`, its `attention` or the whole `layer`."""
    suffixes = {suffix for suffix in layer if is_in_component(component, suffix)}
    matrices = (suffix for suffix, expression in layer.items() if len(expression.shape) > 1 and suffix not in suffixes)
    # Building the model imports torch, so it is consulted only about matrices whose names don't give their role.
    if any(not is_in_component("ffn", suffix) and not is_in_component("attention", suffix) for suffix in matrices):
        with suppress(UsageError):  # A quantised model, or one that transformers lacks, has only its names.
            names = get_adapter(draft).list_component_tensors(index, component, draft.tensors)
            suffixes.update(name.removeprefix(draft.get_layer_prefix(index)) for name in names)
    return {suffix: expression for suffix, expression in layer.items() if suffix in suffixes}
