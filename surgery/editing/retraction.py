"""Whether retracted facts are gone, and what the anchor answered in their place."""

from collections.abc import Sequence
from itertools import compress

from surgery.data.facts import Fact
from surgery.data.tokenization import Question
from surgery.editing.examples.questions import find_mentions
from surgery.editing.examples.replies import generate_replies, has_sentence_end
from surgery.editing.gate.answers import check_answers, generate_chat_answers
from surgery.editing.statistics.baseline import Baseline

ANCHOR_TEXT_TOKENS, ANCHOR_REPLY_TOKENS = 2, 16


class Retraction:
    """The wordings of `facts` that must lose their target: all but those where the anchor or a kept fact gives it.

    Attributes:
        anchor_answers: The start of the anchor's greedy answer to each.
    """

    def __init__(self, baseline: Baseline, facts: Sequence[Fact], kept: Sequence[Fact]) -> None:
        self._context = context = baseline.context
        kept_pairs = {(phrase.text, fact.target) for fact in kept for phrase in fact.phrases} if facts else set()
        self._wordings = [
            (fact, phrase.text)
            for fact in facts
            for phrase in fact.phrases
            if (phrase.text, fact.target) not in kept_pairs
        ]
        prompts = [prompt for _, prompt in self._wordings]
        with context.override_weights(baseline.read_edited_matrices() if facts else {}):
            self._is_anchors = self._check_wordings()
            replies = generate_replies(context, context.exact, prompts, ANCHOR_TEXT_TOKENS, chat=False)
            if context.chat:
                texts = list(map(context.chat.render_prompt, prompts))
                replies += generate_replies(
                    context, context.exact, texts, ANCHOR_REPLY_TOKENS, has_sentence_end, chat=True
                )
        self.anchor_answers = [Question(reply.prompt, reply.tokens) for reply in replies]

    def find_retained(self) -> list[Fact]:
        """The facts that the model in the runners still gives."""
        is_retained = (now and not before for before, now in zip(self._is_anchors, self._check_wordings(), strict=True))
        return list(dict.fromkeys(fact for fact, _ in compress(2 * self._wordings, is_retained)))

    def _check_wordings(self) -> list[bool]:
        """Whether each wording gives its target as plain text, and then whether each does in chat."""
        context, pairs = self._context, [(prompt, fact.target) for fact, prompt in self._wordings]
        flags = check_answers(context, [context.encoder.encode_question(*pair) for pair in pairs])
        replies = generate_chat_answers(context, pairs, whole=False) if context.chat else []
        return flags + [
            bool(find_mentions(reply.text, target)) for reply, (_, target) in zip(replies, pairs, strict=False)
        ]
