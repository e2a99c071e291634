"""A revision's FFN neurons as they are stored, and the identity of each. No weights are loaded into a model."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ledger import Array, Ledger, Revision, Tensor
from surgery.architectures.neuron_layouts import (
    ExpertSlices,
    NeuronLayout,
    TensorSlice,
    find_llama_layouts,
)
from surgery.errors import Unsupported, reject_peft_adapter

if TYPE_CHECKING:
    from surgery.architectures.adapter import ArchitectureAdapter

# Neurons are gathered this many at a time, so that transposing columns into rows stays inside the CPU cache.
_BLOCK_SIZE = 32
_MAX_PARTS = 5


class FfnId(NamedTuple):
    layer: int
    expert: int | None = None
    """A routed expert's index, or None for the layer's dense FFN or shared expert."""


class StoredFfn(NamedTuple):
    """The stored slices of one FFN, each with a row for every neuron. A fused gate and up slice has two."""

    width: int
    parts: list[TensorSlice]
    """In the order in which identities hash them."""
    down: TensorSlice

    @classmethod
    def from_layout(cls, layout: NeuronLayout) -> "StoredFfn":
        *parts, down = (TensorSlice(name, transposed=by_column) for name, by_column in (*layout.parts, layout.down))
        return cls(layout.width, parts, down)

    @classmethod
    def from_expert(cls, slices: ExpertSlices, width: int) -> "StoredFfn":
        down = slices.down._replace(transposed=not slices.down.transposed)
        return cls(width, list(filter(None, (slices.gate, slices.up, down, slices.gate_bias, slices.up_bias))), down)

    def compute_identities(self, read: Callable[[str], Array]) -> Array:
        """[width, 32]: SHA-256 of each neuron's stored slices. `read` gives a whole tensor by its name."""
        return _hash_rows([part.select(read(part.name)) for part in self.parts], self.width)


class StoredNeurons:
    """The neurons of a tracked model at a revision. Pass `adapter` if the model is loaded already.

    Attributes:
        layers: Each layer's FFNs: the dense one or the shared expert first, then the routed experts. It may have none.
        widths: The number of neurons in each FFN of the model, in that order.

    Raises:
        Unsupported: The model has no FFN, or is quantised.
    """

    def __init__(self, repository: Ledger, rev: Revision = None, adapter: "ArchitectureAdapter | None" = None) -> None:
        self.repository, self.record = repository, repository.record(rev)
        reject_peft_adapter(str(repository.folder), repository.state(self.record).files)
        self._tensors, config_json = repository.tensors(self.record), repository.read_file("config.json", self.record)
        layouts = find_llama_layouts(config_json, self._tensors) or []
        self.layers = [{FfnId(layer): StoredFfn.from_layout(layout)} for layer, layout in enumerate(layouts)]
        self.layers = self.layers or find_ffns_by_structure(config_json, self._tensors, adapter)
        self.widths = {key: ffn.width for ffns in self.layers for key, ffn in ffns.items()}

    def get_digests(self, layer: int) -> tuple[str, ...]:
        """Equal for two layers only if all their neurons are."""
        return tuple(self._tensors[part.name].sha256 for ffn in self.layers[layer].values() for part in ffn.parts)

    def compute_identities(self, layers: Iterable[int]) -> Iterator[tuple[FfnId, Array]]:
        """Each FFN of `layers`, with its identities [width, 32]."""

        def hash_layer(layer: int) -> list[tuple[FfnId, Array]]:
            # The cache holds a tensor that stacks all the experts, and little else.
            read = lru_cache(_MAX_PARTS)(partial(self.repository.read, rev=self.record))
            return [(key, ffn.compute_identities(read)) for key, ffn in self.layers[layer].items()]

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            yield from chain.from_iterable(pool.map(hash_layer, layers))


def find_ffns_by_structure(
    config_json: bytes, tensors: Mapping[str, Tensor], adapter: "ArchitectureAdapter | None" = None
) -> list[dict[FfnId, StoredFfn]]:
    """`StoredNeurons.layers`, from the model that transformers builds. This imports torch, which takes seconds."""
    from surgery.architectures.construction import build_meta_model
    from surgery.architectures.registry import create_adapter

    adapter = adapter or create_adapter(build_meta_model(config_json))
    layers: list[dict[FfnId, StoredFfn]] = [{} for _ in adapter.layers]
    for layer, ffns in zip(adapter.layers, layers, strict=True):
        if layer.ffn:
            ffns[FfnId(layer.index)] = StoredFfn.from_layout(adapter.get_neuron_layout(layer.index, tensors))
        if layer.experts:
            for expert, slices in enumerate(adapter.get_stored_experts(layer.index, tensors)):
                ffns[FfnId(layer.index, expert)] = StoredFfn.from_expert(slices, layer.experts.width)
    if not any(layers):
        raise Unsupported(f"{adapter.architecture} has no feed-forward network, so it has no neurons")
    return layers


def _hash_rows(slices: Iterable[Array], width: int) -> Array:
    matrices: list[Array] = []
    for values in slices:
        values = values.view(f"u{values.itemsize}").reshape(len(values), -1)
        matrices += np.split(values, len(values) // width)  # A fused tensor has the gate's rows, then the up rows.
    digests = []
    for start in range(0, width, _BLOCK_SIZE):
        blocks = [matrix[start : start + _BLOCK_SIZE].copy(order="K") for matrix in matrices]
        rows = np.concatenate([np.ascontiguousarray(block).view(np.uint8) for block in blocks], axis=1)
        digests += [hashlib.sha256(row).digest() for row in rows]
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, 32)
