"""The keys at which two JSON files differ."""

import json
import math
from collections.abc import Iterator
from typing import Any

from ledger.core.segments import Json

MAX_JSON_SIZE = 64 << 20
MAX_JSON_DEPTH = 64
_MAX_WHOLE_LIST_LENGTH = 8
_ABSENT = object()


def list_changed_keys(old: bytes | bytearray, new: bytes | bytearray) -> list[Json] | None:
    """Return `path`, `before` and `after` of each differing value. A side that lacks the key is left out.

    None if a side isn't JSON, or is nested deeper than MAX_JSON_DEPTH.
    """
    try:
        return list(_iter_changed_keys(_parse(old), _parse(new), []))
    except (ValueError, RecursionError):
        return None


def _parse(data: bytes | bytearray) -> Any:
    # transformers writes Infinity and NaN, which `--json` can print only as strings.
    document = json.loads(
        data, parse_constant=str, parse_float=lambda text: value if math.isfinite(value := float(text)) else text
    )
    level = [document]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        if not containers:
            return document
        level = [child for value in containers for child in (value.values() if isinstance(value, dict) else value)]
    raise ValueError(f"the document is nested deeper than {MAX_JSON_DEPTH} levels")


def _iter_changed_keys(old: Any, new: Any, path: list[str | int]) -> Iterator[Json]:
    if old == new and repr(old) == repr(new):  # `==` alone equates 1, 1.0 and true.
        return
    if isinstance(old, list) and isinstance(new, list) and not (_is_short_list(old) and _is_short_list(new)):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _iter_changed_keys(old.get(key, _ABSENT), new.get(key, _ABSENT), [*path, key])
    else:
        yield {"path": path} | {
            side: value for side, value in (("before", old), ("after", new)) if value is not _ABSENT
        }


def _is_short_list(values: list[Any]) -> bool:
    return len(values) <= _MAX_WHOLE_LIST_LENGTH and not any(isinstance(value, dict | list) for value in values)
