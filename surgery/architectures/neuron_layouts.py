"""Which stored tensors hold a layer's FFN neurons."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ledger import Tensor
from surgery.architectures.config import is_quantized
from surgery.architectures.families import Trait, has_trait

FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")


class NeuronTensor(NamedTuple):
    """A tensor with one row, or one column, for each neuron. A fused gate and up tensor has two."""

    name: str
    by_column: bool


class NeuronLayout(NamedTuple):
    width: int
    parts: list[NeuronTensor]
    """The gate, up and down weights, then the gate and up biases. Neuron identities hash them in this order."""
    down: NeuronTensor


class TensorSlice(NamedTuple):
    """A matrix or a bias vector within the tensor `name`."""

    name: str
    expert: int | None = None
    """The index on the first axis of a tensor that stacks experts, or None if the tensor isn't a stack."""
    transposed: bool = False
    """Whether the matrix is held as [in, out]."""
    rows: slice = slice(None)
    """The rows of the [out, in] matrix. A tensor that fuses gate and up holds each as a half, or interleaved."""

    def select(self, values: Any) -> Any:
        """A view of the slice as [out, in] or [out], from the whole tensor in torch or NumPy."""
        values = values if self.expert is None else values[self.expert]
        return (values.T if self.transposed else values)[self.rows]


class ExpertSlices(NamedTuple):
    """One expert's weights. A neuron is a column of `down` and a row of the others."""

    gate: TensorSlice | None
    up: TensorSlice
    down: TensorSlice
    gate_bias: TensorSlice | None = None
    up_bias: TensorSlice | None = None
    down_bias: TensorSlice | None = None
    """Belongs to no neuron."""


def find_llama_layouts(config_json: bytes, tensors: Mapping[str, Tensor]) -> list[NeuronLayout] | None:
    """Each layer's layout, or None unless the config and every FFN tensor match Llama's names and shapes."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        config = json.loads(config_json)
        if not has_trait(config["model_type"], Trait.LLAMA_FFN) or config.get("mlp_bias") or is_quantized(config):
            return None
        width, hidden_size, layouts = config["intermediate_size"], config["hidden_size"], []
        for layer in range(config["num_hidden_layers"]):
            names = [f"model.layers.{layer}.mlp.{role}_proj.weight" for role in ("gate", "up", "down")]
            shapes = [tensors[name].shape for name in names if tensors[name].dtype in FLOAT_DTYPES]
            if shapes != [(width, hidden_size), (width, hidden_size), (hidden_size, width)]:
                return None
            parts = [NeuronTensor(name, by_column=name == names[2]) for name in names]
            layouts.append(NeuronLayout(shapes[0][0], parts, parts[2]))
        return layouts
    return None
