"""Models and adapters that are built without torch."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.ledger.helpers import make_weights, save_checkpoint

TENSOR_NAMES = [f"model.layers.{layer}.mlp.up_proj.weight" for layer in range(2)]
COMMIT = "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"


def save_model(directory, seed=0):
    return save_checkpoint(directory, make_weights(seed, TENSOR_NAMES))


def save_cached_model(root):
    """The model `org/base`, as the Hub client's cache holds it."""
    return save_model(root / "models--org--base" / "snapshots" / COMMIT)


def save_adapter(directory, tensor_name=TENSOR_NAMES[0], shape=(32, 48), base="org/base"):
    directory.mkdir(parents=True)
    module = tensor_name.removesuffix(".weight")
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": [module], "base_model_name_or_path": base}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    shapes = {"A": (1, shape[1]), "B": (shape[0], 1)}
    factors = {f"base_model.model.{module}.lora_{name}.weight": np.full(shapes[name], 0.1, "f4") for name in shapes}
    save_file(factors, directory / "adapter_model.safetensors")
    return directory


def build_merge_config(*models):
    return {"merge_method": "linear", "models": [{"model": str(m), "parameters": {"weight": 1}} for m in models]}
