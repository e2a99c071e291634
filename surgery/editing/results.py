"""The result of an edit, and how a plan becomes a record."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ledger import Displayable, Ledger, Record, Refused, Shadow, escape_text, format_count
from surgery.data.facts import Control, Fact
from surgery.data.templates import BUILTIN_TEMPLATES
from surgery.editing import history
from surgery.editing.gate.verdict import Verdict
from surgery.editing.planning import Plan
from surgery.evaluation.shadows import format_shadow_changes


@dataclass(frozen=True)
class EditResult(Displayable):
    """The outcome of `edit` or `retract`. Printed, it shows the gate's figures and a few replies before and after."""

    record: Record | None
    """None after a dry run or a refusal."""
    installed: tuple[Fact, ...]
    layers: tuple[int, ...]
    verdict: Verdict
    shadow: Shadow | None = None
    """After a shadow edit, the digests that it would give. `record` is then the note that holds them."""

    @classmethod
    def from_plan(cls, plan: Plan, record: Record | None = None) -> "EditResult":
        missed = set(plan.verdict.missed)
        installed = tuple(fact for fact in plan.facts if fact not in missed)
        return cls(record, installed, tuple(plan.settings.layers or ()), plan.verdict)

    def __str__(self) -> str:
        return "\n".join(map(escape_text, self.format_lines()))

    def format_lines(self) -> Iterator[str]:
        verdict = self.verdict
        facts = f"{len(self.installed):,} of {format_count(len(self.installed) + len(verdict.missed), 'fact')}"
        if self.record:
            yield f"Record {self.record.number}: {self.record.message}."
        if self.shadow:
            yield from (
                f"Nothing was applied. Installing {facts} would give:",
                *format_shadow_changes(self.shadow.to_json()),
            )
        elif self.record:
            action = f"Installed {facts} in" if self.installed or verdict.missed else "Changed"
            yield f"{action} layers {', '.join(map(str, self.layers))}."
        else:
            yield f"The gate {'would pass' if verdict.passed else 'refused'} this change. Nothing was written."
        yield from verdict.format_lines()

    def to_json(self) -> dict[str, Any]:
        verdict = self.verdict
        facts = {"missed": verdict.missed, "lost": verdict.lost, "retained": verdict.retained}
        controls = {"broken": verdict.broken, "ignored": verdict.ignored}
        return (
            {"ok": verdict.passed, "record": self.record and self.record.number, "layers": list(self.layers)}
            | {"installed": len(self.installed), "reasons": verdict.list_reasons()}
            | verdict.to_json()
            | ({"shadow": self.shadow.to_json()} if self.shadow else {})
            | {name: [fact.as_row() for fact in group] for name, group in facts.items()}
            | {name: [asdict(control) for control in group] for name, group in controls.items()}
            | {name: [pair._asdict() for pair in getattr(verdict, name)] for name in ("replies", "spoiled")}
        )


class GateRefused(Refused):
    """The gate refused an edit, and nothing was changed. `result` holds what it measured."""

    def __init__(self, result: EditResult) -> None:
        super().__init__("the gate refused the edit: " + "; ".join(result.verdict.list_reasons()))
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result,)


def commit_plan(
    repository: Ledger,
    plan: Plan,
    kind: str,
    message: str | None,
    removed: Sequence[Fact],
    controls: Sequence[Control],
    corpus_digest: str | None,
) -> Record:
    result, settings = EditResult.from_plan(plan), plan.settings
    if not plan.verdict.passed:
        raise GateRefused(result)
    # The record is public, so files are named by their digests or not at all.
    has_own_templates = settings.templates not in BUILTIN_TEMPLATES
    public = {"corpus": corpus_digest, "templates": None if has_own_templates else settings.templates}
    details = {
        "settings": asdict(settings) | public | {"layers": list(result.layers)},
        "anchor": plan.anchor.number,
        "facts": len(plan.facts),
        "controls": len(controls),
        "gate": plan.verdict.to_json(),
    }
    count = format_count(len(removed if kind == "retract" else result.installed), "fact")
    default = f"retract {count}" if kind == "retract" else f"install {count} with {settings.method}"
    with repository.change(message or default, kind=kind, details=details, base=plan.base) as change:
        for name, array in plan.restored.items():
            change.write(name, array)
        for name, update in plan.updates.items():
            change.update(name, update)
        summary = removed if kind == "retract" else result.installed
        history.attach_facts(change, result.installed, plan.verdict.missed, removed, controls, summary)
        if has_own_templates:
            change.attach("templates", Path(settings.templates).read_bytes())
    return change.record


def record_shadow(repository: Ledger, plan: Plan, shadow: Shadow, message: str | None) -> EditResult:
    details = shadow.to_json() | {"facts": len(plan.facts), "gate": plan.verdict.to_json()}
    default = f"shadow an edit of {format_count(len(plan.facts), 'fact')}"
    with repository.change(message or default, kind="shadow", details=details, base=plan.base) as change:
        change.attach("facts", json.dumps([fact.as_row() for fact in plan.facts]).encode())
    return replace(EditResult.from_plan(plan, change.record), shadow=shadow)
