"""Commands that add to the history or repair the directory."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import click

import ledger
from ledger import console
from ledger.cli import options
from ledger.cli.output import print_record, serialize_result
from ledger.console import print_result


@click.command
@console.directory_argument
@options.source_option
@console.add_message_option()
@click.option("--thin", is_flag=True, help="Keep no copy of a tensor until it first changes.")
@console.json_option
def init(folder: Path, source: str | None, message: str | None, thin: bool, as_json: bool) -> None:
    """Start tracking a directory, or a copy of another model."""
    record = ledger.init(folder, source, message=message, thin=thin).head
    print_record(as_json, record)


def _parse_details(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, object]:
    details: dict[str, object] = {}
    for name, separator, value in (pair.partition("=") for pair in pairs):
        if not (name and separator) or name in details:
            raise click.BadParameter(f"expected KEY=VALUE with a new key, got {name + separator + value!r}")
        details[name] = value
        with suppress(ValueError, RecursionError):
            details[name] = json.loads(value, parse_constant=str)
    return details


@click.command
@console.directory_argument
@console.add_message_option(required=True)
@options.source_option
@click.option("--irreversible", is_flag=True, help="Record it even though the earlier bytes are gone.")
@click.option(
    "--detail",
    "details",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_parse_details,
    help="Sign this JSON value or text with the record.",
)
@click.option(
    "--file", "files", metavar="PATH", multiple=True, help="Take only this file from --from, and keep the rest."
)
@options.pass_ledger
def commit(
    repository: "ledger.Ledger",
    message: str,
    source: str | None,
    irreversible: bool,
    details: dict[str, object],
    files: tuple[str, ...],
    as_json: bool,
) -> None:
    """Record a change that another tool made."""
    record = repository.commit(message, source, irreversible=irreversible, details=details, files=files or None)
    print_record(as_json, record, "Nothing to commit: the files are as recorded.")


@click.command
@console.directory_argument
@click.option("--to", metavar="REV", help="Go to this revision. Safe to retry.")
@console.add_message_option()
@options.pass_ledger
def rollback(repository: "ledger.Ledger", to: str | None, message: str | None, as_json: bool) -> None:
    """Undo the newest change, or go to any revision."""
    record = repository.rollback(to, message)
    print_record(as_json, record, f"Nothing to do: the directory is as at revision {to}.")


@click.command
@console.add_directory_and_argument("name")
@console.revision_option
@click.option("--move", is_flag=True, help="Take the name from the revision that has it.")
@options.pass_ledger
def tag(repository: "ledger.Ledger", name: str, rev: str | None, move: bool, as_json: bool) -> None:
    """Name a revision."""
    record = repository.tag(name, rev, move=move)
    print_record(as_json, record, f"Nothing to do: {name} names that revision.")


@click.command
@console.directory_argument
@options.pass_ledger
def restore(repository: "ledger.Ledger", as_json: bool) -> None:
    """Repair the working files from the store. The files that this displaces are kept."""
    record = repository.restore()
    files, salvage = (record.details["files"], repository.salvaged(record)) if record else ([], None)
    lines = [f"Restored {path}" for path in files] + ([f"What was there is kept in {salvage}"] if salvage else [])
    result = serialize_result(record) | {"files": files, "salvage": salvage and str(salvage)}
    print_result(as_json, result, lines or "Nothing to restore: the files are as recorded.")


@click.command
@console.directory_argument
@options.pass_ledger
def recover(repository: "ledger.Ledger", as_json: bool) -> None:
    """Finish or undo an interrupted change, rebuild a missing database, and guard the store."""
    outcome = repository.recover()
    text = {None: "Nothing to recover.", "rebuilt": "Rebuilt the database from the store."}.get(outcome)
    print_result(as_json, {"outcome": outcome}, text or f"The interrupted change was {outcome}.")


@click.command
@console.directory_argument
@options.pass_ledger
def status(repository: "ledger.Ledger", as_json: bool) -> None:
    """List the unrecorded changes. Only files whose metadata changed are read."""
    result = repository.status()
    print_result(as_json, result.to_json(), result.format_lines())


@click.command
@console.directory_argument
@click.option("--rev", metavar="REV", required=True, help="The revision that you vouch for.")
@console.add_message_option()
@options.pass_ledger
def endorse(repository: "ledger.Ledger", rev: str, message: str | None, as_json: bool) -> None:
    """After a key is revoked, return to a revision that you vouch for and continue the history from it."""
    record = repository.endorse(rev, message)
    salvage = record and repository.salvaged(record)
    lines = [*ledger.format_commit_result(record, "Nothing to do: that revision is endorsed.")]
    lines += [f"The files with unrecorded changes are kept in {salvage}"] if salvage else []
    print_result(as_json, serialize_result(record) | {"salvage": salvage and str(salvage)}, lines)


@click.command
@console.directory_argument
@options.pass_ledger
def gc(repository: "ledger.Ledger", as_json: bool) -> None:
    """Report the store's size, and clear caches and leftovers. No revision is lost."""
    result = repository.gc()
    print_result(as_json, asdict(result), str(result).split("\n"))


@click.command
@console.directory_argument
@click.option(
    "--rev", "revisions", metavar="REV", multiple=True, help="A revision, or a range FIRST..LAST. Repeatable."
)
@click.option(
    "--keep-last",
    metavar="COUNT",
    type=click.IntRange(1),
    help="Prune all but the newest COUNT changes, revision 0 and protected revisions.",
)
@click.option("--force", is_flag=True, help="Prune protected revisions too: tagged ones, and the edits' anchor.")
@click.option("--dry-run", is_flag=True, help="Only list the revisions.")
@console.add_message_option()
@options.pass_ledger
def prune(
    repository: "ledger.Ledger",
    revisions: tuple[str, ...],
    keep_last: int | None,
    force: bool,
    dry_run: bool,
    message: str | None,
    as_json: bool,
) -> None:
    """Drop the bytes of revisions for good. Their records and digests stay."""
    result = repository.prune(revisions, message, keep_last=keep_last, force=force, dry_run=dry_run)
    print_result(as_json, result.to_json(), result.format_lines())


commands = [init, status, commit, rollback, endorse, tag, restore, recover, gc, prune]
