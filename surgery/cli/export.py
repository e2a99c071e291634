"""The command `surgery export`."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

import click

import surgery
from ledger import console
from surgery.console import device_option
from surgery.editing.settings import Gate
from surgery.gguf.results import DEFAULT_GATE, METRICS, ExportRefused

_LIMIT_HELP = {
    "min_installed": "Minimum share of the revision's facts that the output gives.",
    "max_drift": "Maximum divergence from the revision, beyond the base file's from its own, in nats a token.",
}


def _add_limit_options(command: Callable[..., None]) -> Callable[..., None]:
    for field in (field for field in reversed(fields(Gate)) if field.name[4:] in METRICS):
        command = click.option(
            f"--{field.name.replace('_', '-')}",
            default=float(getattr(DEFAULT_GATE, field.name)),
            show_default=True,
            help=_LIMIT_HELP.get(field.name, field.metadata["help"]),
        )(command)
    return command


@click.command
@console.directory_argument
@click.option("--gguf", metavar="BASE.gguf", type=console.PATH, required=True, help="The base model's GGUF file.")
@click.option("--out", metavar="FILE", type=console.PATH, required=True, help="The GGUF file to create.")
@console.revision_option
@click.option("--controls", type=console.PATH, metavar="FILE", help="Prompts and answers that must be kept.")
@_add_limit_options
@device_option
@console.json_option
def export(
    folder: Path,
    gguf: Path,
    out: Path,
    rev: str | None,
    controls: Path | None,
    device: str | None,
    as_json: bool,
    **limits: float,
) -> None:
    """Carry the changed tensors into the base model's GGUF file, and check the facts on the quantised values."""
    gate, control_list = Gate(**limits), surgery.read_controls(controls) if controls else []
    try:
        result = surgery.export_gguf(folder, gguf, out, rev=rev, controls=control_list, gate=gate, device=device)
    except ExportRefused as refusal:
        result = refusal.result
    console.print_result(as_json, result.to_json(), result.format_lines())
    if not result.verdict.passed:
        raise SystemExit(1)


COMMANDS = (export,)
