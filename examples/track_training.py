"""Track a training run that diverges, find the step at which a tensor went non-finite, and roll back.

    python examples/track_training.py --out DIR [--model DIR_OR_HUB_ID]

Without --model it trains a small random Llama, which takes seconds on a CPU. A corrupt gradient is injected halfway.
"""

import argparse
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainerCallback, TrainingArguments

import ledger
import surgery


class CorruptGradient(TrainerCallback):
    """Stands in for a hardware fault or a bad batch: one gradient value becomes NaN at `step`."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_pre_optimizer_step(self, args, state, control, model, **_) -> None:
        if state.global_step + 1 == self.step:
            matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
            matrices[len(matrices) // 2].grad[0, 0] = math.nan


def create_repository(directory: Path, source: str | None) -> ledger.Ledger:
    if source is None:
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=64, **sizes)).save_pretrained(directory)
    return ledger.init(directory, source)


def train_model(repository: ledger.Ledger, output_directory: Path, step_count: int, save_steps: int) -> None:
    sequences = [list(range(start, start + 16)) for start in range(48)]
    arguments = TrainingArguments(
        output_directory,
        max_steps=step_count,
        save_steps=save_steps,
        save_total_limit=1,
        learning_rate=1e-3,
        logging_nan_inf_filter=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    Trainer(
        AutoModelForCausalLM.from_pretrained(repository.folder, dtype=torch.float32),
        arguments,
        train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in sequences],
        callbacks=[surgery.LedgerCallback(repository.folder), CorruptGradient(step_count // 2 + save_steps)],
    ).train()


def find_first_nonfinite(repository: ledger.Ledger) -> ledger.Record | None:
    """Return the first checkpoint that has a new NaN or infinite value."""
    checkpoints = (record for record in repository.log() if "step" in record.details)
    return next((record for record in checkpoints if repository.diff(record.number - 1, record).nonfinite), None)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a new directory")
    parser.add_argument("--model", help="a causal language model to start from")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--save-steps", type=int, default=2)
    options = parser.parse_args(arguments)
    if options.out.exists() and any(options.out.iterdir()):
        parser.error(f"--out {options.out} isn't empty")

    repository = create_repository(options.out / "model", options.model)
    train_model(repository, options.out / "run", options.steps, options.save_steps)
    print(f"\n{repository.log()}\n")

    if (record := find_first_nonfinite(repository)) is None:
        print("Every checkpoint is finite.")
        return
    for entry in repository.diff(record.number - 1, record).nonfinite[:5]:
        print(f"Step {record.details['step']}: {entry.name} has {entry.new_nonfinite:,} new non-finite values.")
    repository.rollback(to=record.number - 1)
    repository.verify().require()
    print(f"Rolled back to revision {record.number - 1}: {repository.record(record.number - 1).message}.")


if __name__ == "__main__":
    main()
