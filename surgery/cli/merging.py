"""The command `surgery merge`."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ledger import console

_CONFIG_OPTIONS = ("seed", "require", "prompts", "device", "thin")
_ADAPTER_OPTIONS = ("scale", "untie")


@click.command
@console.directory_argument
@click.option("--config", metavar="FILE", help="A mergekit config, in YAML. DIR is created, or changed if tracked.")
@click.option("--adapter", metavar="DIR_OR_HUB_ID", help="A PEFT adapter to fold into the tracked DIR.")
@click.option("--seed", type=int, default=0, help="With --config: for the methods that drop values at random.")
@click.option("--require", metavar="CONDITION", multiple=True, help='With --config: refuse unless, say, "kl <= 0.5".')
@click.option("--prompts", metavar="FILE", help="For --require: one a line, or a table with the column `prompt`.")
@click.option("--device", help="With --config: cpu, or a GPU such as cuda:1. Default: CUDA if available.")
@click.option("--thin", is_flag=True, help="A new directory keeps no copy of a tensor until it first changes.")
@click.option("--scale", type=float, default=1.0, help="With --adapter: a factor for its update. Default: 1.")
@click.option("--untie", is_flag=True, help="With --adapter: give a tied output head its own tensor if it needs one.")
@click.option("--dry-run", is_flag=True, help="Check everything, and change nothing.")
@click.option("--message", "-m", help="What the record says. It is public.")
@console.json_option
def merge(folder: Path, config: str | None, adapter: str | None, as_json: bool, **options: Any) -> None:
    """Merge models from a mergekit config, or fold in an adapter, with every input in the signed record."""
    if (config is None) == (adapter is None):
        raise click.UsageError("give either --config or --adapter")
    for name in _CONFIG_OPTIONS if config is None else _ADAPTER_OPTIONS:
        if click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name} goes with {'--config' if config is None else '--adapter'}")
        del options[name]
    result: Any
    if config is None:
        from surgery.merging.adapters.folding import merge_adapter

        result = merge_adapter(folder, str(adapter), **options)
    else:
        from surgery.evaluation.comparison import read_prompts
        from surgery.transplant.merges import api

        prompts = options.pop("prompts")
        result = api.merge(folder, config, prompts=read_prompts(prompts) if prompts else None, **options)
    console.print_result(as_json, result.to_json(), result.format_lines())


COMMANDS = (merge,)
