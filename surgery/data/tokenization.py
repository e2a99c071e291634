"""Prompts and answers as tokens, independent of the special tokens and padding that a tokenizer adds by default."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

from ledger import UsageError
from surgery.data.facts import Phrase, format_continuation

Tokens = tuple[int, ...]
Messages = Sequence[Mapping[str, Any]]
"""A conversation, as `apply_chat_template` takes it: dicts with `role` and `content`."""


class Question(NamedTuple):
    prompt: Tokens
    answer: Tokens

    @property
    def input_tokens(self) -> Tokens:
        """What the model reads in order to predict every token of the answer."""
        return self.prompt + self.answer[:-1]


class TextEncoder:
    """A tokenizer, with the rules by which prompts, answers and chats are encoded.

    Attributes:
        prefix_tokens: What the tokenizer puts before a text, such as BOS. What it puts after one is never used.
    """

    def __init__(self, tokenizer: Any, context_length: int = 1 << 20) -> None:
        self.tokenizer, self.context_length = tokenizer, context_length
        self.special_tokens: frozenset[int] = frozenset(tokenizer.all_special_ids)
        self.has_chat_template = bool(tokenizer.chat_template)
        with_special, without_special = tokenizer("a").input_ids, self.encode_texts(["a"])[0]
        self.prefix_tokens: Tokens = tuple(with_special[: with_special.index(without_special[0])])

    def encode_texts(self, texts: Sequence[str]) -> list[Tokens]:
        """Each text's tokens, with no special tokens added."""
        if not texts:
            return []
        return [tuple(ids) for ids in self.tokenizer(list(texts), add_special_tokens=False, verbose=False).input_ids]

    def decode_continuation(self, prompt: Sequence[int], continuation: Sequence[int]) -> str:
        """The text that `continuation` adds to `prompt`. Decoded alone, it could lose its leading space."""
        context = list(prompt[-4:])
        before, after = self.tokenizer.decode([context, [*context, *continuation]], skip_special_tokens=True)
        common_length = next((i for i, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), len(before))
        return str(after[common_length:])

    def encode_prompt(self, prompt: str | Messages, chat: bool = False) -> Tokens:
        """A plain text after `prefix_tokens`. With `chat`, or for messages, the rendered chat template."""
        if chat or not isinstance(prompt, str):
            return self.encode_texts([self.render_chat(prompt)])[0]
        return self.prefix_tokens + self.encode_texts([prompt])[0]

    def locate_subjects(self, phrases: Sequence[Phrase], chat: bool = False) -> list[tuple[Tokens, int]]:
        """Each phrase's tokens, and the index of its subject's last one. With `chat`, they are already rendered."""
        if not phrases:
            return []
        prefix = () if chat else self.prefix_tokens
        texts = [phrase.text for phrase in phrases]
        batch = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in batch:
            raise UsageError(f"{type(self.tokenizer).__name__} gives no character offsets: use a tokenizer.json")
        return [
            (prefix + tuple(ids), len(prefix) + max(i for i, (start, _) in enumerate(offsets) if start < phrase.end))
            for phrase, ids, offsets in zip(phrases, batch.input_ids, batch.offset_mapping, strict=True)
        ]

    def encode_answer(self, prompt: str, ending: str) -> Tokens:
        """The tokens that `ending` adds to `prompt`."""
        # Encoded separately, an answer may be given a word boundary that it doesn't have in running text.
        prompt_tokens, joined, separate = self.encode_texts([prompt, prompt + ending, ending])
        return joined[len(prompt_tokens) :] if joined[: len(prompt_tokens)] == prompt_tokens else separate

    def encode_question(self, prompt: str, answer: str) -> Question:
        """`answer` as it follows `prompt` in plain text."""
        question = Question(self.encode_prompt(prompt), self.encode_answer(prompt, format_continuation(prompt, answer)))
        if not question.answer or self.special_tokens.intersection(question.answer):
            raise UsageError(f"{answer!r} can't be an answer: it holds a special or unknown token")
        if (length := len(question.input_tokens)) > self.context_length:
            raise UsageError(f"{prompt[:40]!r}... takes {length:,} tokens, and the model reads {self.context_length:,}")
        return question

    def render_chat(self, prompt: str | Messages, **overrides: Any) -> str:
        """A user's message, or a conversation, in the chat template up to where the reply starts."""
        if not self.has_chat_template:
            raise UsageError("this model has no chat template")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False} | overrides
        try:
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except (TemplateError, TypeError) as error:
            raise UsageError(f"the chat template rejects these messages: {error}") from None
