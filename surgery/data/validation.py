"""Report all the invalid rows of an input in one error, or skip them."""

import logging
from collections.abc import Callable, Iterable, Mapping

from ledger import UsageError, escape_text
from surgery.data.tables import Row

_MAX_CAUSES, _MAX_ROW_NUMBERS = 5, 1000  # In one message.


class InvalidRows(UsageError):
    """Some rows of an input are invalid. `problems` has the cause for every one, by row number."""

    def __init__(self, message: str, problems: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        self.problems = dict(problems or {})


def convert_rows[T](rows: Iterable[Row], convert: Callable[[Row], T]) -> tuple[dict[int, T], dict[int, str]]:
    """By row number: the result of `convert` for each valid row, and the `UsageError` of each invalid one."""
    values, problems = {}, {}
    for row in rows:
        try:
            values[row.number] = convert(row)
        except UsageError as error:
            problems[row.number] = str(error) if str(error).startswith(row.location) else f"{row.location}: {error}"
    return values, problems


def convert_all_rows[T](rows: list[Row], convert: Callable[[Row], T]) -> list[T]:
    """`convert` of every row. Raises `InvalidRows` if it fails for any."""
    values, problems = convert_rows(rows, convert)
    report_invalid_rows(problems, len(rows))
    return list(values.values())


def report_invalid_rows(problems: Mapping[int, str], row_count: int, skip_invalid: bool | None = None) -> None:
    """Raise `InvalidRows` if there are `problems`. With `skip_invalid`, log them instead unless no valid row is left.

    `skip_invalid` is None for a caller that doesn't offer that option.
    """
    if not problems:
        return
    numbers = sorted(problems)
    causes = list(dict.fromkeys(problems[number] for number in numbers))
    listed_numbers = ", ".join(map(str, numbers[:_MAX_ROW_NUMBERS])) + ", ..." * (len(numbers) > _MAX_ROW_NUMBERS)
    listed_causes = "; ".join(causes[:_MAX_CAUSES]) + "; ..." * (len(causes) > _MAX_CAUSES)
    message = f"{len(numbers):,} of {row_count:,} rows are invalid (rows {listed_numbers}): {listed_causes}"
    if len(numbers) == 1:
        message = causes[0]
    if len(numbers) < row_count and skip_invalid:
        logging.getLogger("ledger").warning("Skipped: %s", escape_text(message))
        return
    if len(numbers) < row_count and skip_invalid is not None:
        message += ". To use the valid rows only, pass --skip-invalid (skip_invalid=True)"
    raise InvalidRows(message, problems)
