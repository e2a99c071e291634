"""The `surgery graft` and `surgery align` commands."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ledger
import surgery
from ledger import console, format_commit_result
from surgery.console import device_option

if TYPE_CHECKING:
    from surgery.grafts.graft import Graft

_MAX_LAYERS = 10_000
_MAX_WINDOWS = 100_000

_SHARED_OPTIONS = (
    click.option("--layers", required=True, metavar="LIST", help="The host's layers, such as 3-7 or 2,4."),
    click.option("--donor", metavar="DIR_OR_HUB_ID", help="The model whose feed-forward networks are taken."),
    click.option("--donor-layers", metavar="LIST", help="Default: those at the same relative depth."),
    click.option("--fit", "text", type=console.PATH, metavar="FILE", help="Fit maps between the bases on this text."),
)


def _add_shared_options[F: Callable[..., Any]](command: F) -> F:
    for option in reversed(_SHARED_OPTIONS):
        command = option(command)
    return command


@click.command
@console.directory_argument
@_add_shared_options
@click.option("--maps", type=click.Choice(["fitted", "random", "none"]), help="Default: fitted with --fit, else none.")
@click.option("--width", type=int, help="Instead of a donor: new networks of this many neurons.")
@click.option("--name", default="graft", show_default=True, help="Distinguishes this graft from others.")
@click.option("--train", type=console.PATH, metavar="FILE", help="Then train on this text, as a second record.")
@click.option("--steps", type=int, help="Of training. Default: 80.")
@click.option("--trainable", multiple=True, metavar="PATTERN", help="What to train. Default: this graft's routers.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="For new weights and the text's order.")
@device_option
@console.json_option
def graft(
    folder: Path,
    train: Path | None,
    steps: int | None,
    trainable: tuple[str, ...],
    device: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Attach gated feed-forward networks that change no logit until they are trained."""
    ledger.open(folder)
    if train is None and (steps is not None or trainable):
        raise ledger.UsageError("--steps and --trainable need --train")
    plan = _create_graft(**options)
    tracked_model, training = surgery.open(folder, device=device), None
    if train is not None:
        data = surgery.read_windows(tracked_model.tokenizer, train, limit=_MAX_WINDOWS)
        patterns = trainable or [f"grafts.{plan.name}.*.router.*"]
        training = surgery.Training(data, surgery.Training.steps if steps is None else steps, trainable=patterns)
    base, result = tracked_model.record, {"opening": 0.0}
    with ledger.capture_states() as own_states:
        records = [plan(tracked_model)]
        try:
            if training is not None:
                records += filter(None, [surgery.train(tracked_model, training, seed=plan.seed)])
        except BaseException:
            message = "undo a graft that couldn't be trained"
            ledger.roll_back_own_changes(tracked_model.ledger, base, message, base, own_states)
            raise
    if training is not None:
        result["opening"] = float(surgery.opening(tracked_model.model, data[:8], [plan.name]).mean())
    lines = [line for record in records for line in format_commit_result(record)]
    lines.append(f"Mean gate: {result['opening']:.3f}")
    console.print_result(as_json, {**result, "records": [record.to_json() for record in records]}, lines)


@click.command
@console.directory_argument
@_add_shared_options
@device_option
@console.json_option
def align(folder: Path, device: str | None, as_json: bool, **options: Any) -> None:
    """Measure how well a donor's residual basis matches the host's, against chance."""
    ledger.open(folder)
    if options["donor"] is None:
        raise ledger.UsageError("name the donor, with --donor")
    plan = _create_graft(**options)
    result = surgery.alignment(surgery.open(folder, device=device), plan)
    console.print_result(as_json, result.to_json(), result.table())


def _create_graft(
    layers: str, donor: str | None, donor_layers: str | None, text: Path | None, **options: Any
) -> "Graft":
    from surgery.data.tables import read_text
    from surgery.transplant.selectors import parse_indices

    donor_indices = None if donor_layers is None else parse_indices(donor_layers, _MAX_LAYERS, "layer")
    host_indices = parse_indices(layers, _MAX_LAYERS, "layer")
    return surgery.Graft(host_indices, donor, donor_indices, None if text is None else read_text(text), **options)


COMMANDS = (graft, align)
