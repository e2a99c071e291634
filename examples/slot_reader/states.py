"""Each word's state in the frozen trunk: computed once, sealed in the trunk's ledger, and then read from that cache."""

import hashlib
import json

import torch
from task import Prompt
from torch.nn.utils.rnn import pad_sequence

import surgery


def build_examples(trunk: surgery.Trunk, prompts: list[Prompt]) -> dict[str, torch.Tensor]:
    """`states` [prompts, words, hidden + 1], `mask` [prompts, words], true at real words, and `pointers` [prompts, 4].

    A state's last channel is 1 within the cued fact. Only the positive control reads it.
    """
    tokenizer = trunk.tracked_model.tokenizer
    texts = [" " + " ".join(prompt.words) for prompt in prompts]
    encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
    # The first position is an attention sink with a very large norm, so it holds no word.
    rows = [[tokenizer.eos_token_id, *ids] for ids in encoded.input_ids]
    last_tokens = [
        _find_last_tokens(text, offsets) for text, offsets in zip(texts, encoded.offset_mapping, strict=True)
    ]

    def compute_states():
        words = [states[indices] for states, indices in zip(trunk.states(rows), last_tokens, strict=True)]
        return {"states": pad_sequence(words, batch_first=True)}, {}

    key = "slot reader " + hashlib.sha256(json.dumps([rows, last_tokens]).encode()).hexdigest()
    states = torch.tensor(trunk.tracked_model.ledger.cached(key, trunk.fingerprint, compute_states).arrays["states"])
    lengths = torch.tensor([len(prompt.words) for prompt in prompts])
    pointers = torch.tensor([prompt.pointers for prompt in prompts])
    positions = torch.arange(states.shape[1])
    is_cued = (positions >= pointers.amin(1, keepdim=True)) & (positions <= pointers.amax(1, keepdim=True))
    states = torch.cat([states, is_cued[..., None]], -1)
    return {"states": states, "mask": positions < lengths[:, None], "pointers": pointers}


def _find_last_tokens(text: str, offsets: list[tuple[int, int]]) -> list[int]:
    """The index of each word's last token, counting the prepended token."""
    return [index for index, (_, end) in enumerate(offsets, 1) if text[end : end + 1] in ("", " ")]
