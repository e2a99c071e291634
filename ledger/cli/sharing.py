"""Commands that take a revision, or the difference between two, somewhere else."""

__lazy_modules__ = ["ledger.formats.training_state"]

from pathlib import Path

import click

import ledger
from ledger import console
from ledger.cli import options
from ledger.cli.output import print_record
from ledger.console import print_result
from ledger.formats.training_state import read_omitted_list
from ledger.utils.text import format_count, format_size


@click.command
@console.directory_argument
@options.output_directory_option
@console.revision_option
@options.pass_ledger
def checkout(repository: "ledger.Ledger", out: str, rev: str | None, as_json: bool) -> None:
    """Write any revision to a new directory."""
    path = repository.checkout(out, rev)
    print_result(as_json, {"path": str(path)}, f"Wrote {out}")


@click.command
@console.directory_argument
@options.output_directory_option
@click.option("--training-state", is_flag=True, help="Include optimizer state and intermediate checkpoints.")
@options.pass_ledger
def publish(repository: "ledger.Ledger", out: str, training_state: bool, as_json: bool) -> None:
    """Write a directory that is safe to share: the current files and the signed chain."""
    path = repository.publish(out, training_state=training_state)
    omitted = read_omitted_list(path)
    note = f", without {format_count(len(omitted), 'file')} of training state" if omitted else ""
    print_result(as_json, {"path": str(path), "omitted": omitted}, f"Wrote {out}{note}")


@click.command
@console.directory_argument
@click.option("--out", metavar="FILE", required=True, help="The patch to write.")
@console.base_option
@console.target_option
@options.pass_ledger
def export(repository: "ledger.Ledger", out: str, base: str | None, target: str | None, as_json: bool) -> None:
    """Write a signed patch between two revisions."""
    result = repository.export(out, base, target)
    print_result(
        as_json, result, f"Wrote {out}: revision {result['from']} to {result['to']}, {format_size(result['bytes'])}"
    )


@click.command
@console.add_directory_and_argument("patch")
@console.keys_option
@console.json_option
def apply(folder: Path, patch: str, keys: tuple[str, ...], as_json: bool) -> None:
    """Turn a patch's base into the bytes of its result. What a loader reads must match."""
    record = ledger.apply(folder, patch, keys)
    print_record(as_json, record, "Nothing to do: the patch is applied already.")


commands = [checkout, publish, export, apply]
