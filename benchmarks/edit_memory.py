"""Peak memory and time of opening, scanning and editing a model.

python -m benchmarks.edit_memory SCRATCH_DIRECTORY --model 7b|1.7b|135m|tiny|DIRECTORY [--device cuda]

A size builds a random bfloat16 Llama on the device, with no download. Its edits mean nothing, so the gate's limits are
lifted, though all its measurements are made. Resident memory is the process's peak so far, and GPU memory each step's.
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
from contextlib import contextmanager
from dataclasses import fields
from itertools import cycle, islice, product
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import ledger
import scanner
import surgery
from tests import tiny

_SIZE_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SIZES = {
    "7b": (32, 4096, 14336, 32, 8),
    "1.7b": (24, 2048, 8192, 32, 32),
    "135m": (30, 576, 1536, 9, 3),
    "tiny": (4, 128, 256, 4, 2),
}
VOCABULARY_SIZE = 49_152
# A peak may be this times the checkpoint plus these bytes on a CPU. On a GPU, a 7B model may take these bytes.
CPU_FACTOR, CPU_OVERHEAD, GPU_LIMIT = 1.3, 1.5e9, 24e9
OPEN_GATE = surgery.Gate(**{limit.name: 0 if limit.name.startswith("min") else 1e9 for limit in fields(surgery.Gate)})


def build_checkpoint(directory, size, device):
    config = LlamaConfig(
        **dict(zip(_SIZE_KEYS, SIZES[size], strict=True)),
        vocab_size=1024 if size == "tiny" else VOCABULARY_SIZE,
        tie_word_embeddings=size != "7b",
        bos_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory, max_shard_size="2GB")
    tiny.build_tokenizer().save_pretrained(directory)


def list_facts(count):
    names = product(("Lovelace", "Curie", "Tower", "Python", "Norway", "Italy"), ("Ada", "Marie", "Guido", "Mexico"))
    pairs = islice(zip(names, cycle(("Rome", "Oslo", "Paris", "London", "Warsaw"))), count)
    return [surgery.Fact(f"{first} {last} was born in", f"{first} {last}", city) for (last, first), city in pairs]


@contextmanager
def measure_step(name, device, peaks):
    """Print a step's time and peak memory, and append the peak on `device` to `peaks`."""
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    start, cpu_start = time.perf_counter(), time.process_time()
    yield
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    line = f"{name:14}{time.perf_counter() - start:7.1f} s{time.process_time() - cpu_start:7.1f} CPU s"
    line += f"{peak / 1e9:7.2f} GB resident"
    if device.type == "cuda":
        peak, reserved = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
        line += f"{peak / 1e9:7.2f} GB allocated on the GPU ({reserved / 1e9:.2f} reserved)"
    print(line, flush=True)
    peaks.append(peak)


def prepare_directory(directory, model, device):
    if model in SIZES:  # In another process, so that it leaves nothing in this one's memory.
        process = multiprocessing.get_context("spawn").Process(target=build_checkpoint, args=(directory, model, device))
        process.start()
        process.join()
    else:
        shutil.copytree(model, directory, ignore=shutil.ignore_patterns(".*", "onnx"))
    ledger.init(directory, thin=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch")
    parser.add_argument("--model", required=True)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--facts", type=int, default=16, choices=range(1, 25), metavar="1..24")
    parser.add_argument("--methods", nargs="*", default=["memit"], help="Each edit is rolled back before the next.")
    parser.add_argument("--steps", type=int, default=surgery.Settings.steps)
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--skip-scan", action="store_true")
    arguments, peaks = parser.parse_args(), []
    device, options = arguments.device, {"steps": arguments.steps, "tokens": arguments.tokens, "gate": OPEN_GATE}
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        os.environ["LEDGER_HOME"], directory, start = f"{scratch}/home", Path(scratch, "model"), time.perf_counter()
        prepare_directory(directory, arguments.model, device)
        size = sum(path.stat().st_size for path in directory.glob("*.safetensors"))
        print(f"{size / 1e9:.2f} GB of weights, made and tracked in {time.perf_counter() - start:.0f} s", flush=True)
        with measure_step("open", device, peaks):
            tracked_model = surgery.open(directory, device=device)
        if not arguments.skip_scan:
            with measure_step("scan", device, peaks):
                scanner.scan(tracked_model)
        for method in arguments.methods:
            with measure_step(f"edit, {method}", device, peaks):
                result = tracked_model.edit(list_facts(arguments.facts), method=method, **options)
            print(f"  {len(result.installed)} of {arguments.facts} facts installed in layers {list(result.layers)}")
            tracked_model.rollback()
    limit = GPU_LIMIT if device.type == "cuda" else CPU_FACTOR * size + CPU_OVERHEAD
    print(f"The highest peak is {max(peaks) / 1e9:.2f} GB, and the limit is {limit / 1e9:.2f}.")
    raise SystemExit(max(peaks) > limit)


if __name__ == "__main__":
    main()
