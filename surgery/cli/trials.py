"""The `surgery trial` and `surgery trials` commands."""

import signal
import sys
from pathlib import Path

import click

import ledger
import surgery
from ledger import console, format_table
from surgery.console import device_option


@click.command
@console.directory_argument
@click.option(
    "--spec", type=console.PATH, required=True, metavar="FILE", help="Arms, metrics and criteria, in TOML or JSON."
)
@click.option("--out", type=console.PATH, metavar="DIR", help="A new directory for the results and their plot.")
@click.option("--keep", metavar="ARM", help="If the trial passes, keep this arm's weights.")
@click.option("--skip-invalid", is_flag=True, help="Leave out invalid facts, with a warning.")
@device_option
@console.json_option
def trial(
    folder: Path, spec: Path, out: Path | None, keep: str | None, skip_invalid: bool, device: str | None, as_json: bool
) -> None:
    """Sign a trial's criteria, run its arms, and record the verdict. Exits 1 if a criterion is missed."""
    ledger.open(folder)
    from surgery.trials.spec import TrialSpec

    parsed_spec, tracked_model = TrialSpec(spec, skip_invalid=skip_invalid), surgery.open(folder, device=device)
    # A scheduler's SIGTERM would otherwise end the process with an arm applied.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        result = parsed_spec.build_trial(tracked_model.tokenizer).run(tracked_model, out, keep)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    console.print_result(as_json, result.to_json(), result.table())
    if not result.passed:
        raise SystemExit(1)


@click.command("trials")
@console.directory_argument
@click.option("--name", help="Show this trial's attempts in full.")
@console.json_option
def list_trials(folder: Path, name: str | None, as_json: bool) -> None:
    """List every trial and attempt. Each verdict is computed again from its signed declaration."""
    from surgery.trials.results import format_attempt

    trials = ledger.read_trials(ledger.open(folder))
    if name is not None and name not in trials:
        raise ledger.UsageError(f"there is no trial {name}")
    selected = [declared for key, declared in trials.items() if name in (None, key)]
    result = [
        {
            "record": declared.record.number,
            **declared.declaration.to_json(),
            "attempts": [attempt.to_json() for attempt in declared.attempts],
        }
        for declared in selected
    ]
    rows = [
        (entry.declaration.name, entry.record.number, ", ".join(a.outcome for a in entry.attempts) or "none")
        for entry in selected
    ]
    lines = format_table([("trial", "declared in", "attempts"), *rows]) if rows else ["No trials."]
    if name is not None:
        lines += [line for attempt in trials[name].attempts for line in ("", *format_attempt(attempt))]
    console.print_result(as_json, result, lines)


COMMANDS = (trial, list_trials)
