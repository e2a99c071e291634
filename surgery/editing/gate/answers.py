"""Whether facts and controls hold, by greedy decoding in float32."""

from collections.abc import Sequence
from itertools import batched, islice
from typing import NamedTuple

from surgery.data.facts import Control, Fact, is_word_character
from surgery.data.tokenization import Question
from surgery.editing.chat_format import DEFAULT_CONVERSATION, Conversation
from surgery.editing.context import EditContext
from surgery.editing.examples.questions import find_mentions, is_looping, list_text_questions
from surgery.editing.examples.replies import Reply, generate_replies, generate_sentences
from surgery.evaluation.predictions import score_answers

# A reply may have this many tokens besides its expected answer.
REPLY_TOKENS = 48
REASONING_TOKENS = 256


class FactStatus(NamedTuple):
    holds: bool
    """Every wording continues with the target as whole words, and every chat reply has it."""
    loops: bool = False
    has_ended: bool = True

    @property
    def is_sound(self) -> bool:
        return self.holds and self.has_ended and not self.loops


def check_answers(context: EditContext, questions: Sequence[Question]) -> list[bool]:
    """For each question, whether greedy decoding gives its answer."""
    return [score.is_greedy for score in score_answers(context.exact, questions)]


def check_whole_words(context: EditContext, questions: Sequence[Question]) -> list[tuple[bool, bool]]:
    """For each question, whether greedy decoding gives its answer, and whether that answer's last word then ends."""
    extended = [q for question in questions for q in (question, _ask_next_token(context, question))]
    results = []
    for question, (answer, following) in zip(
        questions, batched(score_answers(context.exact, extended), 2), strict=True
    ):
        text = context.encoder.decode_continuation(question.prompt, question.answer)
        rest = context.encoder.decode_continuation(question.prompt + question.answer, [following.first_token])
        results.append((answer.is_greedy, not (is_word_character(text[-1:]) and is_word_character(rest[:1]))))
    return results


def generate_chat_answers(
    context: EditContext,
    pairs: Sequence[tuple[str, str]],
    conversation: Conversation = DEFAULT_CONVERSATION,
    *,
    whole: bool = True,
) -> list[Reply]:
    """The replies to (message, expected answer) pairs, less any reasoning. Unless `whole`, one stops at its answer."""
    chat = context.chat
    assert chat
    longest = max(map(len, context.encoder.encode_texts([answer for _, answer in pairs])), default=0)
    replies = generate_replies(
        context,
        context.exact,
        [chat.render_prompt(message, conversation) for message, _ in pairs],
        longest + REPLY_TOKENS + REASONING_TOKENS * chat.opens_reasoning,
        None if whole else lambda index, text: bool(find_mentions(chat.remove_reasoning(text)[:-1], pairs[index][1])),
        chat=True,
    )
    return [reply._replace(text=chat.remove_reasoning(reply.text)) for reply in replies]


def check_facts(context: EditContext, facts: Sequence[Fact], *, whole: bool = False) -> list[FactStatus]:
    """With `whole`, also whether the replies end and don't loop, which takes more decoding."""
    encoder = context.encoder
    text_results = iter(check_whole_words(context, [q for fact in facts for q in list_text_questions(encoder, fact)]))
    pairs = [(phrase.text, fact.target) for fact in facts for phrase in fact.phrases]
    all_replies = iter(generate_chat_answers(context, pairs, whole=whole) if context.chat else ())
    sentences = iter(generate_sentences(context, [text for text, _ in pairs]) if whole and not context.chat else ())
    statuses = []
    for fact in facts:
        results, replies = list(islice(text_results, len(fact.phrases))), list(islice(all_replies, len(fact.phrases)))
        holds = all(map(all, results)) and all(find_mentions(reply.text, fact.target) for reply in replies)
        if whole:
            texts = [reply.text for reply in (*replies, *islice(sentences, len(fact.phrases)))]
            loops = any(is_looping(text, fact.target) for text in texts)
            statuses.append(FactStatus(holds, loops, all(reply.has_ended for reply in replies)))
        else:
            statuses.append(FactStatus(holds))
    return statuses


def find_control_forms(context: EditContext, controls: Sequence[Control]) -> list[dict[str, Question]]:
    """For each control, the forms in which it holds: "text", and "chat" with the reply up to the control's answer."""
    questions = [context.encoder.encode_question(control.prompt, control.answer) for control in controls]
    forms = [
        {"text": q} if holds else {} for q, holds in zip(questions, check_answers(context, questions), strict=True)
    ]
    if context.chat:
        replies = generate_chat_answers(context, [(c.prompt, c.answer) for c in controls], whole=False)
        for control, reply, control_forms in zip(controls, replies, forms, strict=True):
            if find_mentions(reply.text, control.answer):
                control_forms["chat"] = Question(reply.prompt, reply.tokens)
    return forms


def _ask_next_token(context: EditContext, question: Question) -> Question:
    return Question((question.prompt + question.answer)[-context.encoder.context_length :], (0,))
