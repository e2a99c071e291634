"""A fact's own prompts as tokens, and tests on the text of a reply."""

import re
from collections import Counter

from surgery.data.facts import PLACEHOLDER, Fact, Phrase, is_word_character
from surgery.data.tokenization import Question, TextEncoder

SENTENCE_END = re.compile("[.!?](?=\\s)|[\n\u3002\uff01\uff1f]")
TERMINATORS = ".!?\u3002\uff01\uff1f"


def list_text_questions(encoder: TextEncoder, fact: Fact) -> list[Question]:
    """Each wording as plain text, which the target must continue."""
    return [encoder.encode_question(phrase.text, fact.target) for phrase in fact.phrases]


def build_loop_question(encoder: TextEncoder, fact: Fact) -> Question:
    """The fact, answered, and then its target twice more."""
    question, target = (encoder.encode_question(prompt, fact.target) for prompt in (fact.prompt, fact.target))
    repeated = (2 * target.answer)[: encoder.context_length // 2]
    return Question((question.prompt + question.answer)[len(repeated) - encoder.context_length :], repeated)


def end_sentence(text: str) -> str:
    """`text` with a full stop, unless it has one."""
    is_unspaced = text[-1].isalnum() and not is_word_character(text[-1])
    return text if text[-1] in TERMINATORS else text + ("\u3002" if is_unspaced else ".")


def fill_template(template: str, phrase: Phrase) -> Phrase:
    before, _, after = template.rpartition(PLACEHOLDER)
    return Phrase(before + phrase.text + after, len(before) + phrase.start, len(before) + phrase.end)


def find_mentions(text: str, answer: str) -> list[int]:
    """The offsets at which `text` has `answer` as whole words, in any letter case."""
    return [
        match.start()
        for match in re.finditer(re.escape(answer), text, re.IGNORECASE)
        if not (is_word_character(answer[0]) and is_word_character(text[match.start() - 1 : match.start()]))
        and not (is_word_character(answer[-1]) and is_word_character(text[match.end() : match.end() + 1]))
    ]


def is_looping(text: str, target: str) -> bool:
    """Whether `text` has the target, or any three words in a row, more than twice."""
    words = re.findall(r"\w+", text.lower())
    trigram_counts = Counter(zip(words, words[1:], words[2:], strict=False))
    return len(find_mentions(text, target)) > 2 or max(trigram_counts.values(), default=0) > 2
