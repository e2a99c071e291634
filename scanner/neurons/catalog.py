"""A scan's result: every neuron's identity and verdict, as arrays, and its sealed form in the ledger."""

import csv
import dataclasses
import math
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TextIO

import numpy as np

import ledger
from ledger import Array, Displayable
from scanner.neurons import formatting
from scanner.neurons.probes import ABSTAIN, normalize_name
from scanner.neurons.settings import Settings
from scanner.neurons.statistics import WelchTest, compute_threshold
from scanner.neurons.verdicts import Findings, Verdict

KIND, ATTACHMENT, FORMAT = "scan", "catalog", 2
REASONS = [verdict.reason for verdict in Verdict if verdict.reason]


@dataclass(frozen=True, eq=False, repr=False)
class Catalog(Displayable):
    """The result of `scan`. An array is [neuron], with the layers concatenated, unless another shape is given."""

    fingerprint: str  # the digest of the state that it describes: weights, config and tokenizer
    classes: tuple[str, str]
    settings: Settings
    probes: dict[str, dict[str, Any]]  # for each class: prompts, units, mean_tokens, answered
    widths: Array  # [layer]
    ffns: Array  # [FFN, 3]: layer, expert (-1 for a dense FFN or a shared expert) and width
    identity: Array  # [neuron, 32] bytes of SHA-256
    means: Array  # [class, neuron]
    t: Array
    df: Array
    halves: Array  # [half, neuron]
    verdict: Array
    kappa: Array  # [layer]
    attribution: Array  # [class, neuron], in nats; NaN for a class that has none
    observations: Array  # [class, FFN]
    record: int | None = None

    def __len__(self) -> int:
        return len(self.verdict)

    def __repr__(self) -> str:
        return f"<Catalog of {len(self):,} neurons: {self._count_labels(self.verdict)}>"

    def __str__(self) -> str:
        return "\n".join(formatting.format_summary({"record": self.record, **self.summarize()}))

    @cached_property
    def layer(self) -> Array:
        """Each neuron's layer index."""
        return np.repeat(np.arange(len(self.widths)), self.widths)

    @cached_property
    def expert(self) -> Array:
        """Each neuron's routed expert, or -1 in a dense FFN or a shared expert."""
        return np.repeat(self.ffns[:, 1], self.ffns[:, 2])

    @cached_property
    def neuron(self) -> Array:
        """Each neuron's index within its FFN or expert."""
        return np.concatenate([np.arange(width) for width in self.ffns[:, 2]])

    @cached_property
    def label(self) -> Array:
        """A class, or "abstain"."""
        labels: Array = np.take(np.array([*self.classes, ABSTAIN]), np.minimum(self.verdict, 2))
        return labels

    @cached_property
    def reason(self) -> Array:
        """Why the scan abstains, or "" for a labelled neuron."""
        reasons: Array = np.take(np.array([verdict.reason for verdict in Verdict]), self.verdict)
        return reasons

    @cached_property
    def p(self) -> Array:
        """The two-sided p-value of `t`, with no correction."""
        return WelchTest(self.t, self.df).p

    @cached_property
    def threshold(self) -> Array:
        """The Bonferroni threshold on |t|, at each neuron's degrees of freedom."""
        return compute_threshold(self._corrected_alpha, self.df)

    def select(
        self,
        label: str | None = None,
        layers: Iterable[int] | int = (),
        reason: str | None = None,
        top: int | None = None,
        experts: Iterable[int] | int = (),
    ) -> Array:
        """Filter and rank the neurons.

        Args:
            label: A class, or "abstain".
            layers: One layer index or several. By default all layers.
            reason: A reason to abstain, such as "dead".
            top: The maximum number of results.
            experts: One routed expert's index or several. By default all neurons, in an expert or not.

        Returns:
            Indices into the catalog's arrays: labelled neurons first, by descending attribution to their class, and
            then by descending |t|.

        Raises:
            UsageError: The catalog has no such `label`, layer, expert or `reason`, or `top` is less than 1.
        """
        mask = np.ones(len(self), dtype=bool)
        if label is not None:
            mask &= self.label == _require_choice(normalize_name(label), [*self.classes, ABSTAIN], "label")
        if reason is not None:
            mask &= self.reason == _require_choice(normalize_name(reason).replace("-", " "), REASONS, "reason")
        for name, selected, values, count in (
            ("layer", layers, self.layer, len(self.widths)),
            ("expert", experts, self.expert, self.ffns[:, 1].max() + 1),
        ):
            if choices := list(selected) if isinstance(selected, Iterable) else [selected]:
                mask &= np.isin(values, [_require_choice(choice, range(count), name) for choice in choices])
        if top is not None and top < 1:
            raise ledger.UsageError(f"top must be at least 1, not {top}")
        indices = np.flatnonzero(mask)
        attribution = np.nan_to_num(self._get_label_attribution(indices))
        keys = -np.abs(self.t[indices]), -attribution, self.verdict[indices] > Verdict.SECOND_CLASS
        return indices[np.lexsort(keys)][:top]

    def places(self, indices: Array) -> list[tuple[int, ...]]:
        """For each of `indices`, what `surgery.ablate` takes: (layer, neuron), or (layer, expert, neuron)."""
        triples = np.stack([self.layer[indices], self.expert[indices], self.neuron[indices]], axis=1).tolist()
        return [(layer, neuron) if expert < 0 else (layer, expert, neuron) for layer, expert, neuron in triples]

    def iterate_rows(self, indices: Array | None = None) -> Iterator[dict[str, Any]]:
        """A JSON object for the neuron at each of `indices`, by default all. A number that isn't finite is None."""
        columns = self._build_columns(indices)
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))

    def write_csv(self, file: TextIO, indices: Array | None = None) -> None:
        """Write the rows of `iterate_rows(indices)` to `file`, after a header."""
        columns = self._build_columns(indices)
        # A spreadsheet would evaluate a label that starts like a formula.
        columns["label"] = ["'" + label if label[0] in "=+-@" else label for label in columns["label"]]
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))

    def summarize(self) -> dict[str, Any]:
        """Counts and settings as JSON values. They are the public details of the scan's record."""
        counts = np.bincount(self.verdict, minlength=len(Verdict)).tolist()
        layers = zip(np.split(self.verdict, np.cumsum(self.widths)[:-1]), _to_json_numbers(self.kappa), strict=True)
        is_expert = self.ffns[:, 1] >= 0
        is_tested = self.verdict[np.cumsum(self.ffns[:, 2]) - 1] != Verdict.TOO_FEW_TOKENS
        return {
            "neurons": len(self),
            "labelled": sum(counts[:2]),
            "abstained": sum(counts[2:]),
            "labels": self._count_labels(self.verdict),
            "reasons": dict(zip(REASONS, counts[2:], strict=True)),
            "layers": [{"kappa": kappa, "labels": self._count_labels(verdicts)} for verdicts, kappa in layers],
            "experts": {"routed": int(is_expert.sum()), "tested": int((is_expert & is_tested).sum())},
            "probes": self.probes,
            "settings": dataclasses.asdict(self.settings),
            "fingerprint": self.fingerprint,
        }

    def to_sealed_bytes(self) -> bytes:
        """The attachment that `load` reads, sealed to `fingerprint`."""
        meta = {"format": FORMAT, "classes": list(self.classes), "settings": dataclasses.asdict(self.settings)}
        arrays = {name: getattr(self, name) for name in ("widths", "ffns", "identity", *Findings._fields)}
        return ledger.seal(arrays, self.fingerprint, meta | {"probes": self.probes})

    @property
    def _corrected_alpha(self) -> float:
        return self.settings.alpha / len(self)

    def _get_label_attribution(self, indices: Array) -> Array:
        """Each neuron's attribution to the class of its label, and NaN if it has no label."""
        verdicts = self.verdict[indices]
        values: Array = np.where(verdicts <= Verdict.SECOND_CLASS, self.attribution[verdicts % 2, indices], np.nan)
        return values

    def _count_labels(self, verdicts: Array) -> dict[str, int]:
        return {label: int(np.count_nonzero(verdicts == class_index)) for class_index, label in enumerate(self.classes)}

    def _build_columns(self, indices: Array | None) -> dict[str, list[Any]]:
        indices = np.arange(len(self)) if indices is None else indices
        hex_digits, df = self.identity[indices].tobytes().hex(), self.df[indices]
        return {
            "layer": self.layer[indices].tolist(),
            "neuron": self.neuron[indices].tolist(),
            "identity": [hex_digits[start : start + 64] for start in range(0, len(hex_digits), 64)],
            "label": self.label[indices].tolist(),
            "reason": self.reason[indices].tolist(),
            "t": _to_json_numbers(self.t[indices]),
            "threshold": _to_json_numbers(compute_threshold(self._corrected_alpha, df)),
            "df": _to_json_numbers(df),
            "p": _to_json_numbers(WelchTest(self.t[indices], df).p),
            **{
                f"mean_{label}": _to_json_numbers(means[indices])
                for label, means in zip(self.classes, self.means, strict=True)
            },
            "kappa": _to_json_numbers(self.kappa[self.layer[indices]]),
            "expert": [None if expert < 0 else expert for expert in self.expert[indices].tolist()],
            **{
                f"attribution_{label}": _to_json_numbers(attribution[indices])
                for label, attribution in zip(self.classes, self.attribution, strict=True)
            },
        }


def load(folder: str | os.PathLike[str], rev: ledger.Revision = None) -> Catalog:
    """Read a catalog that `scan` recorded.

    Args:
        folder: The tracked directory.
        rev: A record number, digest prefix or tag. By default the head.

    Returns:
        The catalog of that record if it is a scan, and otherwise the newest catalog of the same state.

    Raises:
        UsageError: The directory has no scan, or the catalog's format is newer than this release (`FormatError`).
        SealError: Every catalog describes another state, or the catalog is damaged.
    """
    repository = ledger.open(folder)
    revision = repository.record(rev)
    fingerprint = revision.state
    scans = [record for record in repository.log() if record.kind == KIND]
    if not scans:
        raise ledger.UsageError(f"{folder} has no catalog: create one with `scanner scan`")
    matching = [record for record in scans if record.state == fingerprint]
    if not matching:
        raise ledger.SealError(
            f"the catalog in record {scans[-1].number} describes other weights or files than record "
            f"{revision.number} has: scan again, or specify revision {scans[-1].number}"
        )
    record = revision if revision.kind == KIND else matching[-1]
    sealed = ledger.unseal(repository.attachment(record, ATTACHMENT), fingerprint)
    meta, arrays = sealed.meta, dict(sealed.arrays)
    if meta.get("format") not in (1, FORMAT):
        raise ledger.FormatError(f"the catalog in record {record.number} needs a newer weightledger")
    classes, settings = tuple(meta["classes"]), Settings(**meta["settings"])
    if meta["format"] == 1:  # It has one dense FFN in each layer, and no attribution.
        widths, settings = arrays["widths"], dataclasses.replace(settings, attribution=False)
        arrays["ffns"] = np.array([(layer, -1, width) for layer, width in enumerate(widths)])
        arrays["attribution"] = np.full_like(arrays["means"], np.nan)
        arrays["observations"] = np.array([[meta["probes"][label]["units"]] * len(widths) for label in classes])
    return Catalog(fingerprint, classes, settings, meta["probes"], **arrays, record=record.number)


def _require_choice(value: Any, choices: Collection[Any], name: str) -> Any:
    if not choices:
        raise ledger.UsageError(f"this catalog has no {name} {value!r}, nor any other")
    if value not in choices:
        description = f"0 to {len(choices) - 1}" if isinstance(choices, range) else ", ".join(map(repr, choices))
        raise ledger.UsageError(f"this catalog has no {name} {value!r}, only {description}")
    return value


def _to_json_numbers(numbers: Array) -> list[float | None]:
    return [number if math.isfinite(number) else None for number in numbers.tolist()]
