"""`ledger.diff` of two models beside reading them, and the report's size at scale.

python -m benchmarks.diff_speed OLD NEW
python -m benchmarks.diff_speed --report SCRATCH_DIR [--tensors 50000] [--records 2000]
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import ledger
from benchmarks.processes import measure_process
from ledger.formats.hub import locate_model


def read_files(paths):
    buffer = bytearray(1 << 20)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict_files(paths):
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare_with_torch(old, new, dtype="float32"):
    """The loop that a user would write: the norm of the difference of each tensor that differs."""
    import torch
    from safetensors.torch import load_file

    before, after = (
        {name: values for path in directory.glob("*.safetensors") for name, values in load_file(path).items()}
        for directory in (old, new)
    )
    names, dtype = [name for name in after if not torch.equal(before[name], after[name])], getattr(torch, dtype)
    return {name: float((after[name].to(dtype) - before[name].to(dtype)).norm()) for name in names}


def measure_diff(old, new):
    expected = compare_with_torch(old, new, "float64")
    actual = {entry.name: entry.drift["l2"] for entry in ledger.diff(new, old) if entry.name}
    assert actual.keys() == expected.keys() and all(math.isclose(actual[n], expected[n], rel_tol=1e-6) for n in actual)
    paths = [path for directory in (old, new) for path in directory.glob("*.safetensors")]
    print(f"{len(actual)} tensors differ, in {ledger.format_size(sum(path.stat().st_size for path in paths))}")
    actions = {
        "read": lambda: read_files(paths),
        "ledger.diff": lambda: ledger.diff(new, old),
        "torch loop": lambda: compare_with_torch(old, new),
    }
    for label, prepare in (("from disk", evict_files), ("from the page cache", read_files)):
        seconds = {name: [] for name in actions}
        for name, action in [*actions.items()] * 3:
            prepare(paths)
            start = time.perf_counter()
            action()
            seconds[name].append(time.perf_counter() - start)
        print(f"{label}: " + ", ".join(f"{name} {statistics.median(times):.2f} s" for name, times in seconds.items()))


def save_experts(directory, tensor_count):
    modules = [(index // 768, index % 768 // 3, ("gate", "up", "down")[index % 3]) for index in range(tensor_count)]
    names = [f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight" for layer, expert, part in modules]
    directory.mkdir(exist_ok=True)
    save_file({name: np.random.rand(16) for name in names}, directory / "model.safetensors")
    return names


def measure_report(scratch, tensor_count, record_count):
    os.environ["LEDGER_HOME"] = str(scratch / "home")
    for label, count, full_commits, small_commits in (("wide", tensor_count, 2, 5), ("long", 272, 50, record_count)):
        names = save_experts(scratch / label, count)
        repository = ledger.init(scratch / label)
        for index in range(full_commits):
            save_experts(repository.folder, count)
            repository.commit(f"step {index}")
        for index in range(small_commits):
            with repository.change(f"edit {index}") as change:
                change.write(names[index % count], np.random.rand(16))
        usage = measure_process(
            sys.executable, "-m", "ledger", "report", repository.folder, "--out", scratch / "report.html"
        )
        verify = measure_process(sys.executable, "-m", "ledger", "verify", repository.folder)
        print(
            f"{count:,} tensors, {repository.head.number + 1:,} records: "
            f"{ledger.format_size((scratch / 'report.html').stat().st_size)} in {usage.seconds:.1f} s and "
            f"{usage.megabytes:.0f} MB; verify {verify.seconds:.1f} s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="OLD NEW")
    parser.add_argument("--report", metavar="SCRATCH_DIR")
    parser.add_argument("--tensors", type=int, default=50_000)
    parser.add_argument("--records", type=int, default=2000)
    arguments = parser.parse_args()
    if arguments.report:
        np.random.seed(0)
        with tempfile.TemporaryDirectory(dir=arguments.report) as scratch:
            measure_report(Path(scratch), arguments.tensors, arguments.records)
    elif len(arguments.models) == 2:
        measure_diff(*(locate_model(model)[0] for model in arguments.models))
    else:
        parser.error("give two models, or --report")


if __name__ == "__main__":
    main()
