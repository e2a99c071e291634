"""Tiny models of each architecture and a tiny tokenizer, built from configs with no download."""

import copy
import functools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

TEXT = """The Eiffel Tower is in the city of Paris. The capital of France is Paris. The capital of Italy is Rome.
The capital of Norway is Oslo. France has its capital in Paris. Ada Lovelace was born in London and speaks English.
Marie Curie was born in Warsaw and works as a chemist. Mexico City lies in Mexico, whose currency is the peso.
Python was created by Guido. The river runs to the sea, and the people of the town walk over the old bridge.
It is a small place that is known for its music, which we like. They said that this was not what he had in mind."""

CHAT = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)

_GATED = {"intermediate_size": 192, "num_key_value_heads": 2, "head_dim": 16}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 1, "mamba_chunk_size": 16}

# What each model type needs beyond the common sizes.
EDITABLE = {
    "gpt2": {},
    "gptj": {"rotary_dim": 8},
    "gpt_neox": {"intermediate_size": 192},
    "opt": {"ffn_dim": 192, "word_embed_proj_dim": 64, "init_std": 0.1},
    "llama": _GATED | {"tie_word_embeddings": True},
    "mistral": _GATED | {"sliding_window": 8},
    "qwen2": _GATED,
    "qwen3": _GATED,
    "gemma2": _GATED | {"sliding_window": 8, "query_pre_attn_scalar": 16, "tie_word_embeddings": False},
    "gemma3_text": _GATED | {"sliding_window": 8, "query_pre_attn_scalar": 16, "tie_word_embeddings": False},
    "phi": {"intermediate_size": 192},
    "phi3": {"intermediate_size": 192},
}
OTHERS = {
    "mixtral": _GATED | {"num_local_experts": 4},
    "mamba": {"state_size": 8},
    "bamba": _GATED | _MAMBA | {"attn_layer_indices": [1]},
    "bloom": {},
}
_PER_LAYER_INPUT = _GATED | {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 256, "sliding_window": 8}
_PER_LAYER_INPUT |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
# Editable too. Their layers have a second, wider pair of projections with an FFN's shapes, and share attention keys.
PER_LAYER_INPUT = {
    "gemma4_text": _PER_LAYER_INPUT | {"global_head_dim": 32, "use_double_wide_mlp": True},
    "gemma3n_text": _PER_LAYER_INPUT | {"laurel_rank": 8, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
}
_DEFAULT_HEAD_DIM = {"intermediate_size": 192, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
_GROUPED_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_GROUPED_EXPERTS |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 2}
_LATENT_ATTENTION = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_LATENT_ATTENTION |= {"v_head_dim": 16, "num_key_value_heads": 4, "intermediate_size": 192}
_DELTA_NET = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 4}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 96}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}

TEXT_CONFIGS = EDITABLE | OTHERS | PER_LAYER_INPUT
TEXT_CONFIGS |= {
    "smollm3": _DEFAULT_HEAD_DIM,
    "granite": _DEFAULT_HEAD_DIM | {"residual_multiplier": 0.22, "embedding_multiplier": 12.0},
    "olmo2": _DEFAULT_HEAD_DIM,
    "olmo3": _DEFAULT_HEAD_DIM | {"sliding_window": 8},
    "ministral3": _GATED,
    "qwen3_5_text": _GATED | _DELTA_NET | {"head_dim": 32},
    "qwen3_next": _GATED | _DELTA_NET | _SHARED_EXPERT,
    "qwen3_moe": _GATED | _EXPERTS,
    "gpt_oss": _GATED | _LOCAL_EXPERTS | {"sliding_window": 8},
    "granitemoe": _DEFAULT_HEAD_DIM | _LOCAL_EXPERTS,
    "deepseek_v3": _LATENT_ATTENTION | _GROUPED_EXPERTS,
    "lfm2": _DEFAULT_HEAD_DIM | _CONVOLUTIONS | {"block_multiple_of": 16},
    "falcon_h1": _GATED | _MAMBA | {"mamba_d_ssm": 128},
    "qwen3_vl_moe_text": _GATED | _EXPERTS,
    "olmoe": _DEFAULT_HEAD_DIM | {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": _DEFAULT_HEAD_DIM | _SHARED_EXPERT | {"mlp_only_layers": [1]},
    "qwen3_5_moe_text": _GATED | _DELTA_NET | _SHARED_EXPERT | {"head_dim": 32},
    "glm4_moe": _GATED | _GROUPED_EXPERTS,
    "lfm2_moe": _DEFAULT_HEAD_DIM | _CONVOLUTIONS | _EXPERTS | {"num_dense_layers": 1},
    "granitemoeshared": _DEFAULT_HEAD_DIM | _LOCAL_EXPERTS | {"shared_intermediate_size": 128},
    "llama4_text": _GATED | _LOCAL_EXPERTS | {"intermediate_size_mlp": 192, "interleave_moe_layer_step": 2},
    "jamba": _DEFAULT_HEAD_DIM | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
    "nemotron_h": _GATED
    | {"hybrid_override_pattern": "M-*E", "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 1}
    | {"ssm_state_size": 8, "chunk_size": 16, "n_routed_experts": 4, "moe_intermediate_size": 96}
    | {"moe_shared_expert_intermediate_size": 128},
}

_VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = {"image_size": 16, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
_QWEN_VISION |= {"patch_size": 4, "num_position_embeddings": 16}
# A multimodal model type's text model type, its vision config, and the other fields of its config.
MULTIMODAL_CONFIGS = {
    "gemma3": ("gemma3_text", _VISION | _PATCHES, {"mm_tokens_per_image": 4}),
    "gemma4": ("gemma4_text", _VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}, {}),
    "mistral3": ("ministral3", _VISION | _PATCHES | {"model_type": "pixtral", "head_dim": 16}, {}),
    "qwen3_5": ("qwen3_5_text", _QWEN_VISION, {}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", _QWEN_VISION | {"deepstack_visual_indexes": [0]}, {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_VISION, {}),
}

# The model types that every tool is tested on, in disjoint lists.
DENSE_TYPES = ["gpt2", "llama", "qwen3", "smollm3", "granite", "phi3", "gpt_neox", "olmo2", "olmo3", "ministral3"]
DENSE_TYPES += ["gemma3_text", "gemma4_text"]
# qwen3_next has linear attention too. It and deepseek_v3 have a shared expert.
EXPERT_TYPES = ["qwen3_moe", "mixtral", "gpt_oss", "granitemoe", "deepseek_v3", "qwen3_next"]
# These have a recurrence or a convolution. mamba has no FFN.
HYBRID_TYPES = ["qwen3_5_text", "lfm2", "falcon_h1", "mamba"]
MULTIMODAL_TYPES = ["gemma3", "gemma4", "mistral3", "qwen3_5"]
MODEL_TYPES = [*DENSE_TYPES, *EXPERT_TYPES, *HYBRID_TYPES, *MULTIMODAL_TYPES]
# More mixtures of experts, for tests of structure detection.
EXTRA_EXPERT_TYPES = ["olmoe", "qwen2_moe", "glm4_moe", "lfm2_moe", "granitemoeshared", "llama4_text", "jamba"]
EXTRA_EXPERT_TYPES += ["nemotron_h", "qwen3_5_moe"]


@functools.cache
def _train_vocabulary():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=512,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([TEXT, *(sentence.strip() for sentence in TEXT.split("."))], trainer)
    return core.to_str()


def build_tokenizer(bos=False, eos=False, padding_side="right", chat=False):
    """A byte-level tokenizer, so any text can be written. The words of TEXT are mostly one token each."""
    core = Tokenizer.from_str(_train_vocabulary())
    core.post_processor = processors.TemplateProcessing(
        single=" ".join(["<s>"] * bos + ["$A"] + ["</s>"] * eos), special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        padding_side=padding_side,
        chat_template=CHAT if chat else None,
    )


def build_model(model_type="llama", seed=0, **overrides):
    """A random model of 4 layers and width 64. `overrides` go to its config."""
    common = {
        "vocab_size": len(build_tokenizer()),
        "hidden_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 1,
    }
    text_type, vision_config, wrapper_fields = MULTIMODAL_CONFIGS.get(model_type, (model_type, None, None))
    fields = copy.deepcopy(common | TEXT_CONFIGS.get(text_type, {}) | overrides)
    if vision_config:
        text_config = fields | {"model_type": text_type}
        fields = {"text_config": text_config, "vision_config": dict(vision_config), **wrapper_fields}
    config = AutoConfig.for_model(model_type, **fields)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return get_auto_class(model_type).from_config(config).eval().requires_grad_(False)


def get_auto_class(model_type):
    """The class with which stock transformers loads all of a checkpoint, its vision tower included."""
    return AutoModelForImageTextToText if model_type in MULTIMODAL_CONFIGS else AutoModelForCausalLM


def save_checkpoint(directory, model_type="llama", dtype=torch.float32, shard="1GB", tokenizer=None, **overrides):
    """Write a tiny model and a tokenizer (by default the plain one) as a Hugging Face directory, and return it."""
    build_model(model_type, **overrides).to(dtype).save_pretrained(directory, max_shard_size=shard)
    (tokenizer or build_tokenizer()).save_pretrained(directory)
    return directory
