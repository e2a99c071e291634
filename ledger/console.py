"""What all commands share: their common options, how results are printed, and how errors become exit codes."""

import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

import click

from ledger.errors import LedgerError, UsageError
from ledger.utils.text import escape_text as escape_text
from ledger.utils.text import format_count as format_count
from ledger.utils.text import format_size as format_size
from ledger.utils.text import format_table as format_table

PATH = click.Path(path_type=Path)

directory_argument = click.argument("folder", metavar="[DIR]", type=PATH, default=".")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
revision_option = click.option(
    "--rev", metavar="REV", help="A number, digest prefix, tag or HEAD~N. Default: the head."
)
Command = Callable[..., None]
keys_option = click.option(
    "--key", "keys", metavar="PUB", multiple=True, help="Trust this public key too. Can be repeated."
)
base_option = click.option("--from", "base", metavar="REV", help="Default: just before the last change.")
target_option = click.option("--to", "target", metavar="REV", help="Default: the head.")

_PATH_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError, FileExistsError)


def add_directory_and_argument(name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The arguments `[DIR] NAME`, where the directory comes first and may be left out."""

    def split_arguments(context: click.Context, _: click.Parameter, arguments: tuple[str, ...]) -> None:
        if len(arguments) > 2:
            raise click.UsageError(f"expected [DIR] {name.upper()}, and got {len(arguments)} arguments")
        context.params |= {"folder": Path(*arguments[:-1]), name: arguments[-1]}

    metavar = f"[DIR] {name.upper()}"
    return click.argument(
        "arguments", metavar=metavar, nargs=-1, required=True, callback=split_arguments, expose_value=False
    )


def add_message_option(*, required: bool = False) -> Callable[[Command], Command]:
    return click.option("--message", "-m", required=required, help="What the record says. It is public.")


def create_group(help: str, *commands: click.Command) -> click.Group:
    settings = {"help_option_names": ["--help", "-h"], "max_content_width": 120}
    return click.Group(help=help, commands=commands, context_settings=settings)


def print_result(as_json: bool, result: object, lines: Iterable[str] | str) -> None:
    """Print `result` as JSON, or else `lines`. A line stays one line, whatever users' text is in it."""
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        for line in [lines] if isinstance(lines, str) else lines:
            print(escape_text(line))


def is_distributed_launch() -> bool:
    """Whether torchrun started this process as one of many."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def run_group(application: click.Group, name: str | None = None, *, allow_distributed: bool = False) -> None:
    """Exit 0: done. Exit 1: a check, a gate or the system refused. Exit 2: the call or its input is wrong."""
    try:
        if is_distributed_launch() and not allow_distributed:
            raise UsageError("every rank would repeat this command: run it without torchrun, or with WORLD_SIZE unset")
        application(prog_name=name)
    except (UsageError, *_PATH_ERRORS) as error:
        _exit_with_error(error, 2)
    except (LedgerError, OSError) as error:
        _exit_with_error(error, 1)


def _exit_with_error(error: Exception, code: int) -> NoReturn:
    message = str(error)
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.strerror}: {os.fsdecode(error.filename)}" if error.filename else error.strerror
    if "--json" in sys.argv:
        print(json.dumps({"ok": False, "error": message}))
    print(f"error: {escape_text(message)}", file=sys.stderr)
    sys.exit(code)
