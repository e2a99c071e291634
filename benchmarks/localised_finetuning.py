"""Localised fine-tuning (LocFT-BF, arXiv 2509.22072): Adam on one down-projection, in shuffled mini-batches.

    python -m benchmarks.localised_finetuning MODEL FACTS --work DIR --scorer SCRIPT --layers 15 22 --rates 1e-3 3e-3

This is the peer that `benchmarks.edit_batch` times. Run on its own, it scores each layer and learning rate.
"""

import itertools
import random
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ledger
from benchmarks.edit_setup import create_parser, print_figures, read_cases, score_directory
from surgery.architectures.registry import create_adapter

MAX_EPOCHS, BATCH_SIZE = 25, 50
# Training stops early once an epoch's mean loss is this small.
CONVERGED_LOSS = 0.01


def fine_tune(base_directory, output_directory, facts, layer, rate):
    """Write the fine-tuned model, and return the seconds that training took."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(base_directory, dtype=torch.float32).to(device).requires_grad_(False)
    tokenizer, start = AutoTokenizer.from_pretrained(base_directory), time.perf_counter()
    optimizer = torch.optim.Adam([create_adapter(model).get_ffn(layer).down.weight.requires_grad_()], rate)
    rows = [
        (tokenizer(fact.prompt).input_ids, tokenizer(" " + fact.target, add_special_tokens=False).input_ids)
        for fact in facts
    ]
    rng = random.Random(0)
    for _ in range(MAX_EPOCHS):
        losses = []
        for batch in itertools.batched(rng.sample(rows, len(rows)), BATCH_SIZE):
            input_ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(p + a[:-1]) for p, a in batch], batch_first=True)
            states = model.base_model(input_ids.to(device), use_cache=False).last_hidden_state
            # Logits only where there is a label, as in our own editors.
            labelled = torch.cat([states[row, len(p) - 1 : len(p) + len(a) - 1] for row, (p, a) in enumerate(batch)])
            labels = torch.tensor([token for _, answer in batch for token in answer], device=device)
            loss = torch.nn.functional.cross_entropy(model.get_output_embeddings()(labelled), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        if sum(losses) / len(losses) < CONVERGED_LOSS:
            break
    seconds = time.perf_counter() - start
    model.save_pretrained(output_directory)
    return seconds


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--scorer", type=Path, required=True)
    parser.add_argument("--layers", type=int, nargs="+", required=True)
    parser.add_argument("--rates", type=float, nargs="+", required=True)
    args = parser.parse_args()
    facts, base_directory = [case.fact for case in read_cases(args)], ledger.Donor(args.model).folder
    for layer, rate in itertools.product(args.layers, args.rates):
        with tempfile.TemporaryDirectory() as output_directory:
            seconds = fine_tune(base_directory, output_directory, facts, layer, rate)
            print_figures(
                layer=layer,
                rate=rate,
                seconds=round(seconds, 1),
                **score_directory(args, base_directory, output_directory),
            )


if __name__ == "__main__":
    main()
