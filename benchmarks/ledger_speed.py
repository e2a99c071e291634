"""The ledger's commands on a real checkpoint, as whole processes, beside their peer or their floor.

    python -m benchmarks.ledger_speed HuggingFaceTB/SmolLM2-1.7B SCRATCH_DIR [--parts verify status rollback store]

No time is printed until the result that it stands for has been checked.
"""

import argparse
import hashlib
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

import ledger
from benchmarks.processes import measure_process

WEIGHTS = "model.safetensors"
LEDGER = (sys.executable, "-m", "ledger")


def hash_file(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def time_with_cpu(*command):
    """Wall and CPU seconds. On a shared machine the second is the steadier."""
    start = sum(os.times()[2:4])
    return measure_process(*command).seconds, sum(os.times()[2:4]) - start


def commit_edit(repository, name, seed):
    rows, columns = repository.tensors()[name].shape
    rng = np.random.default_rng(seed)
    with repository.change("a rank-1 edit") as change:
        change.update(name, ledger.LowRank.quantise(rng.normal(0, 0.05, rows), rng.normal(0, 0.05, columns)))


def copy_and_sync(repository, scratch):
    target = scratch / "copied"
    seconds = measure_process("sh", "-c", 'cp "$0" "$1" && sync "$1"', repository.folder / WEIGHTS, target).seconds
    target.unlink()
    return seconds


def time_verify(repository, name, scratch, rounds):
    key = repository.sign()["public_key"]
    peer = (sys.executable, "-m", "model_signing", "verify", "key", repository.folder, "--public_key", key)
    runs = [
        (
            measure_process(*LEDGER, "verify", repository.folder),
            measure_process(*peer, "--signature", repository.folder / "model.sig"),
        )
        for _ in range(rounds)
    ]
    seconds, peer_seconds = (statistics.median(run[side].seconds for run in runs) for side in (0, 1))
    memory = max(run[0].megabytes for run in runs)
    print(
        f"verify: {seconds:.2f} s in {memory:.0f} MB, "
        f"model_signing {peer_seconds:.2f} s: {peer_seconds / seconds:.2f} times faster"
    )


def time_status(repository, name, scratch, rounds):
    def flip_last_bit():
        with (repository.folder / WEIGHTS).open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            value = file.read(1)[0]
            file.seek(-1, os.SEEK_END)
            file.write(bytes([value ^ 1]))

    for expected_clean in (False, True):
        flip_last_bit()
        assert repository.status().clean == expected_clean
    commit_edit(repository, name, 0)
    runs = [
        [measure_process(*LEDGER, command, repository.folder).seconds for command in ("status", "verify")]
        for _ in range(rounds)
    ]
    assert repository.status().clean
    repository.rollback()
    seconds, full = (statistics.median(run[side] for run in runs) for side in (0, 1))
    print(f"status: {seconds:.2f} s, verify {full:.2f} s: {full / seconds:.1f} times faster")


def time_rollback(repository, name, scratch, rounds):
    original, runs = hash_file(repository.folder / WEIGHTS), []
    for seed in range(rounds):
        commit_edit(repository, name, seed)
        runs.append(
            (measure_process(*LEDGER, "rollback", repository.folder).seconds, copy_and_sync(repository, scratch))
        )
    assert hash_file(repository.folder / WEIGHTS) == original
    seconds, copy = (statistics.median(run[side] for run in runs) for side in (0, 1))
    print(f"rollback: {seconds:.2f} s, copy and sync {copy:.2f} s: {copy / seconds:.1f} times faster")


def time_store(repository, name, scratch, rounds):
    def size():
        return sum(path.stat().st_size for path in (repository.folder / ".ledger").rglob("*"))

    start, sizes, tensor = repository.head.number, [size()], repository.tensors()[name].size
    for seed in range(100):
        commit_edit(repository, name, 1000 + seed)
        sizes.append(size())
    newest = hash_file(repository.folder / WEIGHTS)
    patch = repository.export(scratch / "patch")["bytes"]
    times = [
        measure_process(*LEDGER, "rollback", repository.folder, "--to", start + edits).seconds
        for edits in (99, 50, 0, 100)
    ]
    assert hash_file(repository.folder / WEIGHTS) == newest and repository.verify().ok
    growth, copy = np.diff(sizes) / tensor, copy_and_sync(repository, scratch)
    print(f"store: {growth.mean():.2%} of the {tensor / 2**20:.0f} MiB tensor an edit, at most {growth.max():.2%}")
    print(f"back to edit 99, 50, 0 and 100: {', '.join(f'{seconds:.2f}' for seconds in times)} s, copy {copy:.2f} s")
    print(f"patch of one rank-1 edit: {patch / 1000:.0f} kB")


def main():
    parts = {
        part.__name__.removeprefix("time_"): part for part in (time_verify, time_status, time_rollback, time_store)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("scratch")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as temporary:
        scratch = Path(temporary)
        os.environ["LEDGER_HOME"] = str(scratch / "home")
        repository = ledger.init(scratch / "model", arguments.model)
        name = next(name for name in repository.tensors() if name.endswith(("down_proj.weight", "mlp.c_proj.weight")))
        for part in arguments.parts:
            parts[part](repository, name, scratch, arguments.rounds)


if __name__ == "__main__":
    main()
