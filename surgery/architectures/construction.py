"""Read a checkpoint's config so that building its model downloads no code."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from ledger import StrPath, UsageError
from surgery.architectures.config import is_quantized
from surgery.architectures.families import Trait, has_trait
from surgery.errors import Unsupported

# Any other value, even `flash_attention_2`, may resolve to a kernel on the Hub.
_LOCAL_IMPLEMENTATIONS = {
    "_attn_implementation": ("eager", "sdpa"),
    "_experts_implementation": ("eager", "batched_mm", "grouped_mm"),
}


def load_config(directory: StrPath) -> Any:
    """The transformers config in `directory`, with implementations that aren't part of torch reset to the default.

    Raises:
        Unsupported: The checkpoint is quantised, or its model downloads a kernel whatever the config says.
    """
    config = AutoConfig.from_pretrained(directory, trust_remote_code=False, local_files_only=True)
    if is_quantized(config.to_dict()):
        raise Unsupported("config.json describes a quantised checkpoint: use one in float32, float16 or bfloat16")
    sections = [config]
    for section in sections:
        if has_trait(section.model_type, Trait.HUB_KERNEL) and torch.cuda.is_available():
            raise Unsupported(f"{section.model_type} downloads a CUDA kernel from the Hub: set CUDA_VISIBLE_DEVICES=''")
        for attribute, allowed in _LOCAL_IMPLEMENTATIONS.items():
            if getattr(section, attribute) not in (None, *allowed):
                setattr(section, attribute, None)
        sections += [nested for key in section.sub_configs if (nested := getattr(section, key, None)) is not None]
    return config


def get_auto_class(config: Any) -> Any:
    """The auto class that builds the language model of `config`. Mistral 3 and LLaVA exist only with their towers."""
    needs_wrapper = type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    if needs_wrapper and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def build_meta_model(config_json: bytes) -> Any:
    """The model that a `config.json` describes, on the meta device. Raises `UsageError` if there is none."""
    try:
        # Only the file loader decodes what transformers writes for values that JSON lacks, such as infinity.
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "config.json").write_bytes(config_json)
            config = load_config(directory)
        with torch.device("meta"):
            return get_auto_class(config).from_config(config, trust_remote_code=False)
    except (OSError, StrictDataclassError, TypeError, ValueError) as error:
        cause = str(error).splitlines()[0][:200]
        raise UsageError(f"config.json doesn't describe a causal language model of transformers: {cause}") from error
