"""The `surgery parity` command."""

from pathlib import Path
from typing import Any

import click

import surgery
from ledger import console
from surgery.console import device_option
from surgery.parity.results import ParityRefused
from surgery.parity.settings import DEFAULT_PREFIXES, Workload


def _parse_sizes(_context: click.Context, _option: click.Parameter, text: str | None) -> list[int] | None:
    return None if text is None else [click.INT(item) for item in text.replace(",", " ").split()]


def _format_sizes(sizes: Any) -> str:
    return ",".join(map(str, sizes))


@click.command
@console.directory_argument
@console.revision_option
@click.option(
    "--prefixes",
    metavar="N,...",
    callback=_parse_sizes,
    help=f"Default: {_format_sizes(DEFAULT_PREFIXES)}, truncated to the model's context.",
)
@click.option(
    "--bursts", metavar="N,...", callback=_parse_sizes, default=_format_sizes(Workload.bursts), show_default=True
)
@click.option("--suffix", type=int, default=Workload.suffix, show_default=True, help="Tokens in each suffix.")
@click.option("--seed", type=int, default=Workload.seed, show_default=True, help="Of the random tokens.")
@device_option
@console.json_option
def parity(folder: Path, rev: str | None, device: str | None, as_json: bool, **workload: Any) -> None:
    """Check that reusing a prefix's cache changes no logit, and only then time it."""
    Workload(**workload)  # Invalid options are refused before torch is imported.

    try:
        if rev is None:
            result = surgery.check_parity(folder, device=device, **workload)
        else:
            result = surgery.check_parity(surgery.open(folder, rev, device), **workload)
    except ParityRefused as refusal:
        console.print_result(as_json, refusal.to_json(), refusal.table())
        raise SystemExit(1) from None
    console.print_result(as_json, result.to_json(), result.table())


COMMANDS = (parity,)
