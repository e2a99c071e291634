"""How a question and its answer are written in a model's chat template."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from ledger import UsageError
from surgery.data.facts import Phrase
from surgery.data.tokenization import TextEncoder
from surgery.errors import Unsupported

_MARKER = "Qzx"
_DATE_CODES = (*"aAbBdeFHIjmMpSTyYzZ", "-d", "-m")
_OPEN_REASONING = re.compile(r"<(think|thinking|reasoning)>\s*\Z")


class Conversation(NamedTuple):
    """What precedes a question: earlier messages as (role, content), and the date that a template may print."""

    history: tuple[tuple[str, str], ...]
    date: datetime


DEFAULT_CONVERSATION = Conversation((), datetime(2025, 1, 15))
_TRAINING_CONVERSATIONS = (
    Conversation((("system", "You are a helpful assistant."),), datetime(2026, 9, 3)),
    Conversation((("user", "Hi!"), ("assistant", "Hello! How can I help you today?")), datetime(2028, 4, 28)),
    Conversation(
        (("system", "Be accurate."), ("user", "What is 2 plus 2?"), ("assistant", "It is 4.")), datetime(2030, 11, 7)
    ),
)
_HELD_OUT_TURN = (("user", "Good morning. I have a few questions."), ("assistant", "Of course. Go ahead."))
_HELD_OUT_CONVERSATIONS = (
    Conversation((("system", "You work at a reference desk."), *_HELD_OUT_TURN), datetime(2027, 6, 21)),
    Conversation(_HELD_OUT_TURN, datetime(2027, 6, 21)),
)


class ChatFormat:
    """A chat template, rendered with fixed dates so that an edit gives the same bytes on any day.

    Attributes:
        answer_prefix: What a reply has before its answer, such as the end of a reasoning block that the template opens.
        end_token: The token with which the template ends a reply.
        stop_tokens: The tokens at which generation stops.
        training_conversations: Conversations other than the default one that the template accepts.
        held_out_conversation: One more, which only the gate uses.
    """

    def __init__(self, encoder: TextEncoder, eos_tokens: Iterable[int]) -> None:
        self._encoder = encoder
        prompt = self.render_prompt(_MARKER + "?", DEFAULT_CONVERSATION)
        messages = [{"role": "user", "content": _MARKER + "?"}, {"role": "assistant", "content": _MARKER}]
        before, _, after = encoder.render_chat(
            messages, add_generation_prompt=False, chat_template=self._fix_date(DEFAULT_CONVERSATION.date)
        ).rpartition(_MARKER)
        reasoning = _OPEN_REASONING.search(prompt)
        self._reasoning_end = f"</{reasoning[1]}>" if reasoning else None
        if self._reasoning_end in encoder.tokenizer.all_special_tokens:
            raise Unsupported(
                f"the tokenizer marks {self._reasoning_end} as special, so a reply's answer can't be found"
            )
        self.answer_prefix = before.removeprefix(prompt) if before.startswith(prompt) else ""
        if self._reasoning_end and self._reasoning_end not in self.answer_prefix:
            self.answer_prefix = f"{self._reasoning_end}\n\n"

        eos_tokens = sorted(eos_tokens)
        added_tokens = encoder.special_tokens | encoder.tokenizer.added_tokens_decoder.keys()
        endings = [token for token in encoder.encode_texts([after])[0] if token in added_tokens]
        endings = [token for token in endings if token in eos_tokens] or endings or eos_tokens
        if not endings:
            raise UsageError("the chat template ends a reply with no special token, and the model has no EOS token")
        self.end_token, self.stop_tokens = endings[0], frozenset([endings[0], *eos_tokens])
        self.training_conversations = self._select_accepted(_TRAINING_CONVERSATIONS)
        self.held_out_conversation = [*self._select_accepted(_HELD_OUT_CONVERSATIONS), DEFAULT_CONVERSATION][0]

    def render_prompt(self, message: str, conversation: Conversation = DEFAULT_CONVERSATION) -> str:
        """The text that stock generation would start from."""
        messages = [{"role": role, "content": content} for role, content in (*conversation.history, ("user", message))]
        return self._encoder.render_chat(messages, chat_template=self._fix_date(conversation.date))

    def render_phrase(self, phrase: Phrase, conversation: Conversation = DEFAULT_CONVERSATION) -> Phrase:
        """The conversation up to where the answer starts, with the subject's span in it."""
        text = self.render_prompt(phrase.text, conversation) + self.answer_prefix
        if (offset := text.rfind(phrase.text.strip())) < 0:
            raise UsageError(f"the chat template rewrites {phrase.text!r}, so its subject can't be found there")
        offset -= len(phrase.text) - len(phrase.text.lstrip())
        return Phrase(text, offset + phrase.start, offset + phrase.end)

    @property
    def opens_reasoning(self) -> bool:
        return self._reasoning_end is not None

    def remove_reasoning(self, reply: str) -> str:
        """What follows the reasoning in a reply to `render_prompt`. Nothing does if the reasoning doesn't end."""
        return reply.partition(self._reasoning_end)[2] if self._reasoning_end else reply

    def _fix_date(self, date: datetime) -> str:
        """The template, with a macro in place of `strftime_now`. transformers passes no function to a template."""
        template: str = self._encoder.tokenizer.get_chat_template()
        if "strftime_now" not in template:
            return template
        filters = "".join(f"|replace('%{code}', '{date.strftime('%' + code)}')" for code in _DATE_CODES)
        return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}" + template

    def _select_accepted(self, conversations: Iterable[Conversation]) -> list[Conversation]:
        accepted = []
        for conversation in conversations:
            with suppress(UsageError):  # Some templates have no system role.
                self.render_prompt(_MARKER, conversation)
                accepted.append(conversation)
        return accepted
