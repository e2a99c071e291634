"""The errors that several of the package's layers raise."""

import sys
from collections.abc import Collection

from ledger import Refused, UsageError


class Unsupported(UsageError):
    """The model has a structure on which this operation would give a wrong result."""


class UncommittedChanges(Refused):
    """The weights in memory differ from their revision, and the operation would drop or misattribute them."""


def reject_peft_adapter(model_name: str, files: Collection[str]) -> None:
    """Raise `Unsupported` if a directory with these `files` holds a PEFT adapter, which a loader would apply."""
    if "adapter_config.json" in files:
        raise Unsupported(
            f"{model_name} holds an adapter, not a whole model: merge it into its tracked base model with "
            f"`surgery merge BASE --adapter {model_name}`"
        )


def find_exhausted_resource(error: BaseException | None) -> str | None:
    """Whose memory ran out, even if that error was then wrapped in another."""
    torch = sys.modules.get("torch")
    while error is not None:
        # torch's CPU allocator raises a plain RuntimeError.
        if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)):
            return "machine"
        if torch and isinstance(error, torch.OutOfMemoryError):
            return "GPU"
        error = error.__cause__ or error.__context__
    return None
