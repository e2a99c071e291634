"""The `surgery ablate` command."""

from pathlib import Path

import click

import surgery
from ledger import UsageError, console, format_count


@click.command
@console.directory_argument
@click.option("--neurons", metavar="LAYER:[EXPERT:]NEURON,...", multiple=True, help="Such as 3:17,4:200.")
@click.option("--from", "table", metavar="FILE", help="A table of neurons, such as `scanner show --csv` writes.")
@console.add_message_option()
@console.json_option
def ablate(folder: Path, neurons: tuple[str, ...], table: str | None, message: str | None, as_json: bool) -> None:
    """Silence feed-forward neurons. `ledger rollback` undoes it."""
    if not (neurons or table):
        raise UsageError("say which neurons, with --neurons or --from")
    from surgery.data.neuron_lists import parse_neurons

    selected = parse_neurons(",".join(neurons)) + (surgery.read_neurons(table) if table else [])
    record = surgery.ablate(folder, selected, message)
    neuron_count = len({neuron.location for neuron in selected})
    line = f"Record {record.number}: silenced {format_count(neuron_count, 'neuron')}." if record else "Already silent."
    console.print_result(as_json, {"record": record and record.number, "neurons": neuron_count}, line)


COMMANDS = (ablate,)
