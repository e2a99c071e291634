"""Causal tracing as the paper describes it: one full forward pass, with hooks, for each restored state."""

from contextlib import ExitStack

import numpy as np
import torch

MODULE_NAMES = {
    "residual": [""],
    "ffn": ["mlp", "feed_forward", "block_sparse_moe"],
    "attention": ["attn", "attention", "self_attn", "linear_attn", "conv", "mamba", "mixer"],
}


@torch.no_grad()
def compute_trace(adapter, prompt, answer, subject, noise, site, window):
    """Row 0 of each batch is clean, and the others are corrupted. Returns clean, corrupted and [token, layer]."""
    tokens, layer_count = torch.tensor([[*prompt, *answer[:-1]]] * (1 + len(noise))), len(adapter.layers)

    def add_noise(_, inputs):
        inputs[0][1:, subject] += noise

    def run_model(token=None, layers=()):
        def restore_state(_, inputs, output):
            states = (output[0] if isinstance(output, tuple) else output).view(*tokens.shape, -1)
            states[1:, token] = states[0, token]

        with ExitStack() as hooks:
            hooks.enter_context(adapter.blocks[0].register_forward_pre_hook(add_noise))
            for layer in (adapter.layers[index] for index in layers):
                for name, module in [("", layer.block), *layer.block.named_children()]:
                    if name in MODULE_NAMES[site]:
                        hooks.enter_context(module.register_forward_hook(restore_state))
            logits = adapter.model(tokens, use_cache=False, logits_to_keep=len(answer)).logits
        probabilities = logits.softmax(-1)[:, range(len(answer)), answer].prod(-1)
        return float(probabilities[0]), float(probabilities[1:].mean())

    windows = [range(max(0, i - window // 2), min(layer_count, i - window // 2 + window)) for i in range(layer_count)]
    return *run_model(), np.array([[run_model(token, layers)[1] for layers in windows] for token in range(len(prompt))])
