"""What a fine-tune costs: in the store, in a patch, to commit and to check out.

    python -m benchmarks.ledger_storage SCRATCH_DIR [--parts codec series] [--baseline SOURCE_TREE]

`--baseline` is a checkout of another version of this project, whose commits take turns with ours.
No figure is printed until the revisions that it stands for have been rebuilt and compared.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

import ledger
from benchmarks.ledger_speed import LEDGER, WEIGHTS, hash_file, time_with_cpu
from benchmarks.processes import measure_process
from ledger.storage.objects.local_store import LocalObjectStore

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_noise(tensors, scale, rng):
    """Add normal noise of `scale` times each tensor's standard deviation, and round to its dtype."""
    noisy = {}
    for name, stored in tensors.items():
        values = stored.astype(np.float32)
        values += np.float32(scale * values.std()) * rng.standard_normal(values.shape, np.float32)
        noisy[name] = values.astype(stored.dtype)
    return noisy


def measure_store(directory):
    files = (path for path in (directory / ".ledger" / "store").rglob("*") if path.is_file())
    return sum(path.stat().st_size for path in files)


def time_commit(command, directory, base, changed):
    """Track `base`, overwrite it with `changed` and commit. Returns wall and CPU seconds, and the store's growth."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    shutil.copyfile(base, directory / WEIGHTS)
    measure_process(*command, "init", directory)
    size = measure_store(directory)
    shutil.copyfile(changed, directory / WEIGHTS)
    measure_process("sync", directory / WEIGHTS)
    return *time_with_cpu(*command, "commit", directory, "-m", "fine-tune"), measure_store(directory) - size


def measure_codec(scratch, arguments):
    base = ledger.Donor(BASE).folder / WEIGHTS
    save_file(add_noise(load_file(base), 3e-5, np.random.default_rng(0)), scratch / "noisy", {"format": "pt"})
    commands = {"ours": LEDGER}
    if arguments.baseline:
        commands["baseline"] = ("env", "-C", arguments.baseline, sys.executable, "-m", "ledger")
    for label, changed in (("instruct", ledger.Donor(INSTRUCT).folder / WEIGHTS), ("noise 3e-5", scratch / "noisy")):
        runs = {name: [] for name in commands}
        for _ in range(arguments.rounds):
            for name, command in commands.items():
                runs[name].append(time_commit(command, scratch / name, base, changed))
        repository, size = ledger.open(scratch / "ours"), changed.stat().st_size
        patch_size = repository.export(scratch / "patch")["bytes"]
        repository.rollback()
        ledger.apply(recipient := repository.checkout(scratch / "recipient"), scratch / "patch")
        repository.rollback(to=1)
        assert hash_file(repository.folder / WEIGHTS) == hash_file(recipient / WEIGHTS) == hash_file(changed)
        shutil.rmtree(recipient)
        print(f"{label}: patch {patch_size / size:.2%}")
        for name, results in runs.items():
            seconds, cpu_seconds, growth = np.median(results, axis=0)
            print(f"  {name}: store {growth / size:.2%}, commit {seconds:.2f} s ({cpu_seconds:.2f} s of CPU)")


def time_checkout(repository, revision, digest, scratch):
    seconds = time_with_cpu(*LEDGER, "checkout", repository.folder, "--rev", revision, "--out", scratch / "out")
    assert hash_file(scratch / "out" / WEIGHTS) == digest
    shutil.rmtree(scratch / "out")
    return seconds


def measure_series(scratch, arguments):
    """Revisions that each change every tensor of a synthetic bfloat16 model."""
    for scale in arguments.scales:
        rng, directory = np.random.default_rng(0), scratch / "series"
        shapes = {f"layers.{index}.weight": (1024, 512) for index in range(arguments.mebibytes)}
        tensors = {name: rng.standard_normal(shape, "f4").astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}
        directory.mkdir()
        save_file(tensors, directory / WEIGHTS)
        repository, digests = ledger.init(directory), [hash_file(directory / WEIGHTS)]
        size = measure_store(directory)
        for step in range(arguments.revisions):
            save_file(tensors := add_noise(tensors, scale, rng), directory / WEIGHTS)
            repository.commit(f"step {step}")
            digests.append(hash_file(directory / WEIGHTS))
        share = (measure_store(directory) - size) / arguments.revisions / (directory / WEIGHTS).stat().st_size
        store, costs = LocalObjectStore(directory), {}
        for number in range(1, arguments.revisions):
            costs[number] = sum(store.get_replay_cost(tensor.sha256) for tensor in repository.state(number).tensors())
        # The candidates for the slowest have the costliest chains, or the most records between them and the head.
        revisions = [arguments.revisions, 1, *sorted(costs, key=lambda number: (-costs[number], number))[:3]]
        runs = [[time_checkout(repository, n, digests[n], scratch) for n in revisions] for _ in range(arguments.rounds)]
        newest, *others = np.median(runs, axis=0)
        wall, cpu = np.max(others, axis=0) / newest
        print(
            f"noise {scale:g}: {share:.2%} a revision; checkout of the newest {newest[0]:.2f} s, "
            f"of the slowest {wall:.2f} times that ({cpu:.2f} times its CPU)"
        )
        shutil.rmtree(directory)


def main():
    parts = {"codec": measure_codec, "series": measure_series}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--baseline")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--revisions", type=int, default=100)
    parser.add_argument("--mebibytes", type=int, default=16, help="the size of the synthetic model")
    parser.add_argument("--scales", nargs="+", type=float, default=[3e-5, 1e-3])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as temporary:
        os.environ["LEDGER_HOME"] = f"{temporary}/home"
        for part in arguments.parts:
            parts[part](Path(temporary).resolve(), arguments)


if __name__ == "__main__":
    main()
