"""The command `surgery extract`."""

from pathlib import Path

import click

from ledger import console


@click.command
@console.directory_argument
@click.option("--from", "base", metavar="REV", required=True, help="The revision that the adapter will apply to.")
@console.target_option
@click.option("--out", metavar="ADAPTER", type=console.PATH, required=True, help="An absent or empty directory.")
@click.option("--rank", type=click.IntRange(1), help="The highest rank. Required for a change without stored factors.")
@console.json_option
def extract(folder: Path, base: str, target: str | None, out: Path, rank: int | None, as_json: bool) -> None:
    """Write a change as a LoRA adapter that PEFT loads, and report its error."""
    from surgery.merging.adapters.extraction import extract_adapter

    result = extract_adapter(folder, out, base, target, rank=rank)
    console.print_result(as_json, result.to_json(), result.format_lines())


COMMANDS = (extract,)
