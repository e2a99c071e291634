"""What the ledger says about earlier edits: the anchor, and the facts that are installed."""

import difflib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ledger import Change, FormatError, Ledger, Record, UsageError
from surgery.data.facts import PLACEHOLDER, Control, Fact, normalize_prompt

KINDS = ("edit", "retract")
FORMAT = 1


@dataclass(frozen=True)
class FactEntry:
    fact: Fact
    record: int


@dataclass(frozen=True)
class InstalledFacts:
    anchor: Record
    """The newest revision in force that the editors didn't make."""
    facts: tuple[FactEntry, ...]
    """Oldest first."""

    def find_by_prompt(self, prompt: str) -> FactEntry:
        matches = [
            entry
            for entry in self.facts
            if normalize_prompt(prompt.replace(PLACEHOLDER, entry.fact.subject or PLACEHOLDER)) == entry.fact.key
        ]
        if len(matches) > 1:
            one, other = (entry.fact.prompt for entry in matches[:2])
            raise UsageError(f"{prompt!r} could be {one!r} or {other!r}: write its subject in")
        if matches:
            return matches[0]
        close_matches = difflib.get_close_matches(prompt, [entry.fact.prompt for entry in self.facts], 1)
        raise UsageError(
            f"no installed fact has the prompt {prompt!r}"
            + (f": did you mean {close_matches[0]!r}?" if close_matches else "")
        )

    def find_replaced(self, new: Sequence[Fact]) -> list[FactEntry]:
        """The facts that have a new one's prompt, or give one of its wordings another target."""
        keys = {fact.key for fact in new}
        targets = {normalize_prompt(phrase.text): fact.target for fact in new for phrase in fact.phrases}

        def is_contradicted(fact: Fact) -> bool:
            return any(
                targets.get(normalize_prompt(phrase.text), fact.target) != fact.target for phrase in fact.phrases
            )

        return [entry for entry in self.facts if entry.fact.key in keys or is_contradicted(entry.fact)]


class EditHistory:
    def __init__(self, repository: Ledger) -> None:
        self._repository = repository
        self._lists_by_record: dict[str, tuple[list[Fact], list[Fact]]] = {}

    def find_anchor(self, revision: Record) -> Record:
        """Unlike the facts, this is known in a published copy too."""
        return _find_anchor(self._repository.lineage(revision))

    def read_facts(self, revision: Record) -> InstalledFacts:
        facts: dict[str, FactEntry] = {}
        lineage = list(self._repository.lineage(revision))
        for record in filter(_is_edit_record, reversed(lineage)):
            installed, dropped = self._read_lists(record)
            for fact in dropped + installed:
                facts.pop(fact.key, None)
            facts |= {fact.key: FactEntry(fact, record.number) for fact in installed}
        return InstalledFacts(_find_anchor(lineage), tuple(facts.values()))

    def read_controls(self, revision: Record) -> list[Control]:
        """The controls that the edits in force at `revision` were given."""
        records = filter(_is_edit_record, self._repository.lineage(revision))
        lists = (json.loads(self._repository.attachment(record, "facts"))["controls"] for record in records)
        return [Control(**row) for rows in lists for row in rows]

    def _read_lists(self, record: Record) -> tuple[list[Fact], list[Fact]]:
        if record.digest not in self._lists_by_record:
            if record.details["editor"] != FORMAT:
                raise FormatError(f"record {record.number} was made by a newer editor: upgrade weightledger")
            lists = json.loads(self._repository.attachment(record, "facts"))
            installed, missed, removed = (
                [Fact(**row) for row in lists[name]] for name in ("installed", "missed", "removed")
            )
            self._lists_by_record[record.digest] = installed, missed + removed
        return self._lists_by_record[record.digest]


def attach_facts(
    change: Change,
    installed: Sequence[Fact],
    missed: Sequence[Fact],
    removed: Sequence[Fact],
    controls: Sequence[Control],
    summary_facts: Sequence[Fact],
) -> None:
    """Keep an edit's text with its record, privately. `removed` are earlier facts that it replaced or retracted.

    The first of `summary_facts` is what `ledger log` prints.
    """
    lists = {"installed": installed, "missed": missed, "removed": removed}
    rows = {name: [fact.as_row() for fact in facts] for name, facts in lists.items()}
    change.details["editor"] = FORMAT
    change.attach("facts", json.dumps(rows | {"controls": [vars(control) for control in controls]}).encode())
    if summary_facts:
        suffix = f" (and {len(summary_facts) - 1:,} more)" if len(summary_facts) > 1 else ""
        change.attach("summary", f"{summary_facts[0].prompt} -> {summary_facts[0].target}{suffix}".encode())


def _find_anchor(lineage: Iterable[Record]) -> Record:
    return next(record for record in lineage if not _is_edit_record(record))


def _is_edit_record(record: Record) -> bool:
    return record.kind in KINDS and "editor" in record.details and "facts" in record.attachments
