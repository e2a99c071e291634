"""The `lineage` command."""

__lazy_modules__ = ["ledger.report.lineage.graph"]

from typing import Any

import click

import ledger
from ledger import console
from ledger.cli import options
from ledger.report.lineage.graph import format_lineage


@click.command
@console.directory_argument
@console.revision_option
@click.option("--all", "show_all", is_flag=True, help="Make each record a step, however long the history is.")
@click.option("--cyclonedx", metavar="FILE", help="Also write a CycloneDX ML-BOM.")
@click.option("--in-toto", metavar="FILE", help="Also write an in-toto statement, signed with your key.")
@click.option("--head", metavar="FILE", help="A signed head that the history must reach.")
@options.pass_ledger
def lineage(repository: "ledger.Ledger", show_all: bool, as_json: bool, **settings: Any) -> None:
    """Verify, and draw where the model came from."""
    graph = repository.trace_lineage(condense=not show_all, **settings)
    written = [f"Wrote {settings[name]}" for name in ("cyclonedx", "in_toto") if settings[name]]
    console.print_result(as_json, graph.to_json(), [*format_lineage(graph), *([""] if written else []), *written])


commands = [lineage]
