"""The commands `surgery transplant`, `surgery compare` and `surgery calibrate`."""

from pathlib import Path
from typing import Any

import click

from ledger import console

_model_argument = click.argument("model", metavar="[DIR]", default=".")
_prompts_option = click.option(
    "--prompts", metavar="FILE", help="One a line, or a table with the column `prompt`. Default: ten built in."
)


@click.command
@console.directory_argument
@click.option("--recipe", metavar="FILE", required=True, help="The recipe, in TOML.")
@click.option("--from", "source", metavar="DIR_OR_HUB_ID", help="Create DIR, starting from this model.")
@click.option("--rev", metavar="REV", help="The revision of --from. Default: its head.")
@click.option("--thin", is_flag=True, help="A new directory keeps no copy of a tensor until it first changes.")
@click.option("--dry-run", is_flag=True, help="Check everything, list each tensor, and change nothing.")
@click.option("--message", "-m", help="What the record says. It is public.")
@console.json_option
def transplant(folder: Path, recipe: str, as_json: bool, **options: Any) -> None:
    """Build or alter a model from parts of others, with each tensor certified or measured."""
    from surgery.transplant.assembler import assemble

    result = assemble(folder, recipe, **options)
    console.print_result(as_json, result.to_json(), result.format_lines())


@click.command
@_model_argument
@click.argument("other", required=False)
@click.option("--from", "base", metavar="REV", help="Of DIR. Default: before its last change, or with OTHER its head.")
@click.option("--to", "rev", metavar="REV", help="Of OTHER, or of DIR if there is none. Default: the head.")
@_prompts_option
@click.option("--require", metavar="CONDITION", multiple=True, help='Exit 1 unless it holds, such as "kl <= 0.01".')
@console.json_option
def compare(
    model: str, other: str | None, prompts: str | None, require: tuple[str, ...], as_json: bool, **revisions: Any
) -> None:
    """Measure how differently two models or revisions behave: KL, largest logit error and top-1 agreement."""
    from surgery.evaluation import comparison

    criteria = comparison.parse_criteria(require)
    texts = comparison.read_prompts(prompts) if prompts else None
    result = comparison.compare(model, other, prompts=texts, **revisions).require(criteria)
    console.print_result(as_json, result.to_json(), str(result))


@click.command
@_model_argument
@_prompts_option
@console.json_option
def calibrate(model: str, prompts: str | None, as_json: bool) -> None:
    """Rebuild a model from itself in a temporary directory, to show that the assembler is exact."""
    from surgery.evaluation import comparison
    from surgery.transplant import calibration

    result = calibration.calibrate(model, comparison.read_prompts(prompts) if prompts else None)
    console.print_result(as_json, result.to_json(), str(result).splitlines())


COMMANDS = (transplant, compare, calibrate)
