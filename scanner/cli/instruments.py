"""The commands `scanner census`, `scanner severance`, `scanner turnover` and `scanner experts`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import ledger
import scanner
import surgery
from ledger import console
from scanner.cli.outputs import plot_option, require_output_paths
from surgery.console import device_option
from surgery.toolkit import read_text

_COUNT = click.IntRange(min=2)


_module_option = click.option(
    "--module", "modules", multiple=True, metavar="PATTERN", help="Such as 'model.layers.*.mlp'."
)
_csv_option = click.option("--csv", "csv_path", metavar="FILE", type=console.PATH, help="Write the rows to a CSV file.")


def _create_command(
    name: str,
    help: str,
    instrument: Callable[..., Any],
    own_option: Callable[[Callable[..., None]], Callable[..., None]] = _module_option,
    window_count: int = 16,
) -> click.Command:
    @click.command(name, help=help, context_settings={"show_default": True})
    @console.directory_argument
    @click.option("--text", type=console.PATH, required=True, metavar="FILE", help="Text to measure on, in UTF-8.")
    @own_option
    @console.revision_option
    @click.option("--windows", type=_COUNT, default=window_count, help="Windows, evenly spaced in the text.")
    @click.option("--length", type=_COUNT, default=64, help="Tokens in a window.")
    @plot_option
    @device_option
    @console.json_option
    def run_instrument(
        folder: Path,
        text: Path,
        rev: str | None,
        windows: int,
        length: int,
        plot_path: Path | None,
        device: str | None,
        as_json: bool,
        csv_path: Path | None = None,
        **options: Any,
    ) -> None:
        ledger.open(folder).record(rev)  # Report an unknown revision before the slow imports.
        require_output_paths(folder, plot_path, csv_path)
        content = read_text(text)
        tracked_model = surgery.open(folder, rev, device)
        result = instrument(
            tracked_model, surgery.windows(tracked_model.tokenizer, content, length, windows), **options
        )
        if csv_path:
            with csv_path.open("w", encoding="utf-8", newline="") as file:
                result.write_csv(file)
        if plot_path:
            result.plot().savefig(plot_path)
        console.print_result(as_json, result.to_json(), result.table())

    return run_instrument


census = _create_command(
    "census",
    "Measure how much each module writes into the residual stream.",
    lambda tracked_model, tokens, modules: scanner.census(tracked_model, tokens, modules),
)
severance = _create_command(
    "severance",
    "Sever each module in turn, and measure the rise in next-token loss.",
    lambda tracked_model, tokens, modules: scanner.severance(tracked_model, surgery.Metric.loss(tokens), modules),
)
turnover = _create_command(
    "turnover",
    "Measure how much each block changes its input state.",
    lambda tracked_model, tokens, modules: scanner.turnover(tracked_model, tokens, modules),
)
experts = _create_command(
    "experts",
    "Measure each routed expert's use and saliency. --json and --csv give every expert, for `drop_experts`.",
    lambda tracked_model, tokens: scanner.experts(tracked_model, tokens),
    _csv_option,
    window_count=128,
)

COMMANDS = (census, severance, turnover, experts)
