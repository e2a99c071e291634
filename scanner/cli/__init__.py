"""The `scanner` command: a thin layer over the Python API."""

from pathlib import Path
from typing import Any

import click

import scanner
from ledger import Json, console
from ledger.console import print_result
from scanner.causal.settings import SITES, TraceSettings
from scanner.cli import instruments
from scanner.cli.outputs import plot_option, require_output_paths
from scanner.neurons import formatting
from scanner.neurons.settings import Settings
from surgery.console import create_model_group, device_option, pass_process_group, run_model_group
from surgery.toolkit import ProcessGroup

_DEFAULT_ROW_COUNT = 20

_csv_option = click.option(
    "--csv", "csv_path", metavar="FILE", type=console.PATH, help="Write the neurons to a CSV file."
)


@click.command(context_settings={"show_default": True})
@console.directory_argument
@click.option("--probes", metavar="FILE", help="Prompts with two labels. Default: factual against syntactic.")
@click.option("--alpha", default=Settings.alpha, help="The family-wise error rate over all neurons.")
@click.option("--half-level", default=Settings.half_level, help="The significance level within each half.")
@click.option("--min-kappa", default=Settings.min_kappa, help="The minimum kappa of a reliable layer.")
@click.option("--seed", default=Settings.seed, help="Seeds the split into halves.")
@click.option(
    "--attribution/--no-attribution",
    default=Settings.attribution,
    help="Require a label's neuron to raise the probability of its class's answers.",
)
@_csv_option
@plot_option
@device_option
@console.json_option
@pass_process_group
def scan(
    group: ProcessGroup,
    /,
    folder: Path,
    probes: str | None,
    csv_path: Path | None,
    plot_path: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Record an identity and a verdict for every neuron."""
    require_output_paths(folder, plot_path, csv_path)
    catalog = scanner.scan(folder, probes, group=group, **settings)
    if not group.is_root:
        return
    summary = _export_catalog(catalog, None, csv_path, plot_path)
    print_result(as_json, summary, formatting.format_summary(summary))


@click.command
@console.directory_argument
@console.revision_option
@click.option("--label", help="Only this class, or `abstain`.")
@click.option("--layer", "layers", type=int, multiple=True, help="Only this layer. Can be repeated.")
@click.option("--expert", "experts", type=int, multiple=True, help="Only this routed expert. Can be repeated.")
@click.option("--reason", help="Only abstentions for this reason, such as `dead`.")
@click.option(
    "--top", type=int, help=f"Only this many. Default: {_DEFAULT_ROW_COUNT} are printed, and all go to --csv."
)
@_csv_option
@plot_option
@console.json_option
def show(
    folder: Path, rev: str | None, csv_path: Path | None, plot_path: Path | None, as_json: bool, **filters: Any
) -> None:
    """List a catalog's neurons: labelled first, by attribution and then by |t|."""
    require_output_paths(folder, plot_path, csv_path)
    catalog = scanner.load(folder, rev)
    indices = catalog.select(**filters)
    rows = list(catalog.iterate_rows(indices[: filters["top"] or _DEFAULT_ROW_COUNT]))
    summary = _export_catalog(catalog, indices, csv_path, plot_path) | {"matched": len(indices), "rows": rows}
    lines = [*formatting.format_summary(summary), "", *formatting.format_neurons(rows, len(indices))]
    print_result(as_json, summary, lines)


def _export_catalog(catalog: "scanner.Catalog", indices: Any, csv_path: Path | None, plot_path: Path | None) -> Json:
    """Write the requested files, and return the summary to print."""
    if csv_path:
        with csv_path.open("w", encoding="utf-8", newline="") as file:
            catalog.write_csv(file, indices)
    if plot_path:
        scanner.plot_catalog(catalog).savefig(plot_path)
    return {"record": catalog.record, **catalog.summarize()}


@click.command
@console.directory_argument
@console.base_option
@console.target_option
@click.option("--other", metavar="DIR", help="Compare with this tracked model, whose revision --to then names.")
@console.json_option
def diff(folder: Path, base: str | None, target: str | None, other: str | None, as_json: bool) -> None:
    """List the neurons that changed, moved, vanished or appeared."""
    changes = scanner.diff(folder, base, target, other)
    print_result(as_json, vars(changes), str(changes).splitlines())


@click.command(context_settings={"show_default": True})
@console.directory_argument
@click.option("--prompt", required=True, help="The text before the answer.")
@click.option("--subject", required=True, help="The part of the prompt to corrupt.")
@click.option("--answer", help="Default: the model's most probable next token.")
@console.revision_option
@click.option("--site", type=click.Choice(SITES), default=TraceSettings.site, help="The output to restore.")
@click.option("--window", type=int, help="Layers restored at once. Default: 1 for residual, else a fifth of them.")
@click.option("--samples", default=TraceSettings.samples, help="Corrupted runs to average over.")
@click.option("--noise", default=TraceSettings.noise, help="In standard deviations of the embeddings.")
@click.option("--seed", default=TraceSettings.seed, help="Seeds the noise.")
@plot_option
@device_option
@console.json_option
def trace(folder: Path, plot_path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Locate a fact by causal tracing."""
    require_output_paths(folder, plot_path)
    result = scanner.trace(folder, **arguments)
    if plot_path:
        scanner.plot_trace(result).savefig(plot_path)
    print_result(as_json, vars(result) | {"restored": result.restored.tolist()}, str(result).splitlines())


app = create_model_group(
    "Analyse a tracked model's neurons and layers. No weight is changed.",
    *(scan, show, diff, trace),
    *instruments.COMMANDS,
)


def main() -> None:
    run_model_group(app, "scanner", distributed_commands=("scan",))
