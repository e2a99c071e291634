"""Recall with the matching encoder and with mismatched ones, and the time that writing takes.

    python -m benchmarks.memory_recall zsre.json

Each question of zsRE is written, and then queried by its paraphrase.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import ledger
import surgery
from ledger import format_table

MODEL = "HuggingFaceTB/SmolLM2-135M"


def permute_residual_stream(tracked_model):
    """The same function, with the dimensions of the residual stream in another order."""
    order = np.random.default_rng(0).permutation(tracked_model.adapter.hidden_size)
    with tracked_model.ledger.change("reorder the residual stream") as change:
        for name in tracked_model.ledger.tensors():
            is_output_projection = "o_proj" in name or "down_proj" in name
            change.write(name, change.read(name).take(order, 0 if is_output_projection else -1))


@torch.no_grad()
def compute_baseline_keys(tracked_model, texts, layer):
    """The baseline: the whole model's hidden states, in padded batches."""
    model, tokenizer, keys = tracked_model.model.get_decoder(), tracked_model.tokenizer, []
    rows = [torch.tensor([tokenizer.bos_token_id, *ids]) for ids in tokenizer(texts).input_ids]
    for start in range(0, len(rows), 64):
        batch = rows[start : start + 64]
        padded = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
        states = model(padded, output_hidden_states=True, use_cache=False).hidden_states[layer + 1]
        for row, row_states in zip(batch, torch.nn.functional.normalize(states, dim=-1), strict=True):
            keys.append(row_states[1 : len(row)].mean(0))
    return torch.nn.functional.normalize(torch.stack(keys), dim=-1)


def time_call(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="zsRE in EasyEdit's layout, with `src` and `rephrase`")
    parser.add_argument("--layer", type=int)
    options = parser.parse_args()
    paraphrases = {row["src"]: row["rephrase"] for row in json.loads(options.data.read_bytes())}
    rows = [("encoder", "restore", "recalled", "mean score")]

    def score_recall(label, tracked_model, snapshot):
        try:
            memory, verdict = surgery.Memory.restore(tracked_model, snapshot), "opens"
        except ledger.SealError:
            memory, verdict = surgery.Memory.restore(tracked_model, snapshot, verify=False), "refused"
        matches = [best for (best,) in memory.recall_many(list(paraphrases.values()))]
        accuracy = np.mean([best.value == text for best, text in zip(matches, paraphrases, strict=True)])
        rows.append((label, verdict, f"{accuracy:.1%}", f"{np.mean([best.score for best in matches]):.2f}"))
        return memory

    with tempfile.TemporaryDirectory() as scratch:
        snapshot = Path(scratch) / "memory"
        tracked_model, tuned = (
            surgery.open(ledger.init(Path(scratch) / name, source, thin=True).folder)
            for name, source in (("base", MODEL), ("tuned", f"{MODEL}-Instruct"))
        )
        memory = surgery.Memory(tracked_model, options.layer)
        _, write_seconds = time_call(memory.write, {text: text for text in paraphrases})
        keys, baseline_seconds = time_call(compute_baseline_keys, tracked_model, list(paraphrases), memory.trunk.layer)
        memory.snapshot(snapshot)
        torch.testing.assert_close(torch.tensor(ledger.unseal(snapshot.read_bytes(), None).arrays["keys"]), keys)
        _, restore_seconds = time_call(surgery.Memory.restore, tracked_model, snapshot)
        _, recall_seconds = time_call(memory.recall, next(iter(paraphrases.values())))

        score_recall("the right one", tracked_model, snapshot)
        score_recall("its instruct fine-tune", tuned, snapshot)
        permute_residual_stream(tracked_model)
        unverified_memory = score_recall("its stream reordered", tracked_model, snapshot)
        unverified_memory.reencode()
        unverified_memory.snapshot(snapshot)
        score_recall("the same, after reencode()", tracked_model, snapshot)
    print(f"{len(paraphrases)} entries, keys from layer {memory.trunk.layer}", *format_table(rows), sep="\n")
    print(f"writing {write_seconds:.2f} s, against {baseline_seconds:.2f} s for the same keys from stock hidden states")
    print(f"restoring {restore_seconds:.3f} s, one recall {recall_seconds:.3f} s")


if __name__ == "__main__":
    main()
