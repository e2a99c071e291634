"""How the ledger grows with the length of the history and with the number of tensors.

python -m benchmarks.ledger_scale SCRATCH_DIR [--parts narrow wide log] [--records 10000] [--tensors 50000]
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import ledger
from benchmarks.ledger_speed import LEDGER, time_with_cpu
from benchmarks.processes import measure_process


def save_checkpoint(directory, tensors, shards):
    directory.mkdir(exist_ok=True)
    weight_map = {f"model.layers.{i}.weight": f"model-{i % shards:05}.safetensors" for i in range(tensors)}
    for shard in set(weight_map.values()):
        save_file({name: np.random.rand(16) for name, home in weight_map.items() if home == shard}, directory / shard)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return directory


def time_commits(repository, count, tensors):
    """The median milliseconds of a one-tensor commit, and the bytes that one adds to the database."""
    database, times = repository.folder / ".ledger" / "ledger.db", []
    size = database.stat().st_size
    for _ in range(count):
        start = time.perf_counter()
        with repository.change("one tensor") as change:
            change.write(f"model.layers.{np.random.randint(tensors)}.weight", np.random.rand(16))
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times), (database.stat().st_size - size) / count


def print_figures(label, repository, commit):
    run = measure_process(*LEDGER, "verify", repository.folder)
    verified = f"verify {run.seconds:.2f} s in {run.megabytes:.0f} MB"
    print(f"{label}: {verified}, commit {commit[0]:.0f} ms and {commit[1]:.0f} B")


def measure_narrow(scratch, arguments):
    """Commits of one tensor."""
    for tensors in (arguments.tensors // 10, arguments.tensors):
        repository = ledger.init(save_checkpoint(scratch / f"narrow-{tensors}", tensors, max(1, tensors // 500)))
        print_figures(f"{tensors:,} tensors", repository, time_commits(repository, 20, tensors))
    repository = ledger.init(save_checkpoint(scratch / "long", 200, 1))
    for records in (arguments.records // 10, arguments.records):
        commit = time_commits(repository, records - repository.head.number, 200)
        print_figures(f"{records:,} records", repository, commit)


def measure_wide(scratch, arguments):
    """A commit and a rollback of every tensor, beside `verify` before and after the commit."""
    directory, shards = scratch / "wide", max(1, arguments.tensors // 500)
    repository = ledger.init(save_checkpoint(directory, arguments.tensors, shards))
    runs = {"verify before": time_with_cpu(*LEDGER, "verify", directory)}
    save_checkpoint(directory, arguments.tensors, shards)
    runs["commit"] = time_with_cpu(*LEDGER, "commit", directory, "-m", "every tensor")
    runs["verify after"] = time_with_cpu(*LEDGER, "verify", directory)
    runs["rollback"] = time_with_cpu(*LEDGER, "rollback", directory)
    assert repository.head.tensor_count == arguments.tensors and repository.head.state == repository.record(0).state
    assert repository.status().clean
    for name, run in runs.items():
        wall, cpu = np.divide(run, runs["verify before"])
        print(f"{name}: {run[0]:.2f} s ({run[1]:.2f} s of CPU), {wall:.1f} ({cpu:.1f}) times the first verify")


def measure_log(scratch, arguments):
    """Peak memory as records of every tensor accumulate."""
    directory, tensors = scratch / "log", arguments.tensors // 10
    repository = ledger.init(save_checkpoint(directory, tensors, 10))
    for number in range(1, 31):
        save_checkpoint(directory, tensors, 10)
        assert repository.commit("every tensor").tensor_count == tensors
        if number in (3, 30):
            sizes = (
                f"{name} {measure_process(*LEDGER, name, directory).megabytes:.0f} MB" for name in ("log", "verify")
            )
            print(f"{number} records of {tensors:,} tensors: {', '.join(sizes)}")


def main():
    parts = {"narrow": measure_narrow, "wide": measure_wide, "log": measure_log}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--records", type=int, default=10_000)
    parser.add_argument("--tensors", type=int, default=50_000)
    arguments = parser.parse_args()
    np.random.seed(0)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        os.environ["LEDGER_HOME"] = f"{scratch}/home"
        for part in arguments.parts:
            parts[part](Path(scratch), arguments)


if __name__ == "__main__":
    main()
