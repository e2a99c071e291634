"""The cold and warm paths to the logits of suffixes [burst, tokens] that follow one prefix [length]."""

import bisect
import copy
import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import Cache

from surgery.parity import shared_prefix
from surgery.parity.results import CacheSize, ParityRefused

FastPath = Callable[[Any, Tensor, Tensor], Tensor]
"""(model, prefix, suffixes) -> logits [burst, tokens, vocabulary]"""

BATCH_TOKENS = 2048  # In one pass: enough for full-speed products.
_MAX_CLONE_BYTES = 1 << 30

_drops_state: "WeakKeyDictionary[Any, bool]" = WeakKeyDictionary()


def run_cold_path(model: Any, prefix: Tensor, suffixes: Tensor) -> Tensor:
    """Run the prefix and each suffix as one row, with no cache."""
    rows, tokens = torch.cat([prefix.expand(len(suffixes), -1), suffixes], 1), suffixes.shape[1]
    batches = rows.split(max(1, BATCH_TOKENS // rows.shape[1]))
    outputs = (model(batch, use_cache=False, logits_to_keep=tokens) for batch in batches)
    return _concatenate([output.logits[:, -tokens:] for output in outputs])


def warm_path(model: Any, prefix: Tensor, suffixes: Tensor) -> Tensor:
    """Run the prefix once, and continue each suffix from a clone of its cache.

    Args:
        model: A transformers causal language model.
        prefix: Token ids [length].
        suffixes: Token ids [burst, tokens].

    Returns:
        The logits [burst, tokens, vocabulary].

    Raises:
        ParityRefused: The model keeps state outside its cache.
    """
    return Prefill(model, prefix).compute_logits(suffixes)


class Prefill:
    """A model's cache after a prefix. It is never changed: each continuation works on a clone."""

    @torch.no_grad()
    def __init__(self, model: Any, prefix: Tensor) -> None:
        self._model, self._length = model, len(prefix)
        self._cache: Any = getattr(model(prefix[None], use_cache=True, logits_to_keep=1), "cache", None)
        layers = self._cache.layers if isinstance(self._cache, Cache) else []
        self._kv_layers = [(layer, layer.keys.nbytes + layer.values.nbytes) for layer in layers if _has_keys(layer)]
        states = _list_states(layers, "conv_states") + _list_states(layers, "recurrent_states")
        recurrent_bytes = sum(state.nbytes for state in states)
        # A convolution over time has state, which RecurrentGemma keeps in its modules.
        has_convolution = any(isinstance(module, torch.nn.Conv1d) for module in model.get_decoder().modules())
        if not layers or (has_convolution and not recurrent_bytes):
            raise ParityRefused(f"{type(model).__name__} keeps state outside its cache, where it can't be cloned")
        self.size = CacheSize(self._length, sum(size for _, size in self._kv_layers), recurrent_bytes)

    @torch.no_grad()
    def compute_logits(self, suffixes: Tensor) -> Tensor:
        stepwise = self._needs_stepwise_decoding(suffixes[:1, :1])
        if not stepwise and min(suffixes.shape) > 1 and shared_prefix.can_share(self._model, self._cache):
            # If sharing fails, fall back to copies. An error with another cause is raised again there.
            with suppress(LookupError, RuntimeError, ValueError):
                return self._run_burst(suffixes, share=True)
        return self._run_burst(suffixes, stepwise=stepwise)

    def compute_crossover(self) -> int | None:
        """The shortest prefix whose keys and values take as many bytes as the recurrent state."""

        def count_kv_bytes(length: int) -> int:
            # A layer with a sliding window keeps one token less than the window.
            lengths = (min(length, getattr(layer, "sliding_window", length + 1) - 1) for layer, _ in self._kv_layers)
            return sum(
                n * size // layer.keys.shape[-2] for n, (layer, size) in zip(lengths, self._kv_layers, strict=True)
            )

        target = self.size.recurrent_bytes
        length = bisect.bisect_left(range(target), target, key=count_kv_bytes)
        return length if length < target else None

    def _run_burst(self, suffixes: Tensor, *, share: bool = False, stepwise: bool = False) -> Tensor:
        shared_bytes = sum(size for layer, size in self._kv_layers if share and shared_prefix.is_append_only(layer))
        copied_bytes = self.size.kv_bytes + self.size.recurrent_bytes - shared_bytes
        parts, token_count = [], suffixes.shape[1]
        for batch in suffixes.split(max(1, min(BATCH_TOKENS // token_count, _MAX_CLONE_BYTES // (copied_bytes + 1)))):
            cache, shared_layers = self._clone_cache(len(batch), share)
            with shared_prefix.share_layers(self._model, shared_layers) if share else nullcontext():
                steps = batch.split(1, 1) if stepwise else [batch]
                parts.append(
                    _concatenate([self._run_model(step, cache, offset) for offset, step in enumerate(steps)], dim=1)
                )
        return _concatenate(parts)

    def _clone_cache(self, rows: int, share: bool = False) -> tuple[Any, list[Any]]:
        """A cache for `rows` suffixes, and those of its layers that still hold the prefix's own keys and values."""
        indices = [i for i, layer in enumerate(self._cache.layers) if share and shared_prefix.is_append_only(layer)]
        # Appending never writes to the old keys, so the clone starts from them. Recurrent states change in place.
        memo = {id(tensor): tensor for layer, _ in self._kv_layers for tensor in (layer.keys, layer.values)}
        cache = copy.deepcopy(self._cache, memo)
        layers, zeros = [cache.layers[index] for index in indices], torch.zeros(rows, dtype=torch.long)
        originals = [(layer, layer.keys, layer.values) for layer in layers]
        for layer, keys, values in originals:
            layer.keys, layer.values = keys[:, :, :0], values[:, :, :0]
        cache.reorder_cache(zeros)  # Unlike `batch_repeat_interleave`, this reaches the recurrent state.
        for layer, keys, values in originals:
            layer.keys, layer.values = keys, values
        return cache, layers

    def _run_model(self, tokens: Tensor, cache: Any, offset: int = 0) -> Tensor:
        # Without `position_ids`, Bamba restarts its positions at 0.
        positions = self._length + offset + torch.arange(tokens.shape[1], device=tokens.device)
        takes_positions = "position_ids" in inspect.signature(self._model.forward).parameters
        options = {"position_ids": positions.expand(len(tokens), -1)} if takes_positions else {}
        logits: Tensor = self._model(tokens, cache=cache, use_cache=True, **options).logits
        return logits

    def _needs_stepwise_decoding(self, token: Tensor) -> bool:
        """Whether the model reads its recurrent state only when given one token at a time, as Mamba and Jamba do.

        With a state of NaN, finite logits show that it wasn't read, however little it matters with these weights.
        """
        if self._model not in _drops_state:
            if not _list_states(self._cache.layers, "recurrent_states"):
                return False
            cache, _ = self._clone_cache(1)
            for state in _list_states(cache.layers, "recurrent_states"):
                state.fill_(torch.nan)
            _drops_state[self._model] = bool(self._run_model(token.expand(1, 2), cache).isfinite().all())
        return _drops_state[self._model]


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.numel() > 0


def _list_states(layers: list[Any], name: str) -> list[Tensor]:
    return [state for layer in layers for state in getattr(layer, name, {}).values() if state is not None]


def _concatenate(parts: list[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
