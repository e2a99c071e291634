"""mergekit's YAML config. Each struct's fields are the keys that are supported, and any other is refused."""

__lazy_modules__ = ["yaml"]

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta

from ledger import UsageError
from surgery.data.tables import read_text

MAX_BYTES = 2**20
MAX_NODES = 200_000
MAX_DEPTH = 32

MergeConfigLike = str | os.PathLike[str] | Mapping[str, Any]
Settings = dict[str, Any] | None
Index = Annotated[int, Meta(ge=0)]


class _Section(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    pass


class ModelPath(_Section, frozen=True):
    path: str
    revision: str | None = None


class ModelWithAdapter(_Section, frozen=True):
    model: str | ModelPath
    lora: str | ModelPath | None = None


ModelReference = str | ModelWithAdapter
"""`model`, `model@revision` or `model+adapter`, or the same as a mapping."""


class InputModel(_Section, frozen=True):
    model: ModelReference
    parameters: Settings = None


class SliceSource(_Section, frozen=True):
    model: ModelReference
    layer_range: tuple[Index, Index]
    """The end is excluded."""
    parameters: Settings = None


class OutputSlice(_Section, frozen=True):
    sources: Annotated[list[SliceSource], Meta(min_length=1)]
    base_model: ModelReference | None = None
    parameters: Settings = None


class ZeroEmbedding(_Section, tag_field="kind", tag="zero", frozen=True):
    pass


class TokenEmbedding(_Section, tag_field="kind", tag="model_token", frozen=True):
    model: ModelReference
    token: str | None = None
    token_id: Index | None = None

    def __post_init__(self) -> None:
        if (self.token is None) == (self.token_id is None):
            raise ValueError("give either `token` or `token_id`")


class TokenConfig(_Section, frozen=True):
    source: str | ZeroEmbedding | TokenEmbedding | None = None
    force: bool = False


class TokenizerConfig(_Section, frozen=True):
    source: ModelReference = "union"
    tokens: dict[str, TokenConfig] | None = None
    pad_to_multiple_of: Annotated[int, Meta(ge=1, le=2**16)] | None = None


class MergeConfig(_Section, frozen=True):
    merge_method: str
    models: list[InputModel] | None = None
    slices: list[OutputSlice] | None = None
    base_model: ModelReference | None = None
    parameters: Settings = None
    dtype: str | None = None
    out_dtype: str | None = None
    tokenizer: TokenizerConfig | None = None
    tokenizer_source: ModelReference | None = None
    chat_template: str | None = None

    def __post_init__(self) -> None:
        if bool(self.models) == bool(self.slices):
            raise ValueError("give either `models` or `slices`")
        if self.tokenizer and self.tokenizer_source:
            raise ValueError("give either `tokenizer` or `tokenizer_source`")


def read_merge_config(config: MergeConfigLike) -> tuple[MergeConfig, Path]:
    """A config from a YAML file or from the same data, and the file's directory."""
    label = "the config" if isinstance(config, Mapping) else str(config)
    try:
        if isinstance(config, Mapping):
            fields, root = msgspec.to_builtins(dict(config), enc_hook=_encode_value), Path()
        else:
            fields, root = _parse_yaml(read_text(Path(config)), label), Path(config).parent
        return msgspec.convert(fields, MergeConfig, strict=False), root
    except msgspec.ValidationError as error:
        message = str(error).replace("Object contains unknown field", "unsupported key").replace("`$.", "`")
        raise UsageError(f"{label}: {message}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{label} isn't valid YAML: {_format_yaml_error(error)}") from None


def _parse_yaml(text: str, label: str) -> Any:
    if len(text) > MAX_BYTES:
        raise UsageError(f"{label} is larger than the limit of {MAX_BYTES >> 20} MiB")
    # The scanner is quadratic in the depth of nesting, so the limit is checked as the events arrive.
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise UsageError(f"{label} is nested more deeply than the limit of {MAX_DEPTH} levels")
    nodes = [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.value != ""]
    if len(nodes) != 1:
        raise UsageError(f"{label} has {len(nodes)} YAML documents, and a merge config is one")
    _validate_nodes(nodes[0], label)
    return yaml.SafeLoader("").construct_document(nodes[0])


def _validate_nodes(root: yaml.Node, label: str) -> None:
    """Refuse a repeated key, whose first value YAML would drop, and aliases that expand without bound."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.MappingNode):
            keys = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode) or key.value in keys:
                    problem = (
                        f"`{key.value}` is given twice" if isinstance(key, yaml.ScalarNode) else "a key isn't text"
                    )
                    raise UsageError(f"{label}, line {key.start_mark.line + 1}: {problem}")
                keys.add(key.value)
                nodes.append(value)
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        if len(nodes) > MAX_NODES:
            raise UsageError(f"{label} expands to more than the limit of {MAX_NODES:,} values")


def _format_yaml_error(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return str(error).splitlines()[0]


def _encode_value(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise UsageError(f"a merge config can't hold a {type(value).__name__}")
