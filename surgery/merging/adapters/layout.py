"""Where a model's parameters, as PEFT names them, are stored. Most checkpoints show it by their names alone."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ledger import Json
from surgery.architectures.config import get_text_config
from surgery.architectures.tensor_names import get_vocabulary_role

Shapes = Mapping[str, tuple[int, ...]]
ParameterKind = Literal["linear", "conv1d", "embedding", "experts", "transposed experts", "other"]

_BASE_MODEL_PREFIXES = ("model.", "transformer.")
_DEFAULT_HEAD_NAME = "lm_head.weight"
_CONV1D_MODEL_TYPES = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_SUFFIXES = (".c_attn.weight", ".q_attn.weight", ".c_proj.weight", ".c_fc.weight")


class Placement(NamedTuple):
    """A stored tensor that holds a parameter, or else one expert's rows of it from `first_row`."""

    name: str
    expert: int | None = None
    first_row: int = 0
    is_transposed: bool = False
    """Whether the last two axes are swapped in storage."""


@dataclass(frozen=True)
class Parameter:
    """A parameter in memory. It has no placement if it is an output head that is tied and not stored."""

    shape: tuple[int, ...]
    kind: ParameterKind
    placements: tuple[Placement, ...]

    @property
    def is_input_major(self) -> bool:
        """Whether a matrix is [in, out], so that its update is the transpose of `B @ A`."""
        return self.kind in ("conv1d", "embedding", "transposed experts")


class Tie(NamedTuple):
    """The names of two parameters that share their values."""

    embedding: str
    head: str


@dataclass(frozen=True)
class Layout:
    parameters: dict[str, Parameter]
    """By name in memory. A layout from transformers lists a module's parameters in their order of registration."""
    tie: Tie | None


def infer_layout(config: Json, shapes: Shapes, required_names: Collection[str]) -> Layout | None:
    """The layout in which each stored tensor is one parameter, or None if `required_names` don't fit such a layout."""
    has_conv1d = has_conv1d_modules(config)
    for old_prefix, new_prefix in [("", ""), *(pair for p in _BASE_MODEL_PREFIXES for pair in (("", p), (p, "")))]:
        parameters = {}
        for stored_name, shape in shapes.items():
            role = get_vocabulary_role(stored_name)
            name = stored_name if role in ("head", "head bias") else new_prefix + stored_name.removeprefix(old_prefix)
            kind: ParameterKind = "conv1d" if has_conv1d and name.endswith(_CONV1D_SUFFIXES) else "other"
            parameters[name] = Parameter(shape, kind, (Placement(stored_name),))
        tie = _infer_tie(config, parameters)
        if tie and tie.head not in parameters:
            parameters[tie.head] = Parameter(parameters[tie.embedding].shape, "linear", ())
        if all(name in parameters for name in required_names):
            return Layout(parameters, tie)
    return None


def has_conv1d_modules(config: Json) -> bool:
    return config.get("model_type") in _CONV1D_MODEL_TYPES


def _infer_tie(config: Json, names: Collection[str]) -> Tie | None:
    embeddings, heads = ([n for n in names if get_vocabulary_role(n) == role] for role in ("embedding", "head"))
    # Where the key is absent its default depends on the model's class, and a tied head isn't saved.
    is_tied = config.get("tie_word_embeddings", get_text_config(config).get("tie_word_embeddings", not heads))
    return Tie(embeddings[0], heads[0] if heads else _DEFAULT_HEAD_NAME) if is_tied and len(embeddings) == 1 else None
