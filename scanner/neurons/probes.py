"""The prompts of a scan: two classes, in groups, split into halves."""

import hashlib
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ledger import UsageError
from surgery.toolkit import convert_all_rows, read_table

ABSTAIN = "abstain"
MIN_UNITS = 8  # For each class, so that each half estimates a variance from at least four.


@dataclass(frozen=True)
class Probe:
    """A prompt of one class. Prompts that share a template share a `group`, and count as one observation.

    With `answer`, the scan reports whether the model predicts it. Raises `UsageError` if `prompt` or `label` is blank.
    """

    prompt: str
    label: str
    group: str | None = None
    answer: str | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) and text.strip() for text in (self.prompt, self.label)):
            raise UsageError(f"a probe needs text as its prompt and its label, not {self.prompt!r} and {self.label!r}")
        object.__setattr__(self, "label", normalize_name(self.label))
        object.__setattr__(self, "group", None if self.group is None else normalize_name(str(self.group)))
        object.__setattr__(self, "answer", self.answer or None)


@dataclass(frozen=True)
class Unit:
    """One observation: the prompts of one class in one group."""

    class_index: int
    half: int
    probes: tuple[Probe, ...]


@dataclass(frozen=True)
class ProbeDesign:
    classes: tuple[str, str]
    units: tuple[Unit, ...]

    @property
    def probes(self) -> list[Probe]:
        """Every probe, in the order of `units`."""
        return [probe for unit in self.units for probe in unit.probes]


def normalize_name(name: str) -> str:
    """Case-fold a label or a group name, and normalise it to NFC."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def read_probes(path: str | os.PathLike[str] | None = None) -> list[Probe]:
    """Return the probes in a table, or by default the built-in factual and syntactic ones.

    Args:
        path: A table with the columns `prompt` and `label`, and optionally `group` and `answer`.

    Raises:
        UsageError: The file can't be parsed, or rows are invalid (`surgery.InvalidRows`).
    """
    rows = read_table(Path(__file__).parents[1] / "probes.csv" if path is None else path, ("prompt", "label"))
    return convert_all_rows(
        rows,
        lambda row: Probe(
            row.get_text("prompt"),
            row.get_text("label"),
            row.get_optional_text("group"),
            row.get_optional_text("answer"),
        ),
    )


def build_design(probes: Sequence[Probe], seed: int = 0) -> ProbeDesign:
    """Collect probes into units, and assign whole groups to two halves, independently of the probes' order."""
    classes = _get_classes(probes)
    groups: dict[str, dict[int, list[Probe]]] = defaultdict(lambda: defaultdict(list))
    for probe in _deduplicate_probes(probes):
        name = f"group {probe.group}" if probe.group else f"prompt {probe.prompt}"
        groups[name][classes.index(probe.label)].append(probe)

    units: list[Unit] = []
    group_counts: Counter[tuple[int, ...]] = Counter()
    for name in sorted(groups, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest()):
        # Stratify by the classes that a group has, so that each half gets half of each class.
        class_indices = tuple(sorted(groups[name]))
        half = (group_counts[class_indices] + len(class_indices)) % 2
        group_counts[class_indices] += 1
        units += [Unit(class_index, half, tuple(groups[name][class_index])) for class_index in class_indices]

    for class_index, label in enumerate(classes):
        if (count := sum(unit.class_index == class_index for unit in units)) < MIN_UNITS:
            raise UsageError(
                f"too few prompts: {label!r} has {count}, counting each group as one, and a scan needs {MIN_UNITS}"
            )
    return ProbeDesign(classes, tuple(units))


def _get_classes(probes: Sequence[Probe]) -> tuple[str, str]:
    labels = sorted({probe.label for probe in probes})
    if len(labels) != 2:
        preview = ", ".join(map(repr, labels[:5])) + (", ..." if len(labels) > 5 else "")
        raise UsageError(f"a scan contrasts two labels, and the probes have {len(labels)}: {preview}")
    if ABSTAIN in labels:
        raise UsageError(f"{ABSTAIN!r} is the verdict for undecided neurons: use another label for the class")
    return labels[0], labels[1]


def _deduplicate_probes(probes: Sequence[Probe]) -> list[Probe]:
    """A repeated prompt isn't an independent observation, and in both halves it would inflate their agreement."""
    seen: dict[str, Probe] = {}
    for probe in sorted(probes, key=lambda probe: (probe.prompt, probe.group or "", probe.answer or "")):
        if seen.setdefault(probe.prompt, probe).label != probe.label:
            raise UsageError(f"the prompt {probe.prompt!r} has both labels")
    return list(seen.values())
