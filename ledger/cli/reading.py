"""Commands that show the history."""

__lazy_modules__ = ["ledger.core.records", "ledger.operations.blame", "ledger.operations.queries"]

import json
import sys

import click

import ledger
from ledger import console
from ledger.cli import options
from ledger.cli.output import format_message
from ledger.console import print_result
from ledger.core.records import format_record
from ledger.operations.blame import format_blame
from ledger.operations.queries import format_log


@click.command
@console.directory_argument
@click.option("--limit", "-n", type=click.IntRange(1), help="Only the newest records.")
@options.pass_ledger
def log(repository: "ledger.Ledger", limit: int | None, as_json: bool) -> None:
    """List the records, oldest first."""
    records = repository.log(limit)
    if as_json:
        # One record at a time, so that memory doesn't grow with the history.
        print("[", end="")
        for index, record in enumerate(records):
            print(", " * (index > 0) + json.dumps(record.to_json(), allow_nan=False), end="")
        print("]")
    else:
        print_result(False, None, format_log(records, lambda record: format_message(repository, record)))


@click.command
@console.directory_argument
@console.revision_option
@options.pass_ledger
def show(repository: "ledger.Ledger", rev: str | None, as_json: bool) -> None:
    """Show one record, with each tensor's digests and provenance."""
    record = repository.record(rev)
    print_result(as_json, record.to_json(), format_record(record, format_message(repository, record)))


@click.command
@click.argument("source", metavar="[DIR]", default=".")
@console.base_option
@console.target_option
@click.option("--against", metavar="OTHER", help="Compare DIR with this directory or Hub id. Neither need be tracked.")
@click.option("--all", "show_all", is_flag=True, help="List every tensor, file and key.")
@click.option("--check", is_flag=True, help="Exit 1 if a tensor is dropped or has new non-finite values.")
@console.keys_option
@console.json_option
def diff(
    source: str,
    base: str | None,
    target: str | None,
    against: str | None,
    show_all: bool,
    check: bool,
    keys: tuple[str, ...],
    as_json: bool,
) -> None:
    """Compare two revisions, or two models: totals, layers, modules, the largest movers and changed keys.

    With --against, OTHER is the old side, --from is a revision of OTHER, and --to is one of DIR.
    """
    if against is None:
        changes = ledger.open(source, keys).diff(base, target)
    else:
        changes = ledger.diff(source, against, base=base, rev=target, keys=keys)
    if as_json:
        print_result(True, [change.to_json() for change in changes], ())
    else:
        print_result(False, None, changes.format_lines(show_all))
    if check and (changes.dropped or changes.nonfinite or changes.unmeasured):
        sys.exit(1)


@click.command
@console.add_directory_and_argument("tensor")
@console.revision_option
@click.option("--file", help="The file, where several hold that name.")
@options.pass_ledger
def blame(repository: "ledger.Ledger", tensor: str, rev: str | None, file: str | None, as_json: bool) -> None:
    """List the records that gave a tensor its bytes, newest first."""
    entries = repository.blame(tensor, rev, file)
    print_result(as_json, [entry.to_json() for entry in entries], format_blame(entries))


commands = [log, show, diff, blame]
