"""Peak memory of the ledger and the assembler on synthetic sharded checkpoints with the layers of a 7B model.

python -m benchmarks.large_memory SCRATCH_DIRECTORY [--layers 2 22]

22 layers make 10 GB, and need three times that in SCRATCH_DIRECTORY.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.processes import measure_process

HIDDEN, WIDTH, VOCABULARY, HEADS, KEY_HEADS = 4096, 14336, 32000, 32, 8
LAYERS_PER_SHARD = 4
MAX_MEGABYTES = 500
LAYER_SHAPES = {
    "input_layernorm": (HIDDEN,),
    "post_attention_layernorm": (HIDDEN,),
    **{f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qo"},
    **{f"self_attn.{name}_proj": (HIDDEN * KEY_HEADS // HEADS, HIDDEN) for name in "kv"},
    **{f"mlp.{name}_proj": (WIDTH, HIDDEN) for name in ("gate", "up")},
    "mlp.down_proj": (HIDDEN, WIDTH),
}
STEPS = {
    "layer": 'op = "layer"\nlayers = 0\nto = 1',
    "permute": 'op = "permute"\nlayers = 0\nseed = 0',
    "noise": 'op = "noise"\ntensors = "model.layers.0.mlp.down_proj.weight"\nstd = 0.001',
}
# The write that an edit of 100 facts makes to one layer.
UPDATE_SCRIPT = f"""
import sys, numpy, ledger
factors = (numpy.random.default_rng(0).normal(0, 0.01, (rows, 100)) for rows in ({HIDDEN}, {WIDTH}))
with ledger.open(sys.argv[1]).change("update") as change:
    change.update("model.layers.1.mlp.down_proj.weight", ledger.LowRank.quantise(*factors))
"""


def write_checkpoint(directory, layers):
    """Each tensor is a slice of one Gaussian array at a different offset, so that all digests differ."""
    non_layer_shapes = {
        "model.embed_tokens": (VOCABULARY, HIDDEN),
        "model.norm": (HIDDEN,),
        "lm_head": (VOCABULARY, HIDDEN),
    }
    shards = [non_layer_shapes] + [{} for _ in range(0, layers, LAYERS_PER_SHARD)]
    for layer in range(layers):
        shards[1 + layer // LAYERS_PER_SHARD] |= {f"model.layers.{layer}.{name}": s for name, s in LAYER_SHAPES.items()}
    values = np.random.default_rng(0).standard_normal(VOCABULARY * HIDDEN + sum(map(len, shards)), np.float32)
    values, weight_map = (values * 0.02).astype(ml_dtypes.bfloat16), {}
    directory.mkdir()
    for number, shapes in enumerate(shards, 1):
        file, tensors = f"model-{number:05}-of-{len(shards):05}.safetensors", {}
        for name, shape in shapes.items():
            tensors[f"{name}.weight"] = values[len(weight_map) :][: np.prod(shape)].reshape(shape)
            weight_map[f"{name}.weight"] = file
        save_file(tensors, directory / file, {"format": "pt"})
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "vocab_size": VOCABULARY, "num_hidden_layers": layers}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS}
    (directory / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16"} | sizes | heads))
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return sum(file.stat().st_size for file in directory.iterdir())


def list_commands(scratch, model):
    for name, step in STEPS.items():
        (scratch / f"{name}.toml").write_text(f"[[steps]]\n{step}\n")
    ledger, transplant = ("-m", "ledger"), ("-m", "surgery", "transplant")
    yield "ledger init", (*ledger, "init", model)
    yield "a low-rank update", ("-c", UPDATE_SCRIPT, model)
    yield "ledger rollback", (*ledger, "rollback", model)
    recipe = scratch / "layer.toml"
    yield "transplant, a whole new model", (*transplant, scratch / "new", "--from", model, "--thin", "--recipe", recipe)
    for name in STEPS:
        yield f"transplant, {name}", (*transplant, model, "--recipe", scratch / f"{name}.toml")
    yield "ledger verify", (*ledger, "verify", model)
    yield "ledger verify --deep", (*ledger, "verify", model, "--deep")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch")
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 22])
    arguments, peaks = parser.parse_args(), []
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            os.environ["LEDGER_HOME"] = f"{scratch}/home"
            model = Path(scratch, "model")
            print(f"{layers} layers, {write_checkpoint(model, layers) / 1e9:.1f} GB")
            for name, command in list_commands(Path(scratch), model):
                usage = measure_process(sys.executable, *command)
                peaks.append(usage.megabytes)
                print(f"  {name:32}{usage.megabytes:6.0f} MB {usage.seconds:6.1f} s", flush=True)
    if max(peaks) >= MAX_MEGABYTES:
        raise SystemExit(f"the highest peak is {max(peaks):.0f} MB, and the limit is {MAX_MEGABYTES}")


if __name__ == "__main__":
    main()
