"""The settings of `config.json` that describe layers by their index, for a stack of layers taken from other stacks."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ledger import Json, UsageError

# Settings whose value is a list of layer indices.
_INDEX_KEYS = ("attn_layer_indices", "mlp_only_layers", "cross_attention_layers", "full_attn_idxs", "moe_layers")
# Lists whose length may equal the depth by coincidence.
_NOT_PER_LAYER = re.compile("architectures|token|_limit|mtp|(ssm|mlp)_multipliers")
# Candidates for the number of dense layers below the first layer with experts.
_DENSE_COUNT_KEY = re.compile("dense_(replace|layers|first)|moe_layer_start")


class StackSettings(NamedTuple):
    """One model's resolved text config, and the structure that transformers builds from it."""

    name: str
    settings: Json
    has_experts: Sequence[bool]
    reuses_keys_and_values: Sequence[bool]

    @property
    def depth(self) -> int:
        return len(self.has_experts)


type LayerSources = Sequence[tuple[StackSettings, int]]


def restack_settings(target: StackSettings, layers: LayerSources) -> Json:
    """The settings of `target` that give each of `layers` what it had in its source.

    Some stacks have no such settings, such as one with a dense layer above DeepSeek's experts. The caller must check
    the model that is built from the result.
    """
    updates: Json = {}
    for key, value in target.settings.items():
        if key in _INDEX_KEYS and value is not None:
            updates[key] = _list_indices([layer in (source.settings.get(key) or ()) for source, layer in layers])
        elif key == "per_layer_config" and value is not None:
            overrides = (_get_overrides(source, layer) for source, layer in layers)
            updates[key] = {str(index): fields for index, fields in enumerate(overrides) if fields}
        elif _is_per_layer(key, value, target.depth):
            for source, _ in layers:
                if not _is_per_layer(key, source.settings.get(key), source.depth):
                    raise UsageError(f"{target.name} sets {key} for each layer, and {source.name} doesn't")
            values = [source.settings[key][layer] for source, layer in layers]
            updates[key] = "".join(values) if isinstance(value, str) else values
        elif key.endswith("_layer_period") and key.replace("period", "offset") in target.settings:
            updates |= _fit_period(key, key.replace("period", "offset"), layers)
    if "num_kv_shared_layers" in target.settings:
        updates["num_kv_shared_layers"] = sum(source.reuses_keys_and_values[layer] for source, layer in layers)
    if any(target.has_experts):
        updates |= _locate_experts(target, [source.has_experts[layer] for source, layer in layers])
    return updates


def _is_per_layer(key: str, value: Any, depth: int) -> bool:
    is_sequence = isinstance(value, list) or (isinstance(value, str) and key.endswith("_pattern"))
    return is_sequence and len(value) == depth and not _NOT_PER_LAYER.search(key)


def _list_indices(flags: Sequence[bool]) -> list[int]:
    return [index for index, flag in enumerate(flags) if flag]


def _get_overrides(source: StackSettings, layer: int) -> Any:
    return {int(index): fields for index, fields in (source.settings.get("per_layer_config") or {}).items()}.get(layer)


def _fit_period(period_key: str, offset_key: str, layers: LayerSources) -> Json:
    """Jamba gives a layer attention, or experts, if `index % period == offset`."""
    indices = _list_indices([layer % s.settings[period_key] == s.settings[offset_key] for s, layer in layers])
    offset = indices[0] if indices else len(layers)
    period = indices[1] - offset if len(indices) > 1 else len(layers) + 1
    return {period_key: period, offset_key: offset} if offset < period else {}


def _locate_experts(target: StackSettings, has_experts: Sequence[bool]) -> Json:
    """The settings that say which layers are dense."""
    old_count, new_count = ([*flags, True].index(True) for flags in (target.has_experts, has_experts))
    settings = target.settings
    updates: Json = {
        key: new_count for key, value in settings.items() if _DENSE_COUNT_KEY.search(key) and value == old_count
    }
    if "moe_layer_end_index" in settings:
        updates["moe_layer_end_index"] = max(_list_indices(has_experts), default=0)
    if settings.get("decoder_sparse_step", 1) != 1 and "mlp_only_layers" in settings:
        updates |= {"decoder_sparse_step": 1, "mlp_only_layers": _list_indices([not flag for flag in has_experts])}
    return updates
