"""A loaded model with its two runners: a fast one to search on, and an exact one to judge on."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from ledger import Array, Record
from surgery.data.tokenization import TextEncoder
from surgery.editing.chat_format import ChatFormat
from surgery.editing.down_projections import DownProjection
from surgery.models.revision import LoadedRevision
from surgery.runtime.distributed import ProcessGroup
from surgery.runtime.numerics.kernels import FrozenLinear, Int8Linear, prefers_int8, select_search_dtype
from surgery.runtime.runner import ModelRunner

# In a narrower model, converting to a lower precision costs more than it saves.
MIN_LOW_PRECISION_SIZE = 128


class EditContext:
    def __init__(self, loaded: LoadedRevision, group: ProcessGroup) -> None:
        self.loaded, self.adapter, self.group = loaded, loaded.adapter, group
        self.encoder = TextEncoder(loaded.tokenizer, self.adapter.context_length)
        self.exact = ModelRunner(self.adapter, torch.float32)
        self.exact.verify()
        self._downs: dict[int, DownProjection] = {}

    @functools.cached_property
    def chat(self) -> ChatFormat | None:
        """None for a model without a chat template."""
        if not self.encoder.has_chat_template:
            return None
        configured = self.adapter.model.generation_config.eos_token_id
        eos_tokens = {
            self.encoder.tokenizer.eos_token_id,
            *(configured if isinstance(configured, list) else [configured]),
        }
        return ChatFormat(self.encoder, eos_tokens - {None})

    @functools.cached_property
    def fast(self) -> ModelRunner:
        device = self.exact.device
        if self.adapter.hidden_size < MIN_LOW_PRECISION_SIZE:
            return self.exact
        dtype, linear_class = select_search_dtype(device), Int8Linear if prefers_int8(device) else FrozenLinear
        return ModelRunner(self.adapter, dtype, linear_class, capabilities=self.exact.capabilities)

    @functools.cached_property
    def ffn_layers(self) -> list[int]:
        """The layers that have a dense FFN or experts."""
        return [layer.index for layer in self.adapter.layers if layer.ffn or layer.experts]

    def get_down(self, layer: int) -> DownProjection:
        if layer not in self._downs:
            self._downs[layer] = DownProjection.find(self.adapter, layer, self.loaded.tensors)
        return self._downs[layer]

    def get_matrix(self, layer: int) -> Tensor:
        """The model's own down-projection, [hidden, width]."""
        return self.get_down(layer).get_matrix(self.exact.device)

    def read_tensors(self, layer: int, record: Record) -> dict[str, Array]:
        """The tensors that hold a layer's down-projection at `record`, by stored name."""
        return {name: self.loaded.repository.read(name, record) for name in self.get_down(layer).stored_names}

    def to_stored_tensors(self, matrices: Mapping[int, Tensor]) -> dict[str, Tensor]:
        """Down-projections by layer, as they are named and shaped in the checkpoint."""
        return {
            name: tensor
            for layer, matrix in matrices.items()
            for name, tensor in self.get_down(layer).to_stored_tensors(matrix).items()
        }

    @contextmanager
    def override_weights(self, matrices: Mapping[int, Tensor]) -> Iterator[None]:
        """Run both runners with these down-projections, and the model's own in the other layers."""
        with self.exact.override_weights(matrices), self.fast.override_weights(matrices):
            yield
