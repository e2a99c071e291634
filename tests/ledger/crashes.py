"""Stop a change at a chosen step, and check what it leaves."""

import itertools
import os
import shutil
import signal
import warnings
from contextlib import suppress

from safetensors import SafetensorError

from ledger.signing import heads
from ledger.storage.database import Database
from tests.checksums import hash_files
from tests.ledger.helpers import (
    are_identical,
    get_finding_codes,
    load_checkpoint,
)

STEPS = [
    (os, name) for name in ("replace", "pwrite", "copy_file_range", "unlink", "mkdir", "rmdir") if hasattr(os, name)
]
STEPS += [(Database, "append_record"), (Database, "_set_files")]


def inject_fault(patch, step_index, fault, steps=STEPS, persist=False):
    """Call `fault` before the call number `step_index` that changes the disk. Returns a counter of the calls."""
    counter = itertools.count()

    def wrap(original):
        def step(*arguments, **options):
            if (number := next(counter)) == step_index or (persist and number > step_index):
                fault()
            return original(*arguments, **options)

        return step

    for owner, name in steps:
        step = wrap(getattr(owner, name))
        patch(owner, name, staticmethod(step) if name == "_set_files" else step)
    return counter


def run_in_child(action):
    # The other threads belong to pytest-xdist and to BLAS, and the child takes none of their locks.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        pid = os.fork()
    if pid:
        return pid
    try:
        action()
        os._exit(0)
    finally:
        os._exit(1)


def kill_at_step(step_index, action, steps=STEPS):
    """Whether `action` was killed at that step. False if it has fewer steps."""

    def run_until_killed():
        inject_fault(setattr, step_index, lambda: os.kill(os.getpid(), signal.SIGKILL), steps)
        action()

    code = os.waitstatus_to_exitcode(os.waitpid(run_in_child(run_until_killed), 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


class Scenario:
    """A directory that can be put back as it was, and an action whose outcome is known."""

    def __init__(self, repository, action, loader=load_checkpoint):
        self.repository, self.action, self.loader = repository, lambda: action(repository), loader
        self._copy = shutil.copytree(repository.folder, repository.folder.with_name("pristine"), symlinks=True)
        self._head = heads.read_remembered_head(repository.folder)
        self.old = hash_files(repository.folder), loader(repository.folder)
        self.action()
        self.new = hash_files(repository.folder), loader(repository.folder)
        assert self.old[0] != self.new[0]

    def reset(self):
        shutil.rmtree(self.repository.folder)
        shutil.copytree(self._copy, self.repository.folder, symlinks=True)
        heads.remember_head(self.repository.folder, self._head)

    def check_loader(self):
        with suppress(OSError, SafetensorError):
            loaded = self.loader(self.repository.folder)
            assert are_identical(loaded, self.old[1]) or are_identical(loaded, self.new[1])

    def recover_and_classify(self):
        """Recover, and return `old` or `new` for the resulting state."""
        self.check_loader()
        assert get_finding_codes(self.repository.folder) in ([], ["interrupted"])
        self.repository.recover()
        state = hash_files(self.repository.folder)
        assert state in (self.old[0], self.new[0]) and self.repository.verify(deep=True).ok
        return "old" if state == self.old[0] else "new"
