"""A difference with its provenance, and its text output."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ledger.core.paths import is_git_file
from ledger.core.segments import Difference, Json, Tensor
from ledger.errors import IntegrityError
from ledger.utils.notebook import Displayable
from ledger.utils.text import format_count, format_table


@dataclass(frozen=True)
class Changed(Difference, Displayable):
    """A difference with its provenance: exactly one of a certificate and a measured drift."""

    certificate: Json | None = None
    drift: Json | None = None

    @classmethod
    def from_json(cls, fields: Json) -> "Changed":
        return cls(*cls._parse(fields), **fields["provenance"])

    def __post_init__(self) -> None:
        if (self.certificate is None) == (self.drift is None):
            raise IntegrityError(f"{self.after or self.before} must have either a certificate or a drift")

    def to_json(self) -> Json:
        provenance = {"drift": self.drift} if self.certificate is None else {"certificate": self.certificate}
        return super().to_json() | {"provenance": provenance}

    def __str__(self) -> str:
        return format_changes([self])[0]


def format_provenance(change: Changed) -> str:
    if change.certificate is not None:
        sources = [part["source"] for part in change.certificate["parts"]]
        names = (
            f"{source['name']} of {source.get('origin') or 'revision ' + str(source['revision'])}" for source in sources
        )
        return f"certified {'copy' if change.certificate['axis'] is None else 'slices'} of {', '.join(names)}"
    if change.after is None and is_git_file(change.file):
        return "no longer tracked"
    drift = change.drift or {}
    before, after, conversion = change.before, change.after, ""
    if isinstance(before, Tensor) and isinstance(after, Tensor):
        if before.value == after.value:
            return "moved, with the same values"
        if before.value[:2] != after.value[:2]:
            conversion = f"{before.dtype} {list(before.shape)} to {after.dtype} {list(after.shape)}"
    if drift["type"] != "numeric":
        return conversion or ("bytes changed" if drift["type"] == "bytes" else str(drift["type"]))
    relative = "" if drift["relative"] is None else f", {100 * drift['relative']:.3g}% of the norm"
    nonfinite = f", {drift['nonfinite']:,} not finite" if drift["nonfinite"] else ""
    summary = f"{format_count(drift['changed'], 'value')} moved, by at most {drift['max_abs']:.3g}{relative}{nonfinite}"
    return f"{conversion}; {summary}" if conversion else summary


def format_digests(change: Difference) -> str:
    return " -> ".join(side.sha256[:12] if side else "none".ljust(12) for side in (change.before, change.after))


def format_label(change: Difference, with_file: bool = False) -> str:
    """The tensor's name, or the file. A tensor in a subdirectory gets its file, as components repeat names."""
    if change.name is None:
        return str(change.after or change.before)
    location = f" in {change.file}" if with_file or "/" in change.file else ""
    old_name = f" (was {change.before.name})" if change.before and change.before.name != change.name else ""
    return f"{change.name}{location}{old_name}"


def format_changes(changes: Iterable[Changed]) -> list[str]:
    changes = list(changes)
    counts = Counter(change.name for change in changes)
    return format_table(
        (format_label(change, counts[change.name] > 1), format_digests(change), format_provenance(change))
        for change in changes
    )
