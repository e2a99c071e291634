"""Perplexity after dropping a share of each layer's experts: by saliency, and at random.

python -m benchmarks.expert_pruning ibm-granite/granite-3.1-1b-a400m-instruct wikitext-valid.txt wikitext-test.txt
"""

import argparse
import json
import os
import random
import tempfile
from collections import Counter
from pathlib import Path

import torch
from transformers import AutoTokenizer

import ledger
import scanner
import surgery
from surgery.models.loading import load_model
from tests.checksums import hash_files

WINDOW_LENGTH = 128


def read_windows(tokenizer, path, window_count):
    """[window_count, WINDOW_LENGTH]: windows spread evenly over the text, so that they cover many topics."""
    tokens = tokenizer(Path(path).read_text(encoding="utf-8"), add_special_tokens=False, verbose=False).input_ids
    starts = torch.linspace(0, len(tokens) - WINDOW_LENGTH, window_count).long().tolist()
    return torch.tensor([tokens[start : start + WINDOW_LENGTH] for start in starts])


def measure_perplexity(directory, windows):
    model = load_model(directory)
    with torch.no_grad():
        losses = [model(batch, labels=batch, use_cache=False).loss * len(batch) for batch in windows.split(8)]
    return float((sum(losses) / len(windows)).exp())


def sample_experts(table, fraction, seed):
    """By layer, a random `fraction` of its experts."""
    counts, generator = Counter(row["layer"] for row in json.loads(table.read_text())["experts"]), random.Random(seed)
    return {layer: generator.sample(range(count), int(fraction * count)) for layer, count in counts.items()}


def compare_selections(directory, table, held_out, fraction, seed_count):
    repository, before = ledger.open(directory), hash_files(directory)
    selections = {"lowest saliency": {"table": table, "fraction": fraction}}
    for seed in range(seed_count):
        selections[f"random, seed {seed}"] = {"experts": sample_experts(table, fraction, seed)}
    print(f"none: perplexity {measure_perplexity(directory, held_out):.2f}", flush=True)
    for name, keys in selections.items():
        result = surgery.assemble(directory, {"steps": [{"op": "drop_experts", **keys}]})
        size = sum(path.stat().st_size for path in directory.glob("*.safetensors"))
        print(
            f"{name}: perplexity {measure_perplexity(directory, held_out):.2f}, {size / 1e9:.2f} GB, "
            f"{result.count('certified')} of {len(result.tensors)} tensors certified, {result.config}",
            flush=True,
        )
        repository.rollback()
        if hash_files(directory) != before:
            raise SystemExit(f"the rollback of {name!r} didn't give the same files")
        print("Rolled back: every file has its original SHA-256.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a directory or a Hub id")
    parser.add_argument("calibration", help="a text file to measure saliency on")
    parser.add_argument("held_out", help="a text file to measure perplexity on")
    parser.add_argument("--fraction", type=float, default=0.25)
    parser.add_argument("--calibration-windows", type=int, default=32)
    parser.add_argument("--held-out-windows", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=3, help="the number of random selections")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        os.environ["LEDGER_HOME"] = str(Path(work_directory, "home"))
        directory, table = Path(work_directory, "model"), Path(work_directory, "experts.json")
        ledger.init(directory, arguments.model)
        tokenizer = AutoTokenizer.from_pretrained(directory)
        calibration = read_windows(tokenizer, arguments.calibration, arguments.calibration_windows)
        table.write_text(json.dumps(scanner.experts(directory, calibration).to_json()))
        held_out = read_windows(tokenizer, arguments.held_out, arguments.held_out_windows)
        compare_selections(directory, table, held_out, arguments.fraction, arguments.seeds)


if __name__ == "__main__":
    main()
