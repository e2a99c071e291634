"""The result of a diff, and its text output."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from ledger.core.changes import format_label, format_provenance
from ledger.core.segments import Blob, Json, Tensor
from ledger.operations.diff.entries import (
    DiffEntry,
    DriftTotals,
    get_natural_sort_key,
    split_tensor_name,
    sum_drifts,
    sum_drifts_by,
)
from ledger.utils.notebook import Displayable
from ledger.utils.text import escape_text, format_count, format_size, format_table

_ROW_LIMIT = 10
_GROUP_LIMIT = 40
_VALUE_WIDTH = 60
_DRIFT_COLUMNS = ("of norm", "max abs", "values changed")


class Diff(Displayable, list[DiffEntry]):
    """Each tensor or file that differs between two sides. `str` gives the summary that `ledger diff` prints."""

    def __init__(self, entries: Iterable[DiffEntry], old_label: str, new_label: str, tensor_count: int) -> None:
        super().__init__(entries)
        self.old_label, self.new_label = old_label, new_label
        self.tensor_count = tensor_count
        """Of the new side."""

    @property
    def dropped(self) -> list[DiffEntry]:
        """The tensors that the new side lacks."""
        return [entry for entry in self if entry.dropped]

    @property
    def nonfinite(self) -> list[DiffEntry]:
        """The tensors with new NaN or infinite values."""
        return [entry for entry in self if entry.new_nonfinite]

    @property
    def unmeasured(self) -> list[DiffEntry]:
        """The tensors whose new bytes are unavailable, as in a pruned revision or a published copy."""
        return [entry for entry in self if entry.new_nonfinite is None]

    def format_lines(self, show_all: bool = False) -> list[str]:
        """Return the summary. With `show_all`, no row is left out."""
        return list(map(escape_text, _DiffFormatter(self, show_all).iter_lines())) if self else ["No difference."]

    def __str__(self) -> str:
        return "\n".join(self.format_lines())


class _DiffFormatter:
    def __init__(self, diff: Diff, show_all: bool) -> None:
        self._diff, self._show_all = diff, show_all
        tensors = sorted((e for e in diff if e.name is not None), key=lambda e: get_natural_sort_key(e.name))
        self._name_counts = Counter(entry.name for entry in tensors)
        self._changed = [entry for entry in tensors if entry.tensors and not entry.has_same_values]
        self._removed = [entry for entry in tensors if entry.after is None]
        new_names = {entry.same_as for entry in self._removed if not entry.dropped}
        self._added = [entry for entry in tensors if entry.before is None and entry.name not in new_names]
        self._tensors = tensors
        # A header changes with its tensors' names, shapes and dtypes, so on its own it is rarely of interest.
        self._files = [e for e in diff if e.name is None and (show_all or not tensors or not _is_header_edit(e))]

    def iter_lines(self) -> Iterator[str]:
        yield f"From {self._diff.old_label} to {self._diff.new_label}"
        yield from self._iter_totals()
        yield from self._format_section(
            "DROPPED tensors", [entry for entry in self._removed if entry.dropped], _describe_dropped
        )
        yield from self._format_section(
            "NEW NON-FINITE values",
            [entry for entry in self._tensors if entry.new_nonfinite],
            lambda entry: f"{entry.new_nonfinite:,} in {_format_spec(entry.after)}",
        )
        measured = [entry for entry in self._changed if entry.numeric_drift]
        if len(measured) > 1:
            yield from self._format_groups("module", sum_drifts_by(measured, lambda name: split_tensor_name(name)[1]))
            yield from self._format_groups("layer", sum_drifts_by(measured, lambda name: split_tensor_name(name)[0]))
        yield from self._format_movers(measured)
        others = [entry for entry in self._changed if not entry.numeric_drift]
        yield from self._format_section("Reshaped or not comparable", others, format_provenance)
        yield from self._format_section("Added tensors", self._added, lambda entry: _format_spec(entry.after))
        renamed = [entry for entry in self._removed if not entry.dropped]
        yield from self._format_section("Renamed, with the same values", renamed, lambda entry: f"to {entry.same_as}")
        if self._show_all:
            unchanged = [entry for entry in self._tensors if entry.has_same_values]
            yield from self._format_section("Moved or converted", unchanged, format_provenance)
        yield from self._format_files()

    def _iter_totals(self) -> Iterator[str]:
        diff, totals = self._diff, sum_drifts(self._changed)
        counts = [
            f"{len(self._changed):,} of {format_count(diff.tensor_count, 'tensor')} changed",
            *([f"{len(self._added):,} added"] if self._added else []),
            *([f"{len(diff.dropped):,} DROPPED"] if diff.dropped else []),
            *([f"{len(diff.nonfinite):,} with NEW NON-FINITE values"] if diff.nonfinite else []),
        ]
        yield ", ".join(counts) + (f"; {format_count(len(self._files), 'file')} changed." if self._files else ".")
        if totals.tensor_count:
            distance = "" if totals.relative is None else f", by {_format_share(totals.relative)} of their norm"
            scope = "the changed" if totals.tensor_count == len(self._changed) else f"{totals.tensor_count:,} of these"
            yield f"In {scope} tensors, {totals.changed_count:,} of {totals.value_count:,} values moved{distance}."
        if count := len(diff.unmeasured):
            yield f"{format_count(count, 'tensor')} couldn't be measured, as the bytes aren't in this copy."
        pairs = [pair for entry in self._tensors if (pair := entry.tensors)]
        for (old, new), count in Counter((a.dtype, b.dtype) for a, b in pairs if a.dtype != b.dtype).items():
            yield f"{format_count(count, 'tensor')} converted from {old} to {new}."
        if count := sum(old.value == new.value for old, new in pairs):
            yield f"{format_count(count, 'tensor')} moved to another file or name, with the same values."
        if renamed := [(old.name, new.name) for old, new in pairs if old.name != new.name]:
            yield f"{format_count(len(renamed), 'name')} changed prefix, such as {renamed[0][0]} to {renamed[0][1]}."

    def _truncate[T](self, rows: Sequence[T], limit: int, noun: str) -> tuple[Sequence[T], list[str]]:
        """Return the rows to show, and a line that counts the rest if there are any."""
        if self._show_all or len(rows) <= limit:
            return rows, []
        return rows[:limit], [f"... and {format_count(len(rows) - limit, f'more {noun}')} (--all lists them)"]

    def _format_label(self, entry: DiffEntry) -> str:
        return format_label(entry, self._name_counts[entry.name] > 1)

    def _format_section(
        self, title: str, entries: Sequence[DiffEntry], describe: Callable[[DiffEntry], str]
    ) -> list[str]:
        shown, rest = self._truncate(entries, _ROW_LIMIT, "tensor")
        return _indent_section(title, [*format_table((self._format_label(e), describe(e)) for e in shown), *rest])

    def _format_groups(self, noun: str, groups: dict[str, DriftTotals]) -> list[str]:
        if not groups:
            return []
        shown, rest = self._truncate(sorted(groups, key=lambda name: _get_rank(groups[name])), _GROUP_LIMIT, noun)
        names = sorted(shown, key=get_natural_sort_key) if noun == "layer" else shown
        rows = ((name, f"{groups[name].tensor_count:,}", *_format_drift(groups[name])) for name in names)
        return _indent_section(f"By {noun}", [*format_table([(noun, "tensors", *_DRIFT_COLUMNS), *rows]), *rest])

    def _format_movers(self, entries: Sequence[DiffEntry]) -> list[str]:
        if not entries:
            return []
        ranked = sorted(((entry, sum_drifts([entry])) for entry in entries), key=lambda pair: _get_rank(pair[1]))
        shown, rest = self._truncate(ranked, _ROW_LIMIT, "tensor")
        rows = ((self._format_label(entry), *_format_drift(totals)) for entry, totals in shown)
        return _indent_section("Largest movers", [*format_table([("tensor", *_DRIFT_COLUMNS), *rows]), *rest])

    def _format_files(self) -> list[str]:
        # Edited files come first, so that a new set of shards doesn't push config.json out of the list.
        ordered = sorted(self._files, key=lambda entry: not (entry.before and entry.after))
        shown, rest = self._truncate(ordered, 2 * _ROW_LIMIT, "file")
        lines = []
        for entry, line in zip(shown, format_table((e.file, _describe_file(e)) for e in shown), strict=True):
            outermost_first = sorted(entry.keys or [], key=lambda key: len(key["path"]))
            keys, more_keys = self._truncate(outermost_first, _ROW_LIMIT, "key")
            lines += [line, *(f"  {text}" for text in (*map(self._format_key, keys), *more_keys))]
        return _indent_section("Files", [*lines, *rest])

    def _format_key(self, key: Json) -> str:
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key["path"]).removeprefix(".")
        old, new = (json.dumps(key[side], ensure_ascii=False) if side in key else "" for side in ("before", "after"))
        if not self._show_all:
            old, new = _shorten_pair(old, new)
        if old and new:
            return f"~ {path or '(root)'}: {old} -> {new}"
        return f"{'+' if new else '-'} {path}: {old or new}"


def _shorten_pair(old: str, new: str) -> tuple[str, str]:
    """Cut two long texts to a window that holds their first difference."""
    index = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
    start = 0 if index < _VALUE_WIDTH - 10 else index - 20
    end = start + _VALUE_WIDTH
    old, new = ("..." * (start > 0) + text[start:end] + "..." * (len(text) > end) for text in (old, new))
    return old, new


def _indent_section(title: str, lines: Sequence[str]) -> list[str]:
    return ["", title, *(f"  {line}" for line in lines)] if lines else []


def _is_header_edit(entry: DiffEntry) -> bool:
    return all(isinstance(side, Blob) and side.is_header for side in (entry.before, entry.after))


def _get_rank(totals: DriftTotals) -> float:
    """The largest relative distance sorts first. A move away from all zeros has none, and precedes them all."""
    return -totals.relative if totals.relative is not None else -math.inf if totals.l2 else 0


def _format_share(share: float) -> str:
    return f"{100 * share:,.0f}%" if 10 <= share < 1e4 else f"{100 * share:.3g}%"


def _format_drift(totals: DriftTotals) -> tuple[str, str, str]:
    relative = _format_share(totals.relative) if totals.relative is not None else "from 0" if totals.l2 else "-"
    share = _format_share(totals.changed_count / max(totals.value_count, 1))
    return relative, f"{totals.max_abs:.3g}", f"{totals.changed_count:,} ({share})"


def _format_spec(tensor: object) -> str:
    assert isinstance(tensor, Tensor)
    return f"{tensor.dtype} {list(tensor.shape)}"


def _describe_dropped(entry: DiffEntry) -> str:
    return _format_spec(entry.before) + (f", whose values remain in {entry.same_as}" if entry.same_as else "")


def _describe_file(entry: DiffEntry) -> str:
    if entry.before is None or entry.after is None:
        return "added" if entry.after else format_provenance(entry)
    if _is_header_edit(entry):
        return "header changed"
    if entry.keys is None:
        return f"changed, {format_size(entry.before.size)} to {format_size(entry.after.size)}"
    return f"{format_count(len(entry.keys), 'key')} changed" if entry.keys else "reformatted, with the same values"
