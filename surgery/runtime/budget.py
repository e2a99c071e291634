"""How much memory the work on a model may take beyond its weights, and the batch sizes that follow.

The budget depends only on the model and the kind of device, never on the memory that is free, so batches and the
results' last bits are the same on every run.
"""

import ctypes
from dataclasses import dataclass
from typing import Self

from torch import nn

from surgery.architectures.adapter import ArchitectureAdapter
from surgery.runtime.numerics.kernels import prefers_int8
from surgery.runtime.tensors import get_stored

WEIGHT_SHARE = 0.3
# On a CPU, Python, torch and transformers take about 1 GB more.
CPU_BYTES, GPU_BYTES = 450_000_000, 2_000_000_000
# The most that each use takes. They don't add up to 1, since no step has all of them at once.
_PASS_SHARE, _CACHE_SHARE, _GRADIENT_SHARE, _GRAM_SHARE = 0.3, 0.6, 0.5, 0.48
_MIN_TOKENS = 128
# What packed copies of the weights must leave of the budget.
_MIN_FREE_BYTES = 200_000_000


@dataclass(frozen=True)
class MemoryBudget:
    """All sizes are in bytes."""

    total: int
    layer_size: int
    """For one token: the float32 activations that exist at once in the widest layer."""
    logits_size: int
    """For one token: its logits, and the temporaries of a softmax."""
    cache_size: int
    """For one token: the attention keys and values of all layers."""

    @classmethod
    def for_model(cls, adapter: ArchitectureAdapter) -> Self:
        model, hidden_size, config = adapter.model, adapter.hidden_size, vars(adapter.config)
        total = _get_weight_allowance(model)
        if model.device.type == "cpu":  # An edit's search may have packed copies.
            total += CPU_BYTES - get_packed_size(model, 1 if prefers_int8(model.device) else 2)
        else:
            total += GPU_BYTES
        # A token's routed experts are together about as wide as a dense FFN, and each has a copy of the input.
        width = max(layer.ffn.width if layer.ffn and not layer.experts else 8 * hidden_size for layer in adapter.layers)
        head_count = config.get("num_attention_heads") or 1
        head_size = config.get("head_dim") or hidden_size // head_count
        key_size = (config.get("num_key_value_heads") or head_count) * head_size
        return cls(
            total=total,
            layer_size=4 * (5 * width + 10 * hidden_size),
            logits_size=4 * 2 * adapter.config.vocab_size,
            cache_size=4 * 2 * key_size * len(adapter.layers),
        )

    def limit_pass_tokens(self, token_count: int, *, has_logits: bool = False) -> int:
        """At most `token_count`, for a pass without gradients. With `has_logits`, most of its tokens get logits."""
        token_size = max(self.layer_size, self.logits_size if has_logits else 0)
        return min(token_count, max(_MIN_TOKENS, int(_PASS_SHARE * self.total) // token_size))

    def limit_cached_tokens(self, token_count: int) -> int:
        """At most `token_count`, for the attention cache of a batch of generated texts."""
        return min(token_count, max(_MIN_TOKENS, int(_CACHE_SHARE * self.total) // self.cache_size))

    def count_grams(self, value_count: int) -> int:
        """How many float32 Gram matrices of `value_count` values one pass may accumulate."""
        return max(1, int(_GRAM_SHARE * self.total) // (4 * value_count))

    @property
    def gradient_size(self) -> int:
        """What the passes in progress may together save for their backward passes."""
        return int(_GRADIENT_SHARE * self.total)


def get_packed_size(model: nn.Module, item_size: int) -> int:
    """The bytes of packed copies of the matrices for both passes, or 0 if the budget has no room for them."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    size = 2 * item_size * sum(parameter.numel() for parameter in model.parameters() if id(parameter) not in tables)
    return size if size <= _get_weight_allowance(model) + CPU_BYTES - _MIN_FREE_BYTES else 0


def _get_weight_allowance(model: nn.Module) -> int:
    weights = map(get_stored, model.parameters())
    return int(WEIGHT_SHARE * sum(weight.numel() * weight.element_size() for weight in weights))


def release_free_memory() -> None:
    """Return freed pages to the system. glibc keeps them for the thread and the sizes that last used them."""
    if trim := getattr(ctypes.pythonapi, "malloc_trim", None):
        trim(0)
