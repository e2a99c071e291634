"""Let a batch of suffixes attend to one copy of a prefix's keys and values.

transformers would copy them for each suffix: 4.7 GB for 50 suffixes after 2,048 tokens of SmolLM2-135M. Here a cache
layer returns the suffixes' keys alone, tagged with the prefix's, and a registered attention function joins the two.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_IMPLEMENTATION = "weightledger_shared_prefix"
_GROUP_TOKENS = 256  # In one attention call. More fill the kernel better, but waste more work on masked keys.


class UnshareableCache(RuntimeError):
    """The model does something else with its cached keys than pass them to attention."""


def can_share(model: Any, cache: Any) -> bool:
    return model.config._attn_implementation == "sdpa" and any(map(is_append_only, cache.layers))


def is_append_only(layer: Any) -> bool:
    """Whether a cache layer just appends keys and values. One with a sliding window is small, and is copied."""
    return getattr(type(layer), "update", None) is DynamicLayer.update and layer.keys is not None


@contextmanager
def share_layers(model: Any, layers: list[Any]) -> Iterator[None]:
    """For one pass of the model, in which these cache layers, each of one row, serve every row of the batch."""
    unread: set[int] = set()

    def update(layer: Any, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        unread.add(id(layer))
        vars(key)["prefix"] = layer, value, unread
        return key, value

    for layer in layers:
        layer.update = partial(update, layer)
    config = model.get_decoder().config
    previous, config._attn_implementation = config._attn_implementation, _IMPLEMENTATION
    try:
        yield
    finally:
        config._attn_implementation = previous
        for layer in layers:
            del layer.update
    if unread:
        raise UnshareableCache


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """`query` is [suffixes, heads, tokens, size], and `mask` is the model's own, over the prefix and one suffix."""
    if "prefix" not in vars(key):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    layer, tagged_value, unread = vars(key)["prefix"]
    length, tokens = layer.keys.shape[2], query.shape[2]
    has_extra_terms = any(options.get(name) is not None for name in ("softcap", "position_bias"))
    if has_extra_terms or value is not tagged_value or mask is None or mask.dtype != torch.bool or mask.shape[1] != 1:
        raise UnshareableCache
    unread.discard(id(layer))

    # A group of suffixes is concatenated after the prefix, with a block-diagonal mask between them.
    group = min(len(query), max(1, min(_GROUP_TOKENS, length // 4) // tokens))
    prefix_mask, suffix_mask = mask[0, 0, :, :length], mask[0, 0, :, length:]
    visible = torch.cat([prefix_mask.repeat(group, 1), torch.block_diag(*[suffix_mask] * group)], 1)
    bias = torch.zeros_like(visible, dtype=query.dtype).masked_fill_(~visible, -torch.inf)
    parts = []
    for rows in zip(query.split(group), key.split(group), value.split(group), strict=True):
        q, k, v = (tensor.transpose(0, 1).flatten(1, 2)[None] for tensor in rows)
        k, v = torch.cat([layer.keys, k], 2), torch.cat([layer.values, v], 2)
        output = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, bias[: q.shape[2], : k.shape[2]], scale=options.get("scaling"), enable_gqa=True
        )
        parts.append(output[0].transpose(0, 1))
    return torch.cat(parts).unflatten(0, (-1, tokens)), None


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
