"""The keys under which model families keep their settings in `config.json`."""

from collections.abc import Iterable
from typing import Any

from ledger import Json
from surgery.architectures.families import Trait, has_trait

# Assumed for a model that states no limit, such as a recurrent one.
DEFAULT_CONTEXT_LENGTH = 1 << 20

DEPTH_KEYS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers")
HEAD_COUNT_KEYS = ("num_attention_heads", "n_head", "num_heads", "n_heads")
ACTIVATION_KEYS = ("hidden_activation", "hidden_act", "activation_function", "activation")


def get_context_length(config: Any) -> int:
    """The maximum number of tokens in a row, from a transformers config object."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or DEFAULT_CONTEXT_LENGTH


def get_text_config(config: Json) -> Json:
    """The language model's section of a multimodal config, or else the config itself."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def get_setting(config: Json, keys: Iterable[str]) -> Any:
    """The language model's value for the first of `keys` that it has, or None."""
    text_config = get_text_config(config)
    return next((text_config[key] for key in keys if key in text_config), None)


def get_depth(config: Json) -> int | None:
    """The number of decoder layers. Nemotron-H gives only a list of their types."""
    depth, layer_types = get_setting(config, DEPTH_KEYS), get_setting(config, ["layers_block_type"])
    return depth if isinstance(depth, int) else len(layer_types) if isinstance(layer_types, list) else None


def set_depth(config: Json, depth: int) -> None:
    text_config = get_text_config(config)
    text_config.update({key: depth for key in DEPTH_KEYS if key in text_config})


def set_dtype(config: Json, dtype_name: str) -> None:
    """Set the dtype to which a stock loader converts the weights."""
    for section in (config, get_text_config(config)):
        section.update({key: dtype_name for key in ("dtype", "torch_dtype") if key in section})


def is_quantized(config: Json) -> bool:
    """Whether the config or any of its sub-configs has a `quantization_config`."""
    sections = [config]
    for section in sections:
        if section.get("quantization_config") is not None:
            return True
        sections += [value for value in section.values() if isinstance(value, dict)]
    return False


def has_uniform_layers(config: Json) -> bool:
    """Whether every layer is known to have the same settings."""
    return (
        has_trait(config.get("model_type"), Trait.UNIFORM_LAYERS)
        and not config.get("use_sliding_window")
        and not is_quantized(config)
        and len(set(map(str, config.get("layer_types") or ()))) < 2
    )
