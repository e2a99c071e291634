"""Builds an adapter's files in PEFT's format."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from ledger import Array, Json, write_file
from surgery.merging.adapters.config import CONFIG_NAME
from surgery.merging.adapters.decomposition import Factors
from surgery.merging.adapters.layout import Layout
from surgery.merging.adapters.reading import KEY_PREFIX, WEIGHTS_NAME

_NO_TARGETS = "dummy-target-modules"  # The one value with which PEFT accepts an adapter that has no factors.


class AdapterWriter:
    """Collects updates by parameter name.

    All factors are padded with zeros to one rank, with `lora_alpha` equal to it, so that the adapter needs no
    `rank_pattern` or `alpha_pattern`.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.factors: dict[str, Sequence[Factors]] = {}
        """For each expert, or for the one matrix, the factors of the update as the parameter is laid out."""
        self.saved: dict[str, Array] = {}
        self.saved_modules: list[str] = []

    @property
    def rank(self) -> int:
        return max([1, *(left.shape[1] for factors in self.factors.values() for left, _ in factors)])

    def write_directory(self, directory: Path, options: Json, mode: int) -> None:
        """Write the adapter. `options` are added to its config, and `mode` is the permissions of its weights."""
        factors, parameters = self.factors, self.layout.parameters
        tensors: dict[str, Array] = {}
        modules, wrapped = [], defaultdict(list)
        for name in filter(factors.__contains__, parameters):
            path = name.rpartition(".")[0]
            if parameters[name].kind in ("linear", "conv1d", "embedding"):
                modules.append(path)
                tensors |= self._pack_factors(path, name, factors[name])
            else:
                wrapped[path].append(name)
        for path, names in wrapped.items():
            for depth, name in enumerate(reversed(names)):
                tensors |= self._pack_factors(path + ".base_layer" * depth, name, factors[name])
        has_loose_bias = False
        for name, values in self.saved.items():
            path, _, attribute = name.rpartition(".")
            tensors[f"{path}.base_layer.{attribute}" if path in modules else name] = np.array(values, order="C")
            has_loose_bias |= not name.startswith(tuple(f"{module}." for module in self.saved_modules))
        config = options | {
            "peft_type": "LORA",
            "r": self.rank,
            "lora_alpha": self.rank,
            "target_modules": modules if factors else _NO_TARGETS,
            "target_parameters": [name for names in wrapped.values() for name in names] or None,
            "modules_to_save": self.saved_modules or None,
            "bias": "all" if has_loose_bias else "none",
            "fan_in_fan_out": any(parameters[name].kind == "conv1d" for name in factors),
            "inference_mode": True,
        }
        tensors = {KEY_PREFIX + key: values for key, values in tensors.items()}
        write_file(directory / WEIGHTS_NAME, [safetensors.numpy.save(tensors, {"format": "pt"})], mode)
        write_file(directory / CONFIG_NAME, [(json.dumps(config, indent=2, sort_keys=True) + "\n").encode()])

    def _pack_factors(self, path: str, name: str, factors: Sequence[Factors]) -> dict[str, Array]:
        """A as [experts * rank, in], and B as [out, rank * experts]."""
        parameter, rank = self.layout.parameters[name], self.rank
        pairs = [pair[::-1] if parameter.is_input_major else pair for pair in factors]
        a = np.zeros((len(pairs), rank, len(pairs[0][1])), np.float32)
        b = np.zeros((len(pairs[0][0]), rank, len(pairs)), np.float32)
        for expert, (outputs, inputs) in enumerate(pairs):
            a[expert, : inputs.shape[1]], b[:, : outputs.shape[1], expert] = inputs.T, outputs
        template = "{}.lora_embedding_{}" if parameter.kind == "embedding" else "{}.lora_{}.weight"
        return {
            template.format(path, "A"): a.reshape(-1, a.shape[2]),
            template.format(path, "B"): b.reshape(len(b), -1),
        }
