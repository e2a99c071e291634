"""Greedy replies to many prompts, through the chat template or as plain text."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from surgery.data.tokenization import Tokens
from surgery.editing.context import EditContext
from surgery.editing.examples.questions import SENTENCE_END
from surgery.runtime.runner import ModelRunner
from surgery.runtime.sampling import GREEDY, Sampler, generate_tokens

SENTENCE_TOKENS = 32


class Reply(NamedTuple):
    prompt: Tokens
    tokens: Tokens
    text: str
    has_ended: bool
    """Whether the model ended the reply, rather than a limit."""


def has_sentence_end(index: int, text: str) -> bool:
    return SENTENCE_END.search(text.lstrip()) is not None


def generate_replies(
    context: EditContext,
    runner: ModelRunner,
    texts: Sequence[str],
    max_tokens: int,
    is_complete: Callable[[int, str], bool] | None = None,
    *,
    chat: bool,
    sampler: Sampler = GREEDY,
) -> list[Reply]:
    """Continue each text, until `is_complete(index, reply so far)`. With `chat`, they are rendered conversations."""
    encoder = context.encoder
    stop_tokens = context.chat.stop_tokens if context.chat else {encoder.tokenizer.eos_token_id}
    prefix = () if chat else encoder.prefix_tokens
    prompts = [(prefix + tokens)[1 - encoder.context_length :] for tokens in encoder.encode_texts(texts)]

    def is_finished(index: int, tokens: Sequence[int]) -> bool:
        if tokens[-1] in stop_tokens:
            return True
        return is_complete is not None and is_complete(index, encoder.decode_continuation(prompts[index], tokens))

    return [
        Reply(prompt, tokens, encoder.decode_continuation(prompt, tokens), tokens[-1] in stop_tokens)
        for prompt, tokens in zip(
            prompts, generate_tokens(runner, prompts, max_tokens, is_finished, sampler), strict=True
        )
    ]


def generate_sentences(context: EditContext, texts: Sequence[str]) -> list[Reply]:
    """Continue each plain text to the end of its sentence, in float32."""

    def cut_sentence(text: str) -> str:
        match = SENTENCE_END.search(text, len(text) - len(text.lstrip()))
        return text[: match.end()] if match else text

    replies = generate_replies(
        context,
        context.exact,
        texts,
        SENTENCE_TOKENS,
        has_sentence_end,
        chat=False,
    )
    return [reply._replace(text=cut_sentence(reply.text)) for reply in replies]
