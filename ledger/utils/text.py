"""Text formatting that is safe for terminals."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

# Control characters, line separators, direction overrides and lone surrogates: none may reach a terminal as itself.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_text(text: object) -> str:
    """Return `text` as one line, with control characters escaped so that a terminal doesn't interpret them."""
    return _UNSAFE_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def format_table(rows: Iterable[Sequence[object]]) -> list[str]:
    """Lines with aligned columns."""
    cells = [[escape_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join([*map(str.ljust, row[:-1], widths), row[-1]]).rstrip() for row in cells]


def format_count(number: int, noun: str) -> str:
    """Return `number` and `noun`, in the plural unless `number` is 1."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_size(number: float) -> str:
    """Return `number` bytes in decimal units, such as `1.5 MB`."""
    power = min(4, (len(str(int(number))) - 1) // 3)
    return f"{number / 1000**power:.1f} {'kMGT'[power - 1]}B" if power else f"{number:.0f} B"


def join_messages(messages: Sequence[str], limit: int) -> str:
    """Join the first `limit` messages, and count the rest."""
    return "; ".join([*messages[:limit], *([f"and {len(messages) - limit} more"] if len(messages) > limit else [])])


def format_ranges(numbers: Iterable[int]) -> str:
    """Return `numbers` in order, with runs joined: `1..3, 7`."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda item: item[1] - item[0]))
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs)
