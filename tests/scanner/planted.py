"""A tiny model in which only a few known neurons distinguish two classes of prompt."""

import random

import torch

import ledger
from scanner import Probe
from tests import tiny

PLANTED_LABELS = {
    (1, 5): "paris",
    (1, 77): "paris",
    (1, 150): "rome",
    (3, 9): "rome",
    (3, 10): "paris",
    (3, 191): "rome",
}
DEAD_NEURON = (1, 40)


def build_probes(count=48):
    vocabulary, rng = tiny.TEXT.replace(".", "").split(), random.Random(0)
    return [
        Probe(" ".join([*rng.sample(vocabulary, rng.randint(3, 6)), city]), city) for city in ["Paris", "Rome"] * count
    ]


def create_repository(directory):
    """The two cities differ only in the sign of dimension 0, which nothing writes and only planted neurons read."""
    model, tokenizer = tiny.build_model("llama"), tiny.build_tokenizer()
    [paris], [rome] = tokenizer([" Paris", " Rome"]).input_ids
    embeddings = model.get_input_embeddings().weight
    embeddings[rome] = embeddings[paris]
    embeddings[paris, 0], embeddings[rome, 0] = 1, -1
    for name, weight in model.model.layers.named_parameters():
        if weight.ndim == 2:
            (weight if "o_proj" in name or "down_proj" in name else weight.T)[0] = 0
    for (layer, neuron), city in PLANTED_LABELS.items():
        ffn, input_weights = model.model.layers[layer].mlp, torch.eye(64)[0] * (8 if city == "paris" else -8)
        ffn.gate_proj.weight[neuron] = ffn.up_proj.weight[neuron] = input_weights
        ffn.down_proj.weight[:, neuron] *= 1e-7
    model.model.layers[DEAD_NEURON[0]].mlp.up_proj.weight[DEAD_NEURON[1]] = 0
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return ledger.init(directory)
