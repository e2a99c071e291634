"""A stored tensor's role, from its name alone. Moving tensors needs no more, and so doesn't import torch."""

import re
from typing import Literal, NamedTuple

HEAD_NAMES = ("lm_head.weight", "embed_out.weight")

_MULTIMODAL = r".*(?:vision|visual|audio|multi_modal)"
_NOT_MULTIMODAL = rf"(?!{_MULTIMODAL})"
_EMBEDDING = re.compile(rf"{_NOT_MULTIMODAL}(?:.*\.)?(?:embed_tokens|wte|embed_in|(?:\w+_)?embeddings)\.weight")
_POSITION_EMBEDDING = re.compile(r".*(?:position|token_type)")
_HEAD = re.compile(r"(?:.*\.)?(?:lm_head|embed_out)\.(?:weight|bias)")
_LAYER_TENSOR = re.compile(rf"{_NOT_MULTIMODAL}(.*?)\.(\d+)\.(.+)")
_COMPONENTS = {
    "ffn": re.compile(r"(?:mlp|feed_forward|ffn|block_sparse_moe|shared_mlp|fc1|fc2)\..+"),
    "attention": re.compile(r"(?:self_attn|attn|attention|self_attention)\..+"),
    "layer": re.compile(r".+"),
}
_PER_LAYER_AXES = {"embed_tokens_per_layer.weight": 1, "per_layer_model_projection.weight": 0}
_LEGACY_BUFFER = re.compile(r".*\.(?:(?:attn|attention)\.(?:bias|masked_bias|causal_mask)|rotary_emb\.inv_freq)")


class LayerTensorName(NamedTuple):
    """`model.layers.3.mlp.up_proj.weight` as ("model.layers", 3, "mlp.up_proj.weight")."""

    stack_path: str
    layer: int
    suffix: str


def parse_layer_tensor_name(name: str) -> LayerTensorName | None:
    """None for a tensor outside the language model's numbered layers."""
    match = _LAYER_TENSOR.fullmatch(name)
    return LayerTensorName(match[1], int(match[2]), match[3]) if match else None


def is_in_component(component: str, suffix: str) -> bool:
    """Whether the tensor named `suffix` within its layer belongs to the `ffn`, the `attention` or the `layer`."""
    return bool(_COMPONENTS[component].fullmatch(suffix))


def is_legacy_buffer(name: str) -> bool:
    """Whether this is a buffer that older releases of transformers saved and that no loader reads."""
    return bool(_LEGACY_BUFFER.fullmatch(name))


def is_multimodal_tensor(name: str) -> bool:
    """Whether this belongs to a vision or audio tower, or to its projector."""
    return bool(re.match(_MULTIMODAL, name))


def get_per_layer_axis(name: str) -> int | None:
    """The axis with a block for each layer, for the tables from which Gemma 3n and 4 compute each layer's input."""
    return _PER_LAYER_AXES.get(".".join(name.split(".")[-2:]))


def is_head_tensor(name: str) -> bool:
    return bool(_HEAD.fullmatch(name))


def get_vocabulary_role(name: str) -> Literal["embedding", "head", "head bias"] | None:
    """The role of a tensor that is indexed by token, or None for any other tensor."""
    if is_head_tensor(name):
        return "head" if name.endswith("weight") else "head bias"
    return "embedding" if _EMBEDDING.fullmatch(name) and not _POSITION_EMBEDDING.match(name) else None
