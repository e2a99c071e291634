"""Assemble a whole model into a new directory, against mergekit's passthrough and a plain copy.

python -m benchmarks.transplant_speed HuggingFaceTB/SmolLM2-1.7B --mergekit PATH/TO/mergekit-yaml
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import ledger
from benchmarks.processes import measure_process


def build_commands(model, work_directory, mergekit):
    """The commands that each write all layers of `model` to `work_directory/out`."""
    config, output_directory = json.loads((model / "config.json").read_bytes()), work_directory / "out"
    depth = config["num_hidden_layers"]
    recipe = work_directory / "recipe.toml"
    recipe.write_text(f'[[steps]]\nop = "stack"\nlayers = "0-{depth - 1}"\n')
    transplant = [
        Path(sys.executable).with_name("surgery"),
        "transplant",
        output_directory,
        "--from",
        model,
        "--recipe",
        recipe,
    ]
    commands = {
        "surgery transplant": transplant,
        "surgery transplant --thin": [*transplant, "--thin"],
        "cp": ["cp", "-rL", model, output_directory],
    }
    if mergekit:
        slices = [{"sources": [{"model": str(model), "layer_range": [0, depth]}]}]
        (work_directory / "merge.yml").write_text(json.dumps({"merge_method": "passthrough", "slices": slices}))
        commands["mergekit"] = [mergekit, work_directory / "merge.yml", output_directory]
    return commands


def hash_tensors(directory):
    donor = ledger.Donor(directory)
    return {name: source.tensor.value for name, source in donor.sources(donor.tensor_specs).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a directory or a Hub id")
    parser.add_argument("--mergekit", help="the program mergekit-yaml")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    model = ledger.Donor(arguments.model).folder
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        os.environ["LEDGER_HOME"] = str(work_directory / "home")
        expected, commands = hash_tensors(model), build_commands(model, work_directory, arguments.mergekit)
        runs = {name: [] for name in commands}
        for _ in range(arguments.repeats):
            for name, command in commands.items():
                os.sync()
                run = measure_process(*command)
                # Only the assembler syncs what it writes, so every run is timed until its bytes are on the disk.
                start = time.perf_counter()
                os.sync()
                runs[name].append((run.seconds + time.perf_counter() - start, run.megabytes))
                if hash_tensors(work_directory / "out") != expected:
                    raise SystemExit(f"{name} didn't write the model's tensors")
                if name.startswith("surgery") and not all(
                    t.certificate for t in ledger.open(work_directory / "out").head.tensors
                ):
                    raise SystemExit(f"{name} left a tensor without a certificate")
                shutil.rmtree(work_directory / "out")
    medians = {name: statistics.median(seconds for seconds, _ in samples) for name, samples in runs.items()}
    for name, samples in runs.items():
        ratio = f"  {medians['mergekit'] / medians[name]:.2f} times mergekit's speed" if arguments.mergekit else ""
        spread = f"({min(samples)[0]:.2f} to {max(samples)[0]:.2f})"
        print(f"{name:26} {medians[name]:6.2f} s {spread} {max(size for _, size in samples):6.0f} MB{ratio}")


if __name__ == "__main__":
    main()
