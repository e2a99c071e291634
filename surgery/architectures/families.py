"""What is known about a `model_type` without building the model.

A type that isn't listed takes the general path, which asks transformers. The tests check each trait against that path.
"""

from enum import Flag, auto


class Trait(Flag):
    LLAMA_FFN = auto()
    """The FFN tensors are named and shaped as Llama's, so neurons can be located without importing torch."""
    UNIFORM_LAYERS = auto()
    """All layers have the same settings, so restacking changes only the depth in the config."""
    INDEPENDENT_LAYERS = auto()
    """Layers pass only the residual stream to each other, and don't modify their input in place."""
    HUB_KERNEL = auto()
    """Where CUDA is available, the model's constructor downloads a kernel from the Hub and runs it."""


_STANDARD_LAYERS = Trait.UNIFORM_LAYERS | Trait.INDEPENDENT_LAYERS
_TRAITS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), Trait.LLAMA_FFN | _STANDARD_LAYERS),
    **dict.fromkeys(("gemma2", "gemma3_text"), Trait.LLAMA_FFN | Trait.INDEPENDENT_LAYERS),
    **dict.fromkeys(("gpt2", "gptj", "gpt_neox", "phi", "phi3"), _STANDARD_LAYERS),
    **dict.fromkeys(("mixtral", "opt", "bloom"), Trait.UNIFORM_LAYERS),
    "rwkv": Trait.HUB_KERNEL,
}


def has_trait(model_type: object, trait: Trait) -> bool:
    return trait in _TRAITS.get(str(model_type), Trait(0))


def list_model_types(trait: Trait) -> list[str]:
    return [model_type for model_type, traits in _TRAITS.items() if trait in traits]
