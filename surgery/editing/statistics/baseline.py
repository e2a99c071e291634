"""What the editors measure once on the anchor, and cache for all the edits that descend from it."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ledger import Array, Record
from surgery.editing.context import EditContext
from surgery.editing.key_blocks import count_grams
from surgery.editing.layer_mapping import LayerMapping
from surgery.editing.statistics import moments, reference_corpus
from surgery.editing.statistics.lexicon import Lexicon
from surgery.editing.statistics.reference_corpus import ReferenceCorpus
from surgery.runtime.budget import release_free_memory
from surgery.runtime.tensors import to_float32

# Part of every cache key: increment it when what is measured changes.
CACHE_VERSION = 3
# On a CPU, a larger whitener is read from the cache for each use. Beside a GPU, all of them stay in host memory.
MAX_RESIDENT_WHITENER_BYTES = 1 << 20


class Baseline:
    def __init__(self, context: EditContext, anchor: Record, corpus_text: str | None, tokens: int) -> None:
        self.context, self.anchor, self.corpus_text, self.tokens = context, anchor, corpus_text, tokens
        self.corpus_digest = corpus_text and hashlib.sha256(corpus_text.encode()).hexdigest()
        self._tensors = context.loaded.repository.tensors(anchor)
        self._matrices: dict[int, Tensor] = {}
        self._value_transforms: dict[int, Tensor] = {}
        self._whiteners: dict[int, Array] = {}

    def read_matrix(self, layer: int) -> Tensor:
        """The anchor's down-projection, [hidden, width]."""
        if layer not in self._matrices:
            stored = self.context.read_tensors(layer, self.anchor)
            self._matrices[layer] = self.context.get_down(layer).to_matrix(stored, self.context.exact.device)
        return self._matrices[layer]

    def read_edited_matrices(self) -> dict[int, Tensor]:
        """The anchor's down-projections, for the layers that have been edited since."""
        current = self.context.loaded.tensors
        return {
            layer: self.read_matrix(layer)
            for layer in self.context.ffn_layers
            if any(current[name] != self._tensors[name] for name in self.context.get_down(layer).stored_names)
        }

    def get_cached(self, name: str, compute: Callable[[], Mapping[str, Tensor]]) -> dict[str, Any]:
        """The arrays that `compute` derives while the runners have the anchor's weights, or their sealed copy."""

        def compute_on_anchor() -> tuple[Mapping[str, Tensor], dict[str, Any]]:
            with self.context.override_weights(self.read_edited_matrices()):
                arrays = compute()
            release_free_memory()
            return arrays, {}

        key, repository = (
            f"editor {CACHE_VERSION} {name} {self.corpus_digest} {self.tokens}",
            self.context.loaded.repository,
        )
        return self.context.group.get_cached(repository, key, self.anchor.state, compute_on_anchor).arrays

    @functools.cached_property
    def corpus(self) -> ReferenceCorpus:
        runner, encoder = self.context.fast, self.context.encoder
        arrays = self.get_cached(
            "text", lambda: {"texts": reference_corpus.collect_texts(runner, encoder, self.corpus_text, self.tokens)}
        )
        return ReferenceCorpus.split(arrays["texts"].tolist(), encoder)

    @functools.cached_property
    def lexicon(self) -> Lexicon:
        return Lexicon(self.context.encoder, self.context.adapter.model.get_input_embeddings().weight)

    def get_value_transforms(self, layers: Sequence[int]) -> dict[int, Tensor]:
        """`Moments.value_transform` by layer. The moments that aren't cached yet are measured."""
        missing = [layer for layer in layers if layer not in self._value_transforms]
        for layer, (arrays, _) in zip(missing, self._load_moments(missing), strict=True):
            device = self.context.exact.device
            self._value_transforms[layer] = to_float32(arrays["value_transform"].copy(), device)
            if device.type != "cpu" or arrays["whitener"].nbytes <= MAX_RESIDENT_WHITENER_BYTES:
                self._whiteners[layer] = arrays["whitener"]
            arrays.clear()
        return {layer: self._value_transforms[layer] for layer in layers}

    def get_whiteners(self, layers: Sequence[int]) -> Mapping[int, Tensor]:
        """`Moments.whitener` by layer. Each is loaded when it is looked up, so hold one at a time."""
        self.get_value_transforms(layers)
        return LayerMapping(layers, self._load_whitener)

    def _load_whitener(self, layer: int) -> Tensor:
        if (whitener := self._whiteners.get(layer)) is None:
            [(arrays, was_measured)] = self._load_moments([layer])
            whitener = arrays["whitener"]
            if was_measured:  # The cache can't be written.
                self._whiteners[layer] = whitener
        return to_float32(whitener, self.context.exact.device)

    def _load_moments(self, layers: Sequence[int]) -> Iterator[tuple[dict[str, Array], bool]]:
        """Each layer's arrays, and whether they had to be measured."""
        runner, encoder, corpus = self.context.fast, self.context.encoder, self.corpus
        keys: dict[int, Tensor] = {}
        gradients: dict[int, Tensor] = {}
        measured: set[int] = set()

        @torch.no_grad()
        def compute(layer: int) -> dict[str, Tensor]:
            # One pass serves as many of the remaining layers as memory allows.
            remaining = layers[layers.index(layer) :]
            if layer not in gradients:
                texts = [encoder.prefix_tokens + text for text in corpus.training_texts]
                gradients.update(moments.compute_gradient_moments(runner, texts, remaining))
                release_free_memory()
            if layer not in keys:
                group = remaining[: count_grams(runner, remaining)]
                keys.update(moments.compute_key_moments(runner, corpus.build_key_rows(encoder), group))
                release_free_memory()
            measured.add(layer)
            return vars(moments.compute_whiteners(keys.pop(layer), gradients.pop(layer)))

        for layer in layers:
            yield self.get_cached(f"whiteners {layer}", functools.partial(compute, layer)), layer in measured
