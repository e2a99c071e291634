"""Commands for auditors, and for those who answer to them."""

__lazy_modules__ = ["ledger.operations.verification"]

import json
from pathlib import Path
from typing import Any

import click

import ledger
from ledger import console
from ledger.cli import options
from ledger.console import print_result
from ledger.operations.verification import format_report


def _add_verify_options(command: console.Command) -> console.Command:
    for option in (
        click.option("--donor", "donors", metavar="DIR_OR_HUB_ID", multiple=True, help="A certificate's source."),
        click.option("--deep", is_flag=True, help="Also rebuild every revision and check every certificate."),
        click.option("--head", metavar="FILE", help="A signed head that the history must reach."),
    ):
        command = option(command)
    return command


@click.command
@console.directory_argument
@_add_verify_options
@console.keys_option
@console.json_option
def verify(folder: Path, as_json: bool, **settings: Any) -> None:
    """Check every byte against the signed history. Exits 1 on any finding."""
    report = ledger.verify(folder, **settings)
    print_result(as_json, report.to_json(), format_report(report))
    if not report.ok:
        raise SystemExit(1)


@click.command
@console.directory_argument
@click.option("--out", metavar="FILE", required=True, help="The HTML page to write.")
@click.option(
    "--facts/--no-facts", default=False, help="Whether the page has the text of edited facts. By default it doesn't."
)
@click.option("--authors", is_flag=True, help="Include the records' authors, which are login names by default.")
@_add_verify_options
@options.pass_ledger
def report(repository: "ledger.Ledger", out: str, as_json: bool, **settings: Any) -> None:
    """Verify, and write a self-contained page for an auditor."""
    print_result(as_json, {"path": str(repository.report(out, **settings))}, f"Wrote {out}")


@click.command
@console.directory_argument
@options.output_file_option
@click.option("--accept", is_flag=True, help="Remember this history, such as a restored backup.")
@options.pass_ledger
def head(repository: "ledger.Ledger", out: Path | None, accept: bool, as_json: bool) -> None:
    """Export a signed head, for `verify --head` on another machine."""
    if accept and out is not None:
        raise click.UsageError("--accept exports nothing: leave out --out")
    if accept:
        record = repository.accept_head()
        print_result(
            as_json, {"number": record.number, "digest": record.digest}, f"Accepted record {record.number} as the head"
        )
    else:
        print_result(as_json or out is None, json.loads(repository.signed_head(out)), f"Wrote {out}")


@click.command
@console.directory_argument
@click.option("--private-key", metavar="PEM", help="An ECDSA key. Default: your own.")
@click.option("--out", metavar="FILE", help="Default: model.sig in the directory.")
@options.pass_ledger
def sign(repository: "ledger.Ledger", private_key: str | None, out: str | None, as_json: bool) -> None:
    """Write an OpenSSF model signature, for `model_signing verify key`."""
    result = repository.sign(private_key, out)
    public = [f"Its public key is {result['public_key']}"] if result["public_key"] else []
    print_result(as_json, result, [f"Wrote {result['signature']}", *public])


commands = [verify, report, head, sign]
