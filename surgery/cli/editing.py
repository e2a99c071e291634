"""The commands that edit a model and ask it: edit, retract, facts, eval and ask."""

import functools
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ledger
import surgery
from ledger import UsageError, console, format_table
from surgery.console import device_option, pass_process_group
from surgery.editing.settings import Gate, Settings
from surgery.runtime.distributed import ProcessGroup

if TYPE_CHECKING:
    from surgery.editing.results import EditResult

_MAX_LAYERS = 10_000

_skip_invalid_option = click.option("--skip-invalid", is_flag=True, help="Leave out invalid facts, with a warning.")


def _add_edit_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of a gated change. They reach `command` as keywords for the Python API."""

    @functools.wraps(command)
    def wrapped(controls: Path | None, layers: str | None, **options: Any) -> None:
        from surgery.transplant.selectors import parse_indices

        options["gate"] = Gate(**{field.name: options.pop(field.name) for field in fields(Gate)})
        options["layers"] = None if layers is None else parse_indices(layers, _MAX_LAYERS, "layer")
        Settings(
            **{field.name: options[field.name] for field in fields(Settings)}
        )  # Refuse before the model is loaded.
        command(controls=surgery.read_controls(controls) if controls else [], **options)

    decorators = [
        click.option("--controls", type=console.PATH, metavar="FILE", help="Prompts and answers that must be kept."),
        click.option("--message", "-m", help="For the record, which is public."),
        click.option("--dry-run", is_flag=True, help="Judge the change without writing it."),
        *(
            click.option(
                f"--{field.name.replace('_', '-')}", default=field.default, show_default=True, **field.metadata
            )
            for field in (*fields(Settings), *fields(Gate))
        ),
        device_option,
        console.json_option,
    ]
    decorated: Callable[..., None] = wrapped
    for option in reversed(decorators):
        decorated = option(decorated)
    return decorated


@click.command
@console.directory_argument
@click.option("--facts", type=console.PATH, metavar="FILE", help="Facts in CSV, JSON or JSON Lines.")
@click.option("--prompt", help="One fact's prompt. {} may mark its subject.")
@click.option("--subject", help="What the prompt is about. Optional.")
@click.option("--target", help="What should follow the prompt.")
@click.option("--wording", multiple=True, help="Another wording of the prompt. Can be repeated.")
@click.option("--shadow", is_flag=True, help="Record the digests that the edit would give, and apply nothing.")
@_skip_invalid_option
@_add_edit_options
@pass_process_group
def edit(
    group: ProcessGroup,
    /,
    folder: Path,
    facts: Path | None,
    prompt: str | None,
    subject: str | None,
    target: str | None,
    wording: tuple[str, ...],
    skip_invalid: bool,
    device: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Install facts in the weights, if the gate passes."""
    if facts and prompt is subject is target is None and not wording:
        fact_list = surgery.read_facts(facts, skip_invalid=skip_invalid)
    elif not facts and prompt is not None and target is not None:
        fact_list = [surgery.Fact(prompt, subject, target, wording)]
    else:
        raise UsageError("give either --facts, or --prompt and --target")
    _run_and_print(
        lambda: _open_model(folder, device, group).edit(fact_list, skip_invalid=skip_invalid, **options), as_json
    )


@click.command
@console.directory_argument
@click.option("--prompt", multiple=True, required=True, help="The prompt of an installed fact. Can be repeated.")
@_add_edit_options
@pass_process_group
def retract(
    group: ProcessGroup, /, folder: Path, prompt: tuple[str, ...], device: str, as_json: bool, **options: Any
) -> None:
    """Remove a fact, and keep the others.

    This is a new, gated edit. For an exact undo, use `ledger rollback`.
    """
    _run_and_print(lambda: _open_model(folder, device, group).retract(prompt, **options), as_json)


@click.command
@console.add_directory_and_argument("prompt")
@console.revision_option
@click.option("--tokens", type=click.IntRange(1), default=12, show_default=True, help="How many tokens to generate.")
@click.option("--chat", is_flag=True, help="Ask through the chat template.")
@device_option
@console.json_option
def ask(folder: Path, prompt: str, rev: str | None, tokens: int, chat: bool, device: str, as_json: bool) -> None:
    """Continue a prompt by greedy decoding."""
    tracked_model = surgery.open(folder, rev, device)
    answer = tracked_model.ask(prompt, tokens, chat)
    console.print_result(
        as_json, {"answer": answer, "revision": tracked_model.record.number}, answer.strip().split("\n")
    )


@click.command("facts")
@console.directory_argument
@console.revision_option
@device_option
@console.json_option
def list_facts(folder: Path, rev: str | None, device: str, as_json: bool) -> None:
    """List the installed facts, and whether each still holds."""
    entries = surgery.open(folder, rev, device).facts()
    rows = [
        (entry.record, "holds" if entry.holds else "LOST", entry.fact.prompt, entry.fact.target) for entry in entries
    ]
    result = [entry.fact.as_row() | {"record": entry.record, "holds": entry.holds} for entry in entries]
    lines = format_table([("record", "state", "prompt", "target"), *rows]) if rows else "No facts are installed."
    console.print_result(as_json, {"facts": result}, lines)


@click.command("eval")
@console.directory_argument
@click.option("--facts", type=console.PATH, metavar="FILE", required=True, help="Facts, with their scoring prompts.")
@console.revision_option
@click.option("--base", metavar="REV", help="What locality is measured against. Default: the anchor.")
@_skip_invalid_option
@device_option
@console.json_option
def evaluate(
    folder: Path, facts: Path, rev: str | None, base: str | None, skip_invalid: bool, device: str, as_json: bool
) -> None:
    """Score a revision on a facts file, by greedy decoding."""
    cases = surgery.read_cases(facts, skip_invalid=skip_invalid)
    scores = surgery.open(folder, rev, device).evaluate(cases, base)
    console.print_result(as_json, asdict(scores), str(scores).splitlines())


COMMANDS = (edit, retract, ask, list_facts, evaluate)


def _open_model(directory: Path, device: str | None, group: ProcessGroup) -> "surgery.TrackedModel":
    return surgery.TrackedModel(ledger.open(directory), device=device, group=group)


def _run_and_print(change: Callable[[], "EditResult"], as_json: bool) -> None:
    try:
        result = change()
    except surgery.GateRefused as refusal:
        result = refusal.result
    console.print_result(as_json, result.to_json(), result.format_lines())
    if not result.verdict.passed:
        raise SystemExit(1)
