"""Merging a LoRA adapter: `surgery merge --adapter` against PEFT's load, merge and save, as whole processes.

    python -m benchmarks.adapter_speed HuggingFaceTB/SmolLM2-135M --targets q_proj,v_proj --targets all-linear

Both sides are timed until their bytes are on the disk. No time is printed unless the merged weights agree.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import ledger
from benchmarks.processes import measure_process

_CREATE_ADAPTER = """
import sys, peft, torch, transformers
source, output_directory, targets, rank = sys.argv[1:]
targets = targets if targets == "all-linear" else targets.split(",")
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(source)
model = peft.get_peft_model(model, peft.LoraConfig(r=int(rank), lora_alpha=2 * int(rank), target_modules=targets))
for name, parameter in model.named_parameters():
    if "lora_B" in name:
        torch.nn.init.normal_(parameter, std=0.02)
model.save_pretrained(output_directory)
"""
_MERGE_WITH_PEFT = """
import os, sys, peft, transformers
source, adapter, output_directory = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(source)
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output_directory)
for name in os.listdir(output_directory):
    os.fsync(os.open(os.path.join(output_directory, name), os.O_RDONLY))
"""


def compare_weights(merged_directory, expected_directory):
    """The share of values that differ. Exits if one differs by more than rounding."""
    merged, expected = (ledger.Donor(directory) for directory in (merged_directory, expected_directory))
    different_count = total_count = 0
    for name in expected.tensor_specs:
        sources = merged.source(name), expected.source(name)
        ours, theirs = (ledger.array_from_bytes(s.content.read_all(), s.tensor.dtype, (-1,)) for s in sources)
        differs = ours.view(f"u{ours.itemsize}") != theirs.view(f"u{theirs.itemsize}")
        # One unit in the last place of bfloat16. Near zero, a sum is finer than the update that it cancelled.
        if not np.allclose(ours[differs].astype("f4"), theirs[differs].astype("f4"), rtol=2**-7, atol=2e-6):
            raise SystemExit(f"{name} differs from PEFT's result")
        different_count, total_count = different_count + np.count_nonzero(differs), total_count + len(ours)
    return different_count / total_count


def measure_store(directory):
    return sum(path.stat().st_size for path in (directory / ".ledger/store").rglob("*") if path.is_file())


def measure_python(*arguments):
    """Run Python, and return its wall seconds, CPU seconds and peak megabytes."""
    before, run, after = os.times(), measure_process(sys.executable, *arguments), os.times()
    return run.seconds, sum(after[2:4]) - sum(before[2:4]), run.megabytes


def run_benchmark(source, targets, rank, repeat_count, scratch):
    adapter, model, expected = scratch / "adapter", scratch / "model", scratch / "expected"
    command = [sys.executable, "-c", _CREATE_ADAPTER, source, adapter, targets, str(rank)]
    subprocess.run(command, check=True, capture_output=True)
    runs = {"weightledger": [], "PEFT": []}
    for _ in range(repeat_count):
        for directory in (model, expected):
            shutil.rmtree(directory, ignore_errors=True)
        ledger.init(model, source)
        store_size = measure_store(model)
        runs["weightledger"].append(measure_python("-m", "surgery", "merge", model, "--adapter", adapter))
        runs["PEFT"].append(measure_python("-c", _MERGE_WITH_PEFT, source, adapter, expected))
    different_share = compare_weights(model, expected)
    sizes = (adapter / "adapter_model.safetensors").stat().st_size, measure_store(model) - store_size
    print(f"{targets}, rank {rank}: adapter {ledger.format_size(sizes[0])}, store +{ledger.format_size(sizes[1])}")
    rounding_loss = ledger.open(model).head.details["rounding_loss"]
    print(f"  {different_share:.4%} of values differ from PEFT's, by rounding; {rounding_loss:.1%} lost in rounding")
    peer_seconds, peer_cpu_seconds, _ = np.median(runs["PEFT"], axis=0)
    for name, results in runs.items():
        (seconds, cpu_seconds, _), minima, maxima = (f(results, axis=0) for f in (np.median, np.min, np.max))
        print(
            f"  {name:12} {seconds:6.2f} s ({minima[0]:.2f} to {maxima[0]:.2f}), {peer_seconds / seconds:.2f} times;"
            f" CPU {cpu_seconds:.2f} s, {peer_cpu_seconds / cpu_seconds:.2f} times; {maxima[2]:.0f} MB"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="A directory or Hub id.")
    parser.add_argument("--targets", action="append", help="Module names with commas, or all-linear. Can be repeated.")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    source = ledger.Donor(arguments.model).folder
    for targets in arguments.targets or ["q_proj,v_proj", "all-linear"]:
        with tempfile.TemporaryDirectory() as scratch:
            run_benchmark(source, targets, arguments.rank, arguments.repeats, Path(scratch))


if __name__ == "__main__":
    main()
