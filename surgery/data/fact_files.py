"""Facts and controls from files, in our layout and in those of CounterFact, EasyEdit and zsRE."""

import re
from collections.abc import Callable
from itertools import zip_longest

from ledger import StrPath
from surgery.data.facts import Case, Control, Fact, Neighbour, find_conflicts
from surgery.data.tables import Row, read_table
from surgery.data.validation import convert_all_rows, convert_rows, report_invalid_rows

_HEADER_COLUMNS = ("prompt", "subject", "target", "target_new", "src", "requested_rewrite", "question")
_WORDING_COLUMN = re.compile(r"wordings?_?\d*")


def read_facts(path: StrPath, *, skip_invalid: bool = False) -> list[Fact]:
    """Read the facts in a file. A data set's scoring prompts aren't read, so that an editor never trains on them.

    Args:
        path: A CSV, TSV, JSON or JSON Lines file.
        skip_invalid: Leave out invalid rows, and all rows that give one prompt different targets, with a warning.

    Raises:
        InvalidRows: Some rows are invalid and `skip_invalid` is false, or all are.
        UsageError: The file can't be read as a table.
    """
    cases = _read_cases(path, lambda _, rewrite: Case(_parse_fact(rewrite)), skip_invalid, check_conflicts=True)
    return [case.fact for case in cases]


def read_cases(path: StrPath, *, skip_invalid: bool = False) -> list[Case]:
    """Read the facts in a file with their scoring prompts. Arguments and errors are those of `read_facts`.

    Rows that give one prompt different targets can be scored, so they are left out only with `skip_invalid`.
    """
    return _read_cases(path, _parse_case, skip_invalid, check_conflicts=skip_invalid)


def read_controls(path: StrPath) -> list[Control]:
    """Read the prompts whose answers an edit must keep, from a table with the columns `prompt` and `answer`.

    Raises:
        InvalidRows: Some rows are invalid.
        UsageError: The file can't be read as a table.
    """
    rows = read_table(path, ("prompt", "answer"))
    return convert_all_rows(rows, lambda row: Control(row.get_text("prompt", "question"), row.get_text("answer")))


def _read_cases(
    path: StrPath, parse: Callable[[Row, Row], Case], skip_invalid: bool, *, check_conflicts: bool
) -> list[Case]:
    def parse_row(row: Row) -> list[Case]:
        # CounterFact nests the part of a row that states the fact, and the other layouts don't.
        return [parse(row, rewrite) for rewrite in row.get_nested_rows("requested_rewrite") or [row]]

    rows = read_table(path, _HEADER_COLUMNS)
    cases, problems = convert_rows(rows, parse_row)
    if check_conflicts:
        problems |= find_conflicts(((number, case.fact) for number in cases for case in cases[number]), f"{path}, ")
    report_invalid_rows(problems, len(rows), skip_invalid)
    return [case for number in cases if number not in problems for case in cases[number]]


def _parse_fact(row: Row) -> Fact:
    # Where a row has both, `target_new` is the edit: EasyEdit's files keep the old answer in other columns.
    target = _get_answer(row, "target_new", "alt") or row.get_text("target", "answer")
    wordings = row.get_texts(*filter(_WORDING_COLUMN.fullmatch, row.cells))
    return Fact(row.get_text("prompt", "src", "question"), row.get_optional_text("subject"), target, wordings)


def _parse_case(row: Row, rewrite: Row) -> Case:
    old_answer = _get_answer(rewrite, "old_answer", "target_true", "ground_truth", "answers")
    paraphrases = row.get_texts("paraphrase", "paraphrases", "paraphrase_prompts", "rephrase_prompt", "rephrase")
    neighbours = [Neighbour(prompt, old_answer) for prompt in row.get_texts("neighborhood_prompts")]
    prompts = row.get_texts("neighbour", "locality_prompt", "loc")
    answers = row.get_texts("neighbour_answer", "locality_ground_truth", "loc_ans")
    neighbours += [Neighbour(*pair) for pair in zip_longest(prompts, answers[: len(prompts)])]
    for locality in row.get_nested_rows("locality"):  # KnowEdit: {kind: [{prompt, ground_truth}]}
        items = (item for kind in locality.cells for item in locality.get_nested_rows(kind))
        neighbours += [Neighbour(item.get_text("prompt"), _get_answer(item, "ground_truth")) for item in items]
    return Case(_parse_fact(rewrite), old_answer, paraphrases, tuple(neighbours))


def _get_answer(row: Row, *columns: str) -> str | None:
    """An answer, which CounterFact wraps as {"str": ...} and the others as a list of aliases, best first."""
    for column in columns:
        value = row.cells.get(column)
        while column != "target_new" and isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, dict):
            value = value.get("str", value)
        if value and (answer := row.validate_text(column, value)):
            return answer
    return None
