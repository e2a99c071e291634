"""Tables of routed experts, such as `scanner experts` writes."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ledger import StrPath, UsageError
from surgery.data.tables import Row, read_table, read_text
from surgery.data.validation import convert_all_rows


class ExpertRow(NamedTuple):
    layer: int
    expert: int
    saliency: float | None
    """None if the row gives none. It is 0 for an expert whose `tokens` is 0."""


def read_experts(path: StrPath) -> list[ExpertRow]:
    """Read a table with `layer`, `expert`, and optionally `saliency` and `tokens`.

    Raises:
        InvalidRows: Some rows are invalid.
        UsageError: The file can't be read as a table.
    """
    return convert_all_rows(read_table(path, ("layer", "expert")), _parse_row)


def read_measured_state(path: StrPath) -> str | None:
    """The digest of the state that the JSON of `scanner experts` describes, or None for any other table."""
    with suppress(ValueError, RecursionError):
        document = json.loads(read_text(Path(path)))
        if isinstance(document, dict) and isinstance(state := document.get("state"), str):
            return state
    return None


def _parse_row(row: Row) -> ExpertRow:
    layer, expert = (re.fullmatch(r"(\d{1,9})(\.0)?", row.get_text(column)) for column in ("layer", "expert"))
    if not (layer and expert):
        raise UsageError("`layer` and `expert` must be non-negative integers")
    if (text := row.get_optional_text("saliency")) is None:
        return ExpertRow(int(layer[1]), int(expert[1]), 0 if row.get_optional_text("tokens") in ("0", "0.0") else None)
    try:
        saliency = float(text)
    except ValueError:
        saliency = math.nan
    if not math.isfinite(saliency):
        raise UsageError(f"`saliency` must be a finite number with a decimal point, not {text!r}")
    return ExpertRow(int(layer[1]), int(expert[1]), saliency)
