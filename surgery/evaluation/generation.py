"""Greedy decoding with the model's own `generate`."""

from collections.abc import Mapping
from typing import Any

import torch

from ledger import UsageError
from surgery.data.tokenization import Messages, TextEncoder
from surgery.runtime.modes import use_mode


def generate_text(model: Any, encoder: TextEncoder, prompt: str | Messages, max_tokens: int, chat: bool) -> str:
    """The greedy continuation of a text, or the reply to a conversation."""
    _require_valid_prompt(prompt)
    if max_tokens < 1:
        raise UsageError(f"tokens must be at least 1, not {max_tokens}")
    input_ids = torch.tensor([encoder.encode_prompt(prompt, chat)], device=model.device)
    if (free_length := encoder.context_length - input_ids.shape[1]) < 1:
        raise UsageError(
            f"the prompt takes {input_ids.shape[1]:,} tokens, and the model reads {encoder.context_length:,}"
        )
    with use_mode(model, training=False):
        output_ids = model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=min(max_tokens, free_length),
            pad_token_id=encoder.tokenizer.eos_token_id,
            # These override the checkpoint's generation_config.json.
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
        )
    return encoder.decode_continuation(input_ids[0].tolist(), output_ids[0, input_ids.shape[1] :].tolist())


def _require_valid_prompt(prompt: object) -> None:
    if isinstance(prompt, str):
        is_valid = bool(prompt.strip())
    else:
        messages = prompt if isinstance(prompt, list | tuple) else ()
        is_valid = bool(messages) and all(isinstance(m, Mapping) and m.keys() >= {"role", "content"} for m in messages)
    if not is_valid:
        raise UsageError(
            f"prompt must be a non-empty text, or a list of dicts with `role` and `content`, not {prompt!r:.60}"
        )
