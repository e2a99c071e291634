"""The ancestors of a revision, as a graph of steps, and its drawing for a terminal."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ledger.core.records import Record, format_extent
from ledger.core.segments import Json
from ledger.report.lineage.inputs import Input, Origin, classify_record
from ledger.report.privacy import redact_paths
from ledger.utils.notebook import Displayable
from ledger.utils.text import escape_text, format_count

_LONG_VERSION = re.compile(r"(@[0-9a-f]{12})[0-9a-f]{28,}")
_MAX_TEXT_LENGTH = 100
_MAX_DRAWN_INPUT_COUNT = 8


@dataclass
class Step:
    """A node of the graph: one record, or a run of records that each build on the one before.

    Attributes:
        records: Its records, oldest first.
        previous: The revision that its first record builds on, or None.
        inputs: What else its records took.
    """

    records: list[Record] = field(repr=False)
    previous: int | None
    inputs: list[Input]

    @property
    def revision(self) -> int:
        """The number of its last record, by which other steps refer to it."""
        return self.records[-1].number

    @property
    def kind(self) -> str:
        """The kind of its records, such as `fine-tune`, `merge`, `adapter` or `edit`. `mixed` if they differ."""
        kinds = set(map(classify_record, self.records))
        return kinds.pop() if len(kinds) == 1 else "mixed"

    @property
    def label(self) -> str:
        """Its first and last record numbers."""
        return f"{self.records[0].number}..{self.revision}" if len(self.records) > 1 else str(self.revision)

    @property
    def summary(self) -> str:
        """One line that describes its records, without local paths."""
        last, kinds = self.records[-1], Counter(map(classify_record, self.records))
        message = _truncate(_LONG_VERSION.sub(r"\1", redact_paths(str(last.message))))
        record_count = format_count(len(self.records), "record")
        if len(kinds) > 1:
            return _truncate(f"{record_count}: " + ", ".join(f"{n:,} {kind}" for kind, n in kinds.most_common()))
        if len(self.records) > 1:
            return f"{record_count}, the last: {message}"
        return f"{message} ({format_extent(last)})" if last.has_changes else message

    def to_json(self) -> Json:
        fields = ("number", "digest", "time", "key")
        return {
            "revision": self.revision,
            "kind": self.kind,
            "summary": self.summary,
            "previous": self.previous,
            "inputs": [item.to_json() for item in self.inputs],
            "records": [
                {name: getattr(record, name) for name in fields}
                | {"kind": classify_record(record), "message": redact_paths(str(record.message))}
                for record in self.records
            ],
        }


@dataclass
class Lineage(Displayable):
    """Where a revision came from. Its `str` is the drawing.

    Attributes:
        name: The name of the tracked directory.
        record: The record of the revision.
        branches: Lists of steps, oldest first, in which each step builds on the one before. The first list leads to
            the revision. Any other leads to a revision that was undone or replaced, and was an input all the same.
        condensed: Whether the drawing lists only the first few inputs of a step.
    """

    name: str
    record: Record = field(repr=False)
    branches: list[list[Step]] = field(repr=False)
    condensed: bool = True

    @property
    def steps(self) -> list[Step]:
        """Every step, oldest first."""
        return sorted((step for branch in self.branches for step in branch), key=lambda step: step.revision)

    @property
    def origins(self) -> list[Origin]:
        """The models, adapters and patches from outside this ledger, in the order of their first use."""
        sources = (item.source for step in self.steps for item in step.inputs)
        return list(dict.fromkeys(source for source in sources if isinstance(source, Origin)))

    def to_json(self) -> Json:
        revision = {"revision": self.record.number, "digest": self.record.digest, "state": self.record.state}
        return {"name": self.name} | revision | {"steps": [step.to_json() for step in self.steps]}

    def __str__(self) -> str:
        return "\n".join(map(escape_text, format_lineage(self)))


def list_drawn_inputs(lineage: Lineage, step: Step, is_first: bool) -> list[tuple[str, str]]:
    """The role and the name of each input that is drawn. The first step of a branch also names what it builds on."""
    inputs = [Input("base", step.previous), *step.inputs] if is_first and step.previous is not None else step.inputs
    is_truncated = lineage.condensed and len(inputs) > _MAX_DRAWN_INPUT_COUNT
    shown = inputs[: _MAX_DRAWN_INPUT_COUNT - 1] if is_truncated else inputs
    rows = [(i.role, f"revision {i.source}" if isinstance(i.source, int) else _truncate(str(i.source))) for i in shown]
    return rows + [("more", format_count(len(inputs) - len(shown), "other input"))] * is_truncated


def format_lineage(lineage: Lineage) -> Iterator[str]:
    """Yield the lines of the drawing, oldest first. They still need `escape_text`."""
    label_width, kind_width = (max(len(getattr(step, name)) for step in lineage.steps) for name in ("label", "kind"))
    yield f"Lineage of {lineage.name} at revision {lineage.record.number} ({lineage.record.digest[:12]})"
    for branch in lineage.branches:
        yield ""
        if branch is not lineage.branches[0]:
            yield f"Revision {branch[-1].revision}, which was undone or replaced, and is an input:"
        for index, step in enumerate(branch):
            yield from ["│"] if index else []
            for row, (role, name) in enumerate(list_drawn_inputs(lineage, step, index == 0)):
                yield f"{'├' if index or row else '╭'}─○ {role}: {name}"
            yield f"●  {step.label:<{label_width}}  {step.kind:<{kind_width}}  {step.summary}"


def _truncate(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[: _MAX_TEXT_LENGTH - 3]}..."
