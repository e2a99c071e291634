"""Merge two fine-tunes of a model, against mergekit: time, peak memory and agreement of the results.

python -m benchmarks.merge_speed HuggingFaceTB/SmolLM2-135M --mergekit PATH/TO/mergekit-yaml
"""

import argparse
import json
import os
import shlex
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import ledger
import surgery
from benchmarks.processes import measure_process

METHODS = ("linear", "slerp", "ties", "dare_ties")
DENSITY = 0.5


def build_config(method, base, fine_tunes):
    weights = ({"weight": weight} | ({"density": DENSITY} if "ties" in method else {}) for weight in (0.6, 0.4))
    models = [{"model": str(path), "parameters": weight} for path, weight in zip(fine_tunes, weights, strict=True)]
    config = {"merge_method": method, "models": models, "dtype": "bfloat16"}
    if method == "slerp":
        return config | {"models": [{"model": str(fine_tunes[0])}], "base_model": str(base), "parameters": {"t": 0.4}}
    return config if method == "linear" else config | {"base_model": str(base)}


def read_tensor(donor, name):
    array = np.empty(donor.tensor_specs[name].shape, ledger.NUMPY_DTYPES[donor.tensor_specs[name].dtype])
    donor.read_tensor(name, ledger.view_bytes(array))
    return array.reshape(-1).astype(np.float32)


def find_threshold_ties(base, fine_tune):
    """The positions whose change has exactly the smallest magnitude that TIES keeps. Any of them may be kept."""
    magnitudes = abs(fine_tune - base).astype(ledger.NUMPY_DTYPES["BF16"]).astype(np.float32)
    rank = len(magnitudes) - max(1, int(DENSITY * len(magnitudes)))
    return magnitudes == np.partition(magnitudes, rank)[rank]


def require_agreement(method, directories, stride):
    """Exit unless the two results agree. `directories` has them, then the base and the fine-tunes."""
    donors = [ledger.Donor(directory) for directory in directories]
    if donors[0].tensor_specs.keys() != donors[1].tensor_specs.keys():
        raise SystemExit(f"{method}: the results have different tensors")
    count, tie_count, changed, energy = 0, 0, np.zeros(2), np.zeros(2)
    for name in list(donors[0].tensor_specs)[::stride]:
        actual, expected, base, *fine_tunes = (read_tensor(donor, name) for donor in donors)
        count += len(base)
        if method == "dare_ties":
            changed += [np.count_nonzero(result != base) for result in (actual, expected)]
            energy += [np.square(result - base).sum(dtype=np.float64) for result in (actual, expected)]
            continue
        # Two units in the last place of the largest input.
        differs = abs(actual - expected) > 2**-6 * np.max(np.abs([base, *fine_tunes]), 0)
        if method == "ties":
            tie_count += np.count_nonzero(differs)
            for fine_tune in fine_tunes:
                differs &= ~find_threshold_ties(base, fine_tune)
        if differs.any():
            raise SystemExit(f"{method}: {np.count_nonzero(differs):,} values of {name} differ from mergekit's")
    if method != "dare_ties":
        return f"equal to rounding{f', but for {tie_count / count:.2%} at tied magnitudes' * bool(tie_count)}"
    if not np.allclose([changed[0] / changed[1], energy[0] / energy[1]], 1, atol=0.02):
        raise SystemExit(f"{method}: the changes' counts are {changed} and their squared norms {energy}")
    return f"{changed[0] / changed[1]:.4f} times as many changes, {energy[0] / energy[1]:.4f} times their squared norm"


def measure_command(command, output_directory):
    """Only `surgery merge` syncs what it writes, so every run is timed until its bytes are on the disk."""
    shutil.rmtree(output_directory, ignore_errors=True)
    os.sync()
    cpu_start, usage = sum(os.times()[2:4]), measure_process(*command)
    start = time.perf_counter()
    os.sync()
    return usage.seconds + time.perf_counter() - start, usage.megabytes, sum(os.times()[2:4]) - cpu_start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a directory or a Hub id, in bfloat16")
    parser.add_argument("--mergekit", required=True, help="the command mergekit-yaml, with any options")
    parser.add_argument("--fine-tunes", nargs="*", default=[], help="up to two; the others are the model plus noise")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--stride", type=int, default=1, help="compare every nth tensor")
    arguments = parser.parse_args()
    base, *fine_tunes = (ledger.Donor(model).folder for model in (arguments.model, *arguments.fine_tunes))
    with tempfile.TemporaryDirectory() as temporary_directory:
        work = Path(temporary_directory)
        os.environ["LEDGER_HOME"] = str(work / "home")
        for seed in range(len(fine_tunes), 2):
            fine_tunes.append(work / f"noisy-{seed}")
            step = {"op": "noise", "tensors": "*", "std": 0.01, "seed": seed}
            surgery.assemble(fine_tunes[-1], {"steps": [step]}, source=base, thin=True)
        config, ours, theirs = work / "merge.yml", work / "surgery", work / "mergekit"
        merge = [sys.executable, "-m", "surgery", "merge", ours, "--config", config, "--device", arguments.device]
        commands = {
            "mergekit": ([*shlex.split(arguments.mergekit), config, theirs], theirs),
            "surgery merge": (merge, ours),
            "surgery merge --thin": ([*merge, "--thin"], ours),
        }
        for method in arguments.methods:
            config.write_text(json.dumps(build_config(method, base, fine_tunes)))
            samples = {name: [] for name in commands}
            for _ in range(arguments.repeats):
                states = set()
                for name, (command, output_directory) in commands.items():
                    samples[name].append(measure_command(command, output_directory))
                    states |= {ledger.open(ours).head.state} if output_directory == ours else set()
                if len(states) != 1:
                    raise SystemExit(f"{method}: --thin changed the result")
            print(f"{method}: {require_agreement(method, [ours, theirs, base, *fine_tunes], arguments.stride)}")
            medians = {name: statistics.median(run[0] for run in runs) for name, runs in samples.items()}
            peaks = {name: max(run[1] for run in runs) for name, runs in samples.items()}
            for name, runs in samples.items():
                print(
                    f"  {name:21} {medians[name]:6.2f} s ({min(runs)[0]:.2f} to {max(runs)[0]:.2f})"
                    f" {statistics.median(run[2] for run in runs):6.2f} s of CPU"
                    f" {peaks[name]:6.0f} MB  speed {medians['mergekit'] / medians[name]:.2f},"
                    f" memory {peaks[name] / peaks['mergekit']:.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
