"""What a command that holds a model needs beyond `ledger.console`. The `surgery` and `scanner` commands share it."""

import copy
import gc
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from typing import Any

import click

from ledger import Refused, console
from surgery.errors import find_exhausted_resource
from surgery.runtime.distributed import ProcessGroup

device_option = click.option(
    "--device", help="Such as cpu or cuda:1, or auto to spread over GPUs. Default: CUDA if available."
)
pass_process_group = click.make_pass_decorator(ProcessGroup, ensure=True)

_OUT_OF_MEMORY_HINTS = {
    "GPU": "free some of it, or give --device auto to spread the model over several GPUs, or --device cpu",
    "machine": "a model takes the size of its checkpoint, and its work takes more",
}


class _ModelCommandGroup(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except Exception as error:
            if resource := find_exhausted_resource(error):
                raise Refused(f"the {resource} ran out of memory: {_OUT_OF_MEMORY_HINTS[resource]}") from error
            raise


def create_model_group(help: str, *commands: click.Command) -> click.Group:
    """A command group that reports running out of memory as a refusal."""
    context_settings = console.create_group(help).context_settings
    return _ModelCommandGroup(help=help, commands=commands, context_settings=context_settings)


def run_model_group(application: click.Group, name: str, distributed_commands: Sequence[str]) -> None:
    """Run the command line and exit. Under torchrun, only `distributed_commands` are accepted."""
    # Importing torch and transformers creates a million long-lived objects, and each full collection would walk them
    # all. Young collections continue, since garbage may hold tensors.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then fills large tensors with fewer page faults.
    if console.is_distributed_launch() and sys.argv[1:] and sys.argv[1] in distributed_commands:
        sys.exit(_run_on_all_ranks(application, name))
    console.run_group(application, name)


def _run_on_all_ranks(application: click.Group, name: str) -> int:
    """Only rank 0 prints, and every rank returns its exit code."""
    group, application = ProcessGroup.join(), copy.copy(application)
    application.context_settings = {**application.context_settings, "obj": group}
    exit_code, error = 0, ""
    with ExitStack() as stack:
        if not group.is_root:
            null_device = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(redirect_stdout(null_device))
            stack.enter_context(redirect_stderr(null_device))
        try:
            console.run_group(application, name, allow_distributed=True)
        except SystemExit as system_exit:
            exit_code, error = int(system_exit.code or 0), str(system_exit.__context__)
    sys.stdout.flush()  # torchrun kills every rank as soon as one exits with an error.
    if (agreed_code := group.leave(exit_code, error)) is not None:
        return agreed_code
    if exit_code and not group.is_root:
        click.echo(f"error: rank {group.rank} stopped: {error}", err=True)
    sys.stderr.flush()
    # An ordinary exit would wait for the unanswered message. Rank 0's outcome stands, even if another died after it.
    os._exit(exit_code or int(not group.is_root))
