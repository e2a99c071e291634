"""Commands that share a whole history."""

from pathlib import Path

import click

import ledger
from ledger import console
from ledger.cli import options
from ledger.console import print_result

_facts_option = click.option("--facts", is_flag=True, help="Transfer private attachments too, such as the facts' text.")
_accept_option = click.option("--accept", is_flag=True, help="Accept a remote that was rolled back on purpose.")
_head_option = click.option("--head", metavar="FILE", help="A signed head that the remote must contain.")


@click.command
@console.add_directory_and_argument("url")
@_facts_option
@_accept_option
@options.pass_ledger
def push(repository: "ledger.Ledger", url: str, facts: bool, accept: bool, as_json: bool) -> None:
    """Send the history, with its earlier weights, to a directory or a URL such as s3://bucket/model."""
    result = repository.push(url, facts=facts, accept=accept)
    print_result(as_json, result.to_json(), result.format_lines())


@click.command
@console.add_directory_and_argument("url")
@_facts_option
@click.option("--all", "all_revisions", is_flag=True, help="Also fetch what earlier revisions lack here.")
@click.option("--rename-tag", nargs=2, multiple=True, metavar="NAME NEW_NAME", help="Rename a conflicting local tag.")
@_head_option
@_accept_option
@options.pass_ledger
def pull(
    repository: "ledger.Ledger",
    url: str,
    facts: bool,
    all_revisions: bool,
    rename_tag: tuple[tuple[str, str], ...],
    head: str | None,
    accept: bool,
    as_json: bool,
) -> None:
    """Verify and take a remote's or a bundle's new records. Local ones go on top, unless they overlap."""
    result = repository.pull(
        url, facts=facts, all_revisions=all_revisions, rename_tags=dict(rename_tag), head=head, accept=accept
    )
    print_result(as_json, result.to_json(), result.format_lines())


@click.command
@click.argument("url")
@click.argument("folder", metavar="DIR", type=console.PATH)
@click.option("--rev", metavar="REV", help="End the history here, and fetch only what this revision needs.")
@_facts_option
@_head_option
@_accept_option
@console.keys_option
@console.json_option
def clone(
    url: str,
    folder: Path,
    rev: str | None,
    facts: bool,
    head: str | None,
    accept: bool,
    keys: tuple[str, ...],
    as_json: bool,
) -> None:
    """Verify a remote or a bundle, and make a tracked directory from it."""
    repository = ledger.clone(url, folder, rev=rev, facts=facts, keys=keys, head=head, accept=accept)
    record = repository.head
    result = {"path": str(repository.folder), "revision": record.number, "head": record.digest}
    print_result(
        as_json, result, f"Cloned into {folder}, at record {record.number} {record.digest[:12]}: {record.message}"
    )


@click.command
@console.directory_argument
@click.option("--out", metavar="FILE", required=True, help="The bundle to write.")
@_facts_option
@options.pass_ledger
def bundle(repository: "ledger.Ledger", out: str, facts: bool, as_json: bool) -> None:
    """Write the history, with its earlier weights, as one file that clone and pull read."""
    result = repository.bundle(out, facts=facts)
    print_result(as_json, result.to_json(), result.format_lines())


commands = [push, pull, clone, bundle]
