"""Every command and its API entry, on a small and a large input, beside the minimum work that it needs (its floor).

    python -m benchmarks.breadth SCRATCH_DIRECTORY [--groups ledger models] [--sizes small large] [--only NAME ...]

The command and the API call must leave the same files, and the directory must verify, or no time is printed. The
command runs once. The API call and the floor are each the best of up to five runs, which stop after a second in all.
"""

import argparse
import compileall
import importlib
import os
import tempfile
from pathlib import Path

from benchmarks.breadth.entries import measure_entry

GROUPS = {"ledger": "ledger_entries", "models": "model_entries"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--sizes", nargs="+", choices=["small", "large"], default=["small", "large"])
    parser.add_argument("--only", nargs="+", default=[], help="entries whose name starts with one of these")
    arguments = parser.parse_args()
    # An installed package has its bytecode, and so should the commands that are timed here.
    for package in ("ledger", "surgery", "scanner"):
        compileall.compile_dir(Path(__file__).parents[2] / package, quiet=1)
    print("| entry | input | command, s | API, s | floor, s | API / floor | the floor is |\n" + "| --- " * 7 + "|")
    for group, size in ((group, size) for group in arguments.groups for size in arguments.sizes):
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            os.environ["LEDGER_HOME"] = f"{scratch}/home"
            module = importlib.import_module(f"{__package__}.{GROUPS[group]}")
            repository, entries = module.create_entries(Path(scratch), size)
            selected = [entry for entry in entries if entry.name.startswith(tuple(arguments.only) or "")]
            for entry in selected:
                command, api, floor = measure_entry(repository, entry)
                times = [f"{command:.2f}" if entry.command else "", f"{api:.3f}"]
                times += [f"{floor:.3f}", f"{api / floor:.1f}", entry.floor[0]] if entry.floor else ["", "", ""]
                print("|", " | ".join([entry.name, size, *times]), "|", flush=True)


if __name__ == "__main__":
    main()
