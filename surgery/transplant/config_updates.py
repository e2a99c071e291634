"""Config changes that are checked against the model which transformers builds from them. This imports torch."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ledger import Json, UsageError
from surgery.architectures.adapter import ArchitectureAdapter
from surgery.architectures.config import get_text_config, set_depth
from surgery.architectures.construction import build_meta_model
from surgery.architectures.layer_settings import StackSettings, restack_settings
from surgery.architectures.registry import create_adapter
from surgery.architectures.tensor_names import get_per_layer_axis
from surgery.errors import Unsupported
from surgery.transplant.draft import Draft

type Widths = Mapping[tuple[int, bool], int]
"""The number of neurons, by layer and by whether it is that of the routed experts."""

_WIDTH_KEY = re.compile(r"intermediate_size|n_inner|ffn?_dim|ffn_hidden_size")
# Flags that derive a width from its key. Without them the key is the width.
_WIDTH_FLAGS = ("use_double_wide_mlp", "block_auto_adjust_ff_dim")
# Primes, so that a width in the probed model is a multiple of only the key that sets it.
_PROBE_WIDTHS = (10007, 10009, 10037, 10039, 10061, 10067, 10069, 10079)
# transformers runs experts with `grouped_mm` by default, which fails unless a row is a multiple of 16 bytes.
_GROUPED_MM_ALIGNMENT = 8
_EXPERT_COUNT_KEY = re.compile(r"(?!.*(?:per_tok|top_?k|shared|active|selected|zero)).*experts")


def get_adapter(draft: Draft) -> ArchitectureAdapter:
    draft.require_unquantized()
    return _build_adapter(json.dumps(draft.config))


@lru_cache(8)
def _build_adapter(config_json: str) -> ArchitectureAdapter:
    return create_adapter(build_meta_model(config_json.encode()))


def _build_variant(draft: Draft, updates: Json) -> ArchitectureAdapter:
    config = copy.deepcopy(draft.config)
    get_text_config(config).update(updates)
    return _build_adapter(json.dumps(config))


def _get_settings(draft: Draft) -> Json:
    """The text config with its defaults, which may depend on the depth, and with the legacy keys that it has."""
    return get_text_config(draft.config) | get_adapter(draft).config.to_dict()  # type: ignore[no-any-return]


def get_shapes(module: Any) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in module.state_dict().items()}


def restack_config(draft: Draft, layer_sources: Sequence[tuple[Draft, int]]) -> None:
    """Give each layer the settings that it had in its source."""
    adapters = {source: get_adapter(source) for source in {draft, *(source for source, _ in layer_sources)}}
    stacks = {
        source: StackSettings(
            source.name,
            _get_settings(source),
            [layer.experts is not None for layer in adapter.layers],
            [layer.reuses_keys_and_values for layer in adapter.layers],
        )
        for source, adapter in adapters.items()
    }
    updates = restack_settings(stacks[draft], [(stacks[source], layer) for source, layer in layer_sources])
    get_text_config(draft.config).update(updates)
    set_depth(draft.config, len(layer_sources))
    architecture = adapters[draft].architecture
    try:
        result = get_adapter(draft)
    except UsageError as error:
        raise Unsupported(f"{architecture} can't have this stack of layers. {error}") from None
    if len(result.layers) != len(layer_sources) or _get_outer_shapes(result) != _get_outer_shapes(adapters[draft]):
        raise Unsupported(f"{architecture} has tensors outside its layers that depend on its depth")
    resolved = _get_settings(draft)
    if ignored := [key for key, value in updates.items() if isinstance(value, list) and (resolved[key] or []) != value]:
        raise Unsupported(f"{architecture} derives {ignored[0]} from the layer index, so it can't have this stack")
    for index, (source, layer) in enumerate(layer_sources):
        built, expected = get_shapes(result.blocks[index]), get_shapes(adapters[source].blocks[layer])
        if differences := sorted(name for name, _ in built.items() ^ expected.items()):
            raise Unsupported(
                f"the config of {architecture} can't describe this stack: it builds layer {index} unlike "
                f"layer {layer} of {source.name}, with a difference in {differences[0]}"
            )


def _get_outer_shapes(adapter: ArchitectureAdapter) -> dict[str, tuple[int, ...]]:
    return {
        name: shape
        for name, shape in get_shapes(adapter.model).items()
        if not name.startswith(f"{adapter.stack_path}.") and get_per_layer_axis(name) is None
    }


def get_ffn_widths(adapter: ArchitectureAdapter) -> Widths:
    return {
        (layer.index, is_routed): part.width
        for layer in adapter.layers
        for is_routed, part in ((False, layer.ffn), (True, layer.experts))
        if part
    }


def set_ffn_widths(draft: Draft, widths: Widths) -> None:
    """Record in the config the number of neurons that each FFN of `draft.tensors` now has."""
    adapter, settings = get_adapter(draft), _get_settings(draft)
    if widths == get_ffn_widths(adapter):
        return
    flags = {key: False for key in _WIDTH_FLAGS if settings.get(key)}
    for updates in [{}, flags] if flags else [{}]:
        with suppress(UsageError):
            updates = updates | _solve_width_keys(draft, settings, updates, widths)
            result = _build_variant(draft, updates)
            parameters = result.get_stored_parameters(draft.tensors)
            old_parameters = adapter.get_stored_parameters(draft.tensors)
            if get_ffn_widths(result) == widths and all(
                tuple(value.shape) == draft.tensors[name].shape or value.shape == old_parameters[name].shape
                for name, value in parameters.items()
            ):
                get_text_config(draft.config).update(updates)
                if any(is_routed and width % _GROUPED_MM_ALIGNMENT for (_, is_routed), width in widths.items()):
                    for section in (draft.config, get_text_config(draft.config)):
                        section["experts_implementation"] = "eager"
                return
    old_widths = get_ffn_widths(adapter)
    changes: dict[tuple[int, int, bool], str] = {}
    for (layer, is_routed), width in widths.items():
        old_width, location = old_widths[layer, is_routed], f"{'the experts of ' * is_routed}layer {layer}"
        changes.setdefault((old_width, width, is_routed), f"{old_width:,} to {width:,} in {location}")
    raise Unsupported(
        f"the config of {adapter.architecture} can't describe these changes in width: {', '.join(changes.values())}. "
        "Select the same share of every FFN that one setting sizes, or zero them with `surgery ablate`"
    )


def _solve_width_keys(draft: Draft, settings: Json, flags: Json, widths: Widths) -> Json:
    """Find which key sizes each FFN, and by what multiple, from a model built with a distinct value for each key."""
    keys = [key for key, value in settings.items() if _WIDTH_KEY.search(key) and key not in _WIDTH_FLAGS]
    keys = [key for key in keys if settings[key] is None or (settings[key] and type(settings[key]) in (int, list))]
    probes = dict(zip(keys, _PROBE_WIDTHS, strict=False))
    depth = len(get_adapter(draft).layers)
    values: dict[str, dict[int, int]] = defaultdict(dict)
    probe_settings = {key: [n] * depth if isinstance(settings[key], list) else n for key, n in probes.items()}
    for (layer, is_routed), probed in get_ffn_widths(_build_variant(draft, flags | probe_settings)).items():
        for key, probe in probes.items():
            if probed % probe == 0 and (layer, is_routed) in widths:
                values[key][layer] = widths[layer, is_routed] * probe // probed
    return {
        key: [by_layer.get(layer, old) for layer, old in enumerate(settings[key])]
        if isinstance(settings[key], list)
        else next(iter(by_layer.values()))
        for key, by_layer in values.items()
    }


def set_expert_count(draft: Draft, old_count: int, new_count: int) -> None:
    """Record in the config the number of routed experts in each layer that has them."""
    adapter, stored_settings = get_adapter(draft), get_text_config(draft.config)
    expected = [layer.experts and new_count for layer in adapter.layers]
    keys = [key for key, n in _get_settings(draft).items() if _EXPERT_COUNT_KEY.fullmatch(key) and n == old_count]
    # A config may hold the count under an alias, which then overrides the key that transformers would write.
    for candidates in ([key for key in keys if key in stored_settings], keys):
        with suppress(UsageError):
            result = _build_variant(draft, dict.fromkeys(candidates, new_count))
            if [layer.experts and layer.experts.count for layer in result.layers] == expected:
                stored_settings.update(dict.fromkeys(candidates, new_count))
                return
    raise Unsupported(f"the config of {adapter.architecture} can't describe layers of {new_count:,} experts")
