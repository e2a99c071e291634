"""Push, clone, pull and bundle as whole processes, beside a plain copy of the model's files.

    python -m benchmarks.remote_speed HuggingFaceTB/SmolLM2-135M SCRATCH_DIR [--s3]

`--s3` starts `minio` from PATH on loopback. No time is printed until the clone has been verified.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import ledger
from benchmarks.processes import measure_process
from tests.s3_server import run_s3_server

LEDGER = (sys.executable, "-m", "ledger")
COPY_AND_SYNC = ("sh", "-c", 'cp -r "$0" "$1" && sync "$1"/*')
S3_COPY = "import fsspec, sys; getattr(fsspec.filesystem('s3'), sys.argv[1])(*sys.argv[2:], recursive=True)"


def commit_small_step(repository):
    """Add noise of 3e-5 standard deviations to every tensor, like one step of reinforcement learning."""
    rng = np.random.default_rng(0)
    with repository.change("a small step") as change:
        for name in repository.tensors():
            values = change.read(name)
            wide = values.astype(np.float32)
            noise = rng.standard_normal(wide.shape, np.float32) * np.float32(3e-5 * wide.std())
            change.write(name, (wide + noise).astype(values.dtype))


def measure_round(model, scratch, root):
    """Seconds by operation, for a remote under `root`."""
    ours, theirs, url = ledger.init(scratch / "ours", model), scratch / "theirs", f"{root}/remote"
    plain = ours.checkout(scratch / "plain")
    is_s3 = root.startswith("s3://")
    upload, download = ((sys.executable, "-c", S3_COPY, verb) if is_s3 else COPY_AND_SYNC for verb in ("put", "get"))
    runs = {
        "copy there": measure_process(*upload, plain, f"{root}/copy"),
        "push": measure_process(*LEDGER, "push", ours.folder, url),
        "copy back": measure_process(*download, f"{root}/copy", scratch / "copied"),
        "clone": measure_process(*LEDGER, "clone", url, theirs),
    }
    if not is_s3:
        runs["bundle"] = measure_process(*LEDGER, "bundle", ours.folder, "--out", scratch / "bundle")
        assert ledger.clone(scratch / "bundle", scratch / "restored").verify().ok
    commit_small_step(ours)
    runs["push a step"] = measure_process(*LEDGER, "push", ours.folder, url)
    runs["pull a step"] = measure_process(*LEDGER, "pull", theirs, url)
    assert ledger.verify(theirs, deep=True).require().head == ours.head.digest
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--s3", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, runs = parser.parse_args(), defaultdict(list)
    for _ in range(arguments.rounds):
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.scratch)))
            os.environ["LEDGER_HOME"], root = str(scratch / "home"), str(scratch)
            if arguments.s3:
                server = stack.enter_context(run_s3_server(scratch / "server"))
                os.environ.update(server.environment)
                root = f"s3://{server.bucket}"
            for name, run in measure_round(arguments.model, scratch, root).items():
                runs[name].append(run)
    seconds = {name: statistics.median(run.seconds for run in results) for name, results in runs.items()}
    for name, results in runs.items():
        baseline = seconds["copy back" if name in ("copy back", "clone", "pull a step") else "copy there"]
        memory = max(run.megabytes for run in results)
        print(f"{name}: {seconds[name]:.2f} s in {memory:.0f} MB, {seconds[name] / baseline:.2f} times the copy")


if __name__ == "__main__":
    main()
