"""Options that several ledger commands take."""

import functools
from pathlib import Path

import click

import ledger
from ledger import console

source_option = click.option("--from", "source", metavar="DIR_OR_HUB_ID", help="Take the files from here.")


output_directory_option = click.option("--out", metavar="DIR", required=True, help="A new or empty directory.")
output_file_option = click.option("--out", metavar="FILE", type=console.PATH, help="Write here, not to stdout.")


def pass_ledger(command: console.Command) -> console.Command:
    """Add `--key` and `--json`, and call the command with the open ledger in place of its directory."""

    @functools.wraps(command)
    def invoke(folder: Path, keys: tuple[str, ...], **options: object) -> None:
        command(ledger.open(folder, keys), **options)

    return console.keys_option(console.json_option(invoke))
