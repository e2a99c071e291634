"""What the editing benchmarks share: arguments, a model with warm caches, and checks without our editing code."""

import argparse
import hashlib
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ledger
import surgery
from surgery.editing.planning import resolve_settings


def create_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a Hub id or a directory")
    parser.add_argument("facts", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="a tracked copy is kept here, with its statistics")
    parser.add_argument("--first", type=int, default=100, help="how many facts")
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--method")
    return parser


def read_cases(args):
    return surgery.read_cases(args.facts, skip_invalid=True)[args.skip :][: args.first]


def open_warm_model(args, **settings):
    """The model at its base revision with its statistics cached, and the seconds that measuring them took."""
    if not args.work.exists():
        ledger.init(args.work, args.model)
    ledger.open(args.work).rollback(0)
    tracked_model, start = surgery.open(args.work), time.perf_counter()
    editor = tracked_model._get_editor()
    resolved = resolve_settings(editor.context, surgery.Settings(method=args.method, **settings), args.first)
    editor.get_meter(editor.find_anchor(), resolved).baseline.get_value_transforms(resolved.layers)
    return tracked_model, round(time.perf_counter() - start, 1)


def time_edit(tracked_model, facts, **options):
    """The result, committed or refused, and the seconds of the whole call."""
    start = time.perf_counter()
    try:
        result = tracked_model.edit(facts, **options)
    except surgery.GateRefused as refusal:
        result = refusal.result
    return result, time.perf_counter() - start


def score_directory(args, base_directory, edited_directory):
    """The outside scorer's figures for the chosen rows."""
    rows = ["--first", str(args.first), "--skip", str(args.skip)]
    command = [sys.executable, args.scorer, base_directory, edited_directory, args.facts, *rows]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def hash_files(directory):
    digests = {}
    for path in sorted(directory.iterdir()):
        if path.is_file():
            with path.open("rb") as file:
                digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


@torch.no_grad()
def check_stock_answers(directory, pairs):
    """For each (prompt, answer), whether a fresh stock load with default settings decodes the answer greedily."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(directory), AutoTokenizer.from_pretrained(directory)
    flags = []
    for prompt, answer in pairs:
        inputs, expected = (
            tokenizer(prompt, return_tensors="pt"),
            tokenizer(" " + answer, add_special_tokens=False).input_ids,
        )
        output = model.generate(
            **inputs, max_new_tokens=len(expected), do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        flags.append(output[0, inputs.input_ids.shape[1] :].tolist() == expected)
    return flags


def print_figures(**figures):
    print(json.dumps(figures), flush=True)
