"""Callbacks that run before a commit writes anything.

They are registered for the current context, because the code that they observe opens its own `Ledger`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from ledger.core.segments import Difference

CommitHook = Callable[[Path, str, Sequence[Difference]], None]
"""Receives the directory, the digest of the new state, and the differences. An exception cancels the commit."""

_hooks: ContextVar[tuple[CommitHook, ...]] = ContextVar("commit_hooks", default=())


@contextmanager
def register_commit_hook(hook: CommitHook) -> Iterator[None]:
    token = _hooks.set((hook, *_hooks.get()))
    try:
        yield
    finally:
        _hooks.reset(token)


def run_commit_hooks(directory: Path, state_digest: str, differences: Sequence[Difference]) -> None:
    """Call the hooks, innermost first, unless the commit changes no file."""
    for hook in _hooks.get() if differences else ():
        hook(directory, state_digest, differences)
