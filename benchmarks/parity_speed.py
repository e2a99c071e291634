"""The parity gate's table for a model, or for a seeded hybrid, and other ways to reuse a prefix behind the same gate.

python -m benchmarks.parity_speed HuggingFaceTB/SmolLM2-135M
python -m benchmarks.parity_speed hybrid
python -m benchmarks.parity_speed HuggingFaceTB/SmolLM2-135M --peers --prefixes 512 --bursts 8
"""

import argparse
import copy
from functools import partial

import torch
from transformers import AutoModelForCausalLM, BambaConfig

from surgery import check_parity
from surgery.architectures.registry import create_adapter
from surgery.evaluation import predictions
from surgery.runtime.runner import ModelRunner


def build_hybrid():
    """Bamba with random weights: 15 Mamba-2 layers and 3 of attention."""
    config = BambaConfig(
        vocab_size=49152,
        tie_word_embeddings=True,
        hidden_size=768,
        intermediate_size=1344,
        num_hidden_layers=18,
        attn_layer_indices=[4, 9, 14],
        num_attention_heads=12,
        num_key_value_heads=4,
        mamba_n_heads=24,
        mamba_d_head=64,
        mamba_d_state=64,
        mamba_chunk_size=32,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def run_with_copied_cache(model, prefix, suffixes):
    """Stock transformers, one suffix at a time."""
    cache = model(prefix[None], use_cache=True, logits_to_keep=1).cache
    return torch.cat([model(row[None], cache=copy.deepcopy(cache)).logits for row in suffixes])


def run_with_repeated_cache(model, prefix, suffixes):
    """Stock transformers, with the cache repeated for one batch."""
    cache = model(prefix[None], use_cache=True, logits_to_keep=1).cache
    cache.batch_repeat_interleave(len(suffixes))
    return model(suffixes, cache=cache).logits


def run_prefix_tree(runner, _model, prefix, suffixes):
    """The editors' method: all rows as one tree of tokens."""
    rows = [tuple(prefix.tolist() + suffix) for suffix in suffixes.tolist()]
    indices, logits = zip(*predictions.compute_logits(runner, rows, [len(prefix)] * len(rows)), strict=True)
    return torch.cat(logits)[torch.cat(indices).argsort()].unflatten(0, suffixes.shape)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a directory, a Hub id, or `hybrid`")
    parser.add_argument("--prefixes", type=int, nargs="+")
    parser.add_argument("--bursts", type=int, nargs="+", default=[1, 8, 50])
    parser.add_argument("--peers", action="store_true", help="also gate and time the other methods")
    options = parser.parse_args()
    if options.model == "hybrid":
        model = build_hybrid()
    else:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).requires_grad_(False)
    print(f"{type(model).__name__}, {model.num_parameters():,} parameters")
    paths = {"warm path": None}
    if options.peers:
        tree = partial(run_prefix_tree, ModelRunner(create_adapter(model), torch.float32))
        paths |= {
            "a copy for each suffix": run_with_copied_cache,
            "repeated": run_with_repeated_cache,
            "prefix tree": tree,
        }
    for name, path in paths.items():
        result = check_parity(model, path, prefixes=options.prefixes, bursts=options.bursts)
        print("", name, result, sep="\n", flush=True)


if __name__ == "__main__":
    main()
