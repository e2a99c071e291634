"""A benchmark entry, and its timing."""

import shlex
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import ledger
from benchmarks.processes import measure_process

MAX_REPEATS, MAX_TOTAL_SECONDS = 5, 1.0
MODEL_FREE_COMMANDS = {"surgery transplant", "surgery merge", "surgery extract"}
"""They load no model, so they are among the ledger's entries."""


@dataclass
class Entry:
    name: str
    command: str | None
    api: Callable
    floor: tuple[str, Callable] | None = None
    """What the floor is, and a function that returns its seconds. An entry that moves no bulk data has none."""
    setup: Callable = lambda: None
    teardown: Callable = lambda: None
    """Restores the state, and may return what the run produced, for the comparison."""


def require_every_command(entries, names):
    if missing := names - {" ".join(entry.command.split()[:2]) for entry in entries if entry.command}:
        raise SystemExit(f"no entry times {', '.join(sorted(missing))}")


def time_call(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure_minimum(time_run):
    """The shortest of a few runs, or the only one if it took a second."""
    times = []
    while len(times) < MAX_REPEATS and sum(times) < MAX_TOTAL_SECONDS:
        times.append(time_run())
    return min(times)


def measure_entry(repository: ledger.Ledger, entry: Entry):
    """The seconds of the command, the API call and the floor."""
    outcomes = set()

    def run_once(time_run):
        entry.setup()
        elapsed = time_run()
        state, produced = repository.head.state, entry.teardown()
        outcomes.add((state, produced if isinstance(produced, str) else None))
        return elapsed

    command = entry.command and run_once(
        lambda: measure_process(sys.executable, "-m", *shlex.split(entry.command)).seconds
    )
    api = measure_minimum(lambda: run_once(lambda: time_call(entry.api)))
    if len(outcomes) > 1:
        raise SystemExit(f"{entry.name}: the command and the API calls gave different results")
    repository.verify().require()
    return command, api, entry.floor and measure_minimum(entry.floor[1])
