"""The reader for all of users' tables: CSV, TSV, JSON and JSON Lines."""

import csv
import io
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ledger import UsageError

MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
MAX_HEADER_ROW = 50  # rows; anything above the header is a title
SEPARATORS = ",;\t|"


@dataclass(frozen=True)
class Row:
    """One record of a table. Column names are in lower case, with underscores, and empty cells are absent."""

    location: str  # Such as "facts.csv, row 3", for error messages.
    number: int
    cells: dict[str, Any]

    def create_error(self, problem: object) -> UsageError:
        return UsageError(f"{self.location}: {problem}")

    def get_text(self, *names: str) -> str:
        """The text in the first of these columns that isn't empty."""
        if (value := self.get_optional_text(*names)) is None:
            raise self.create_error(f"`{names[0]}` is missing or empty")
        return value

    def get_optional_text(self, *names: str) -> str | None:
        name = next((name for name in names if name in self.cells), None)
        return None if name is None else self.validate_text(name, self.cells[name])

    def get_texts(self, *names: str) -> tuple[str, ...]:
        """Every text in these columns, each of which may hold one text or a list of them."""
        cells = ((name, self.cells[name]) for name in names if name in self.cells)
        return tuple(self.validate_text(name, value) for name, cell in cells for value in _list_items(cell))

    def get_nested_rows(self, name: str) -> list["Row"]:
        """The object in a column, or each of a list of them, as a row."""
        return [
            _create_row(f"{self.location}, {name}", self.number, value) for value in _list_items(self.cells.get(name))
        ]

    def validate_text(self, name: str, value: object) -> str:
        if not isinstance(value, str):
            raise self.create_error(f"`{name}` must be text, not {_describe_type(value)}")
        if re.search("[\0\ud800-\udfff]", value):
            raise self.create_error(f"`{name}` holds a NUL or half of a surrogate pair, which isn't text")
        # No-break spaces come with pasted text, look like spaces, and tokenise as something else.
        return re.sub("[\xa0\u202f]", " ", value).strip()


def read_table(path: str | os.PathLike[str], columns: Collection[str]) -> list[Row]:
    """Read the rows of a file. In CSV, the header is the first row that names one of `columns`."""
    path = Path(path)
    text = read_text(path)
    suffix = path.suffix.lower()
    is_json = suffix in (".json", ".jsonl", ".ndjson") or (
        suffix not in (".csv", ".tsv") and re.match(r"\s*[\[{]", text)
    )
    parsed = _parse_json_rows(path, text, columns) if is_json else _parse_csv_rows(path, text, columns)
    rows = list(islice((row for row in parsed if row.cells), MAX_ROWS + 1))
    if not rows:
        raise UsageError(f"{path} has no rows")
    if len(rows) > MAX_ROWS:
        raise UsageError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit: split it")
    return rows


def read_text(path: Path) -> str:
    """A user's UTF-8 file, within the size limit."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{path} is larger than {MAX_BYTES >> 20} MiB, which is the limit: split it")
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 text. Save it as text in UTF-8") from None


def _parse_csv_rows(path: Path, text: str, columns: Collection[str]) -> Iterator[Row]:
    if not text.strip():
        return
    lines = text.split("\n")
    start, separator, header = _find_header(path, lines, columns)
    _require_unique_columns(f"{path}, row {start + 1}", filter(None, header))
    body = csv.reader(
        (line + "\n" for line in lines[start + 1 :]), delimiter=separator, skipinitialspace=True, strict=True
    )
    number = start + 1  # as a spreadsheet counts rows
    try:
        for number, cells in enumerate(body, start + 2):
            location = f"{path}, row {number}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UsageError(f"{location}: more cells than the header has. Quote text that holds {separator!r}")
            if _normalize_header(cells) != header:  # files joined end to end repeat it
                yield _create_row(
                    location, number, {name: cell for name, cell in zip(header, cells, strict=False) if name}
                )
    except csv.Error as error:
        raise UsageError(f"{path}, row {number + 1}: not valid CSV ({error}). Check its quotes") from None


def _find_header(path: Path, lines: list[str], columns: Collection[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines[:MAX_HEADER_ROW]):
        for separator in SEPARATORS:
            names = _normalize_header(
                next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
            )
            if sum(map(bool, names)) > 1 and any(name in columns for name in names):
                return index, separator, names
    # A lone name may be a title, so it is the header only where there is no wider one.
    for index, line in enumerate(lines[:MAX_HEADER_ROW]):
        if (name := _normalize_column(line.strip(SEPARATORS + '" '))) in columns:
            return index, next((candidate for candidate in SEPARATORS if candidate in line), ","), [name]
    raise UsageError(
        f"{path} has no header in its first {MAX_HEADER_ROW} rows: expected columns such as {', '.join(columns)}"
    )


def _parse_json_rows(path: Path, text: str, columns: Collection[str]) -> Iterator[Row]:
    values = list(islice(_parse_json_values(path, text), MAX_ROWS + 1))
    if (
        len(values) == 1
        and isinstance(values[0], dict)
        and not any(_normalize_column(key) in columns for key in values[0])
    ):
        lists = [value for value in values[0].values() if isinstance(value, list)]
        values = lists if len(lists) == 1 else values  # {"facts": [...]}
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    for number, value in enumerate(values, 1):
        yield _create_row(f"{path}, row {number}", number, value)


def _parse_json_values(path: Path, text: str) -> Iterator[Any]:
    """Each top-level value: a JSON file has one, and JSON Lines has one a line."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(value := dict(pairs)) < len(pairs):
            line = text.count("\n", 0, position) + 1
            _require_unique_columns(f"{path}, in the value that starts on line {line}", (key for key, _ in pairs))
        return value

    # Numbers stay as they were typed: a target of 1.50 isn't 1.5. pandas writes an empty cell as NaN.
    decoder = json.JSONDecoder(
        object_pairs_hook=build_object, parse_int=str, parse_float=str, parse_constant=lambda _: None
    )
    non_space, position = re.compile(r"[^\s\ufeff]"), 0
    try:
        while match := non_space.search(text, position):
            position = match.start()
            value, position = decoder.raw_decode(text, position)
            yield value
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a table") from None


def _create_row(location: str, number: int, value: object) -> Row:
    if not isinstance(value, dict):
        raise UsageError(f"{location}: expected an object with named fields, not {_describe_type(value)}")
    cells = {_normalize_column(key): cell for key, cell in value.items()}
    if len(cells) < len(value):
        _require_unique_columns(location, map(_normalize_column, value))
    return Row(location, number, {name: cell for name, cell in cells.items() if _is_nonempty(cell)})


def _require_unique_columns(location: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise UsageError(f"{location}: the column {name!r} appears twice")
        seen.add(name)


def _normalize_column(column: str) -> str:
    return "_".join(column.lstrip("\ufeff").casefold().replace("-", " ").split())


def _normalize_header(cells: list[str]) -> list[str]:
    names = [_normalize_column(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _is_nonempty(cell: object) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None and cell != []


def _list_items(cell: object) -> list[Any]:
    return [item for item in (cell if isinstance(cell, list) else [cell]) if _is_nonempty(item)]


def _describe_type(value: object) -> str:
    return {dict: "an object", list: "a list", bool: "true or false", str: "a bare value"}.get(type(value), "null")
