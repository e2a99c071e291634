"""How a recipe selects layers, neurons and tensors."""

import fnmatch
import re
from collections.abc import Collection
from typing import Annotated, Any

from msgspec import Meta

from ledger import UsageError

MAX_INDICES = 2**20

Indices = int | str | list[int | str]
"""3, "0-5,8" or [3, "7-4"]. A range includes both its ends."""
Patterns = str | Annotated[list[str], Meta(min_length=1)]
"""Stored names, or shell patterns."""


def to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def match_names(patterns: Patterns, names: Collection[str]) -> list[str]:
    """The `names` that match, in the order of `patterns`."""
    matches: list[str] = []
    for pattern in to_list(patterns):
        matches += [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]
    return list(dict.fromkeys(matches))


def parse_indices(selection: Indices | None, count: int, noun: str) -> list[int]:
    """Expand `selection` to indices below `count`. None selects all. `noun` names the indexed items in errors."""
    if selection is None:
        return list(range(count))
    indices: list[int] = []
    for term in (term for item in to_list(selection) for term in str(item).split(",")):
        if not (match := re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", term)):
            raise UsageError(f'{term!r} isn\'t a {noun} index: write an integer from 0, or a range such as "2-5"')
        first, last = int(match[1]), int(match[2] or match[1])
        if max(first, last) >= count:
            raise UsageError(f"there is no {noun} {max(first, last)}: they are numbered 0 to {count - 1}")
        indices += range(first, last + 1) if first <= last else range(first, last - 1, -1)
        if len(indices) > MAX_INDICES:
            raise UsageError(f"a step can list at most {MAX_INDICES:,} {noun}s")
    if not indices:
        raise UsageError(f"no {noun} is listed")
    return indices


def pair_layers(source_layers: list[int], to: Indices | None, depth: int) -> list[tuple[int, int]]:
    """Each source layer with its target in `to`, by default the same index. One source may have several targets."""
    target_layers = parse_indices([*source_layers] if to is None else to, depth, "layer")
    if len(source_layers) == 1:
        source_layers = source_layers * len(target_layers)
    if len(target_layers) != len(source_layers) or len(set(target_layers)) != len(target_layers):
        raise UsageError(f"`to` is {target_layers}, and must list {len(source_layers)} distinct layers")
    return list(zip(source_layers, target_layers, strict=True))
