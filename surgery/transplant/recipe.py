"""The recipe format, and its reader."""

import operator
import os
import re
import tomllib
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ledger import UsageError
from surgery.data.tables import read_text
from surgery.transplant.selectors import MAX_INDICES, to_list
from surgery.transplant.steps.base import Step
from surgery.transplant.steps.registry import STEPS, list_ops

MAX_BYTES = 16 * 2**20
MAX_STEPS = 10_000

if TYPE_CHECKING:
    AnyStep = Step
else:
    AnyStep = reduce(operator.or_, STEPS)

RecipeLike = str | os.PathLike[str] | Mapping[str, Any]


class DonorRevision(Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    model: str | None = None
    """By default the model being changed."""
    rev: int | str | None = None


class Recipe(Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    message: str | None = None
    donors: dict[str, str | DonorRevision] = {}
    steps: Annotated[list[AnyStep], Meta(max_length=MAX_STEPS)] = []
    require: list[str] = []
    prompts: str | Annotated[list[str], Meta(min_length=1)] | None = None

    def __post_init__(self) -> None:
        # In TOML, a key below a table's heading belongs to that table, which would silently drop a condition.
        if misplaced := [key for key in self.__struct_fields__ if key in self.donors]:
            raise ValueError(f"`{misplaced[0]}` is among the donors: move it above [donors]")


def read_recipe(recipe: RecipeLike) -> tuple[Recipe, Path]:
    """A recipe from a TOML file or from the same data, and the directory that its paths are relative to."""
    label = "the recipe" if isinstance(recipe, Mapping) else str(recipe)
    try:
        if isinstance(recipe, Mapping):
            return _parse_recipe(msgspec.to_builtins(dict(recipe), enc_hook=_encode_value, str_keys=True)), Path()
        if len(text := read_text(Path(recipe))) > MAX_BYTES:
            raise UsageError(f"{recipe} is larger than the limit of {MAX_BYTES >> 20} MiB")
        return _parse_recipe(tomllib.loads(text)), Path(recipe).parent
    except msgspec.ValidationError as error:
        raise UsageError(f"{label}: {_format_validation_error(str(error))}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{label} isn't TOML: {error}") from None


def _parse_recipe(fields: dict[str, Any]) -> Recipe:
    for step in to_list(fields.get("steps")):
        if isinstance(step, dict) and isinstance(step.get("op"), str):
            step["op"] = step["op"].lower()
    return msgspec.convert(fields, Recipe)


def _encode_value(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range):
        return list(value[: MAX_INDICES + 1])
    if hasattr(value, "tolist"):
        return value.tolist()
    raise UsageError(f"a recipe can't hold a {type(value).__name__}")


def _format_validation_error(message: str) -> str:
    """msgspec's message, with steps numbered from 1."""
    if message.startswith("Invalid value") and message.endswith(".op`"):
        message += f". The ops are {', '.join(list_ops())}"
    return re.sub(
        r"`\$\.steps\[(\d+)\]([^`]*)`", lambda match: f"step {int(match[1]) + 1}{match[2].replace('.', ', ')}", message
    )
