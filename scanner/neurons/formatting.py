"""Format a catalog as lines for a terminal."""

from collections.abc import Iterator
from typing import Any

from ledger import format_table


def format_summary(summary: dict[str, Any]) -> Iterator[str]:
    yield (
        f"Record {summary['record']}: {summary['neurons']:,} neurons, "
        f"{summary['labelled']:,} labelled, {summary['abstained']:,} abstained."
    )
    rows = []
    for label, count in summary["labels"].items():
        probes = summary["probes"][label]
        description = (
            f"{probes['prompts']:,} prompts in {probes['units']:,} groups, {probes['mean_tokens']:.1f} tokens each"
        )
        answered = "" if probes["answered"] is None else f", {probes['answered']:.0%} answered"
        rows.append((f"  {label}", f"{count:>9,}", description + answered))
    rows += [(f"  {reason}", f"{count:>9,}", "") for reason, count in summary["reasons"].items() if count]
    yield from format_table(rows)
    if (experts := summary["experts"])["routed"]:
        yield f"{experts['tested']:,} of {experts['routed']:,} routed experts had enough tokens of both classes."


def format_neurons(rows: list[dict[str, Any]], match_count: int) -> Iterator[str]:
    def format_number(value: float | None, spec: str = ".2f") -> str:
        return "-" if value is None else format(value, spec)

    if not rows:
        yield "No neuron matches."
        return
    cells = [
        (
            ":".join(str(row[name]) for name in ("layer", "expert", "neuron") if row[name] is not None),
            row["label"],
            format_number(row.get(f"attribution_{row['label']}"), ".3g"),
            *(format_number(row[name]) for name in ("t", "threshold", "kappa")),
            row["identity"][:12],
            row["reason"],
        )
        for row in rows
    ]
    yield from format_table([("neuron", "label", "attribution", "t", "threshold", "kappa", "identity", ""), *cells])
    if match_count > len(rows):
        yield f"... and {match_count - len(rows):,} more"
