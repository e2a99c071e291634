"""The `surgery` command: a thin layer over the Python API."""

from surgery.cli import ablation, adapters, editing, export, grafts, merging, parity, transplant, trials
from surgery.console import create_model_group, run_model_group

app = create_model_group(
    "Change a tracked model's weights, judge the result, and record it in the ledger.",
    *(
        command
        for module in (editing, ablation, transplant, merging, adapters, grafts, trials, parity, export)
        for command in module.COMMANDS
    ),
)


def main() -> None:
    run_model_group(app, "surgery", distributed_commands=("edit", "retract"))
