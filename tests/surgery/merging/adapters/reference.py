"""PEFT as the reference: it writes the adapters, and loads and merges them."""

import warnings

import peft
import torch
import transformers

_GATED = {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
_EXPERTS = _GATED | {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "tied": ("llama", {}),
    "untied": ("llama", {"tie_word_embeddings": False}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "gpt2": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {}),
    "mixtral": ("mixtral", {}),
    "qwen3_moe": ("qwen3_moe", _GATED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "granitemoe": ("granitemoe", _EXPERTS),
    "gpt_oss": ("gpt_oss", _EXPERTS | {"intermediate_size": 64}),
    "gemma3": ("gemma3", {"tie_word_embeddings": True}),
    "mamba": ("mamba", {}),
}
TOKENS = torch.arange(2, 26).view(2, 12)


def load_model(directory, vocabulary_size=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    if vocabulary_size:
        model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
    return model


def save_adapter(checkpoint, output_directory, vocabulary_size=None, **options):
    """Write an adapter in which every trainable value has moved."""
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore", category=UserWarning), torch.no_grad():
        torch.manual_seed(0)
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]} | options)
        model = peft.get_peft_model(load_model(checkpoint, vocabulary_size), config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(output_directory)
    return output_directory


def load_with_peft(checkpoint, adapter, vocabulary_size=None):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        warnings.filterwarnings("error", "Found missing adapter keys")
        return peft.PeftModel.from_pretrained(load_model(checkpoint, vocabulary_size), adapter)


def merge_with_peft(checkpoint, adapter, vocabulary_size=None):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return load_with_peft(checkpoint, adapter, vocabulary_size).merge_and_unload()


def compute_logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS, use_cache=False).logits


def assert_same_weights(model, expected, tolerance=2e-7):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance)
