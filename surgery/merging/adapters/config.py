"""`adapter_config.json`: the options that affect a merge, and the refusal of those that aren't implemented."""

import json
import math
import re
from collections.abc import Mapping
from typing import Annotated

import msgspec

from ledger import FormatError, Json
from surgery.errors import Unsupported

CONFIG_NAME = "adapter_config.json"

# These describe training or loading, or the tensors themselves show their effect.
_IGNORED_OPTIONS = frozenset(
    {
        *("auto_mapping", "base_model_name_or_path", "bias", "eva_config", "inference_mode", "lora_dropout"),
        *("megatron_core", "peft_type", "peft_version", "qalora_group_size", "revision", "runtime_config", "task_type"),
    }
)
# Every other initialization subtracts from the base weights or quantizes them.
_BASE_PRESERVING_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterConfig(msgspec.Struct, frozen=True):
    """The implemented options of PEFT's `LoraConfig`, with its defaults."""

    r: Annotated[int, msgspec.Meta(gt=0)] = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    fan_in_fan_out: bool = False
    init_lora_weights: bool | str = True
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[str] | str = []
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    ensure_weight_tying: bool = False

    def get_rank(self, path: str) -> int:
        return _find_pattern_value(self.rank_pattern, path, self.r)

    def get_scaling(self, path: str) -> float:
        """The multiplier of `B @ A` for the module or parameter at `path`."""
        rank = self.get_rank(path)
        alpha = _find_pattern_value(self.alpha_pattern, path, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def is_target_module(self, path: str) -> bool:
        """Whether PEFT would load LoRA factors for the module at `path`, rather than ignore them."""
        if _matches_selector(self.exclude_modules, path):
            return False
        if self.target_modules in (None, "all-linear"):
            return True
        assert self.target_modules is not None
        if not _matches_selector(self.target_modules, path):
            return False
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        if not layers or path in self.target_modules:
            return True
        stacks = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern
        match = re.search(rf"(?:^|\.)(?:{'|'.join(stacks) or '[^.]+'})\.(?P<layer>\d+)\.", path)
        return match is not None and int(match["layer"]) in layers

    def is_target_parameter(self, name: str) -> bool:
        return _matches_selector(self.target_parameters, name)

    def is_saved_module(self, path: str) -> bool:
        """Whether PEFT replaces the module at `path` with a copy, which is then tied to no other module."""
        return path.endswith(tuple(self.modules_to_save))

    def get_token_indices(self, path: str) -> list[int]:
        """The trainable rows of the module at `path`."""
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((rows for suffix, rows in indices.items() if path.endswith(suffix)), [])


def parse_json_object(data: bytes, name: str) -> Json:
    """Decode the file `name`. Raises `FormatError` unless it holds a JSON object."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{name} isn't valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise FormatError(f"{name} must hold a JSON object, got {type(fields).__name__}")
    return fields


def parse_config(data: bytes) -> AdapterConfig:
    """Raises `FormatError` for a malformed config, and `Unsupported` for an enabled option that isn't implemented."""
    fields = {key: value for key, value in parse_json_object(data, CONFIG_NAME).items() if value is not None}
    if fields.get("peft_type") != "LORA":
        raise Unsupported(f"{CONFIG_NAME} has peft_type={fields.get('peft_type')!r}, and only 'LORA' is implemented")
    known = _IGNORED_OPTIONS.union(AdapterConfig.__struct_fields__)
    if unknown := [key for key, value in fields.items() if key not in known and value]:
        raise Unsupported(f"{CONFIG_NAME} enables options that aren't implemented: {', '.join(unknown)}")
    try:
        config = msgspec.convert(fields, AdapterConfig)
    except msgspec.ValidationError as error:
        raise FormatError(f"{CONFIG_NAME} is malformed: {error}") from None
    if config.init_lora_weights not in _BASE_PRESERVING_INITIALIZATIONS:
        raise Unsupported(
            f"{CONFIG_NAME} has init_lora_weights={config.init_lora_weights!r}, so the adapter applies to modified "
            "base weights. Convert it to a plain LoRA with `path_initial_model_for_weight_conversion` of PEFT's "
            "`save_pretrained`, or set init_lora_weights to true if this model holds the modified weights"
        )
    _validate_patterns(config)
    return config


def _validate_patterns(config: AdapterConfig) -> None:
    patterns = [*config.rank_pattern, *config.alpha_pattern]
    patterns += [value for value in (config.target_modules, config.exclude_modules) if isinstance(value, str)]
    patterns += [config.layers_pattern] if isinstance(config.layers_pattern, str) else config.layers_pattern
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise FormatError(f"{CONFIG_NAME} has the invalid regular expression {pattern!r}: {error}") from None


def _matches_selector(selector: list[str] | str, path: str) -> bool:
    """A string is a regular expression for the whole path, and a list holds trailing path components."""
    if isinstance(selector, str):
        return re.fullmatch(selector, path) is not None
    return f".{path}".endswith(tuple(f".{suffix}" for suffix in selector))


def _find_pattern_value[T](patterns: Mapping[str, T], path: str, default: T) -> T:
    """The value of the first regular expression that matches trailing components of `path`."""
    return next((value for pattern, value in patterns.items() if re.search(rf"(?:^|\.)(?:{pattern})$", path)), default)
