"""Random variations of a prompt: some that ask the same thing, and some that ask another."""

import random
import re

from surgery.data.facts import PLACEHOLDER, Phrase
from surgery.editing.examples.questions import TERMINATORS, fill_template
from surgery.editing.statistics.lexicon import Lexicon

RESTRUCTURE_PROBABILITY, ROTATE_PROBABILITY, SHUFFLE_PROBABILITY, INSERT_PROBABILITY = 0.7, 0.5, 0.2, 0.4
DROP_KEYWORD_PROBABILITY, DROP_OTHER_PROBABILITY = 0.1, 0.3


def corrupt_phrase(phrase: Phrase, lexicon: Lexicon, rng: random.Random, *, keeps_last_word: bool) -> Phrase:
    """`phrase` with words replaced by similar ones, dropped, moved or inserted.

    A small model writes poor paraphrases. What survives this noise, the subject and the gist of the keywords, is what
    real ones have in common.
    """
    phrase = lexicon.replace_words(phrase, rng)
    if rng.random() >= RESTRUCTURE_PROBABILITY:
        return phrase
    words = phrase.with_subject(PLACEHOLDER).text.rstrip(TERMINATORS).split()
    last_words = [words.pop()] if keeps_last_word else []
    words = [
        word
        for word in words
        if PLACEHOLDER in word
        or rng.random() >= (DROP_KEYWORD_PROBABILITY if lexicon.get_keywords(word) else DROP_OTHER_PROBABILITY)
    ]
    if words and rng.random() < ROTATE_PROBABILITY:
        offset = rng.randrange(len(words))
        words = words[offset:] + words[:offset]
    if rng.random() < SHUFFLE_PROBABILITY:
        rng.shuffle(words)
    if rng.random() < INSERT_PROBABILITY:
        words.insert(rng.randrange(len(words) + 1), rng.choice(lexicon.frequent_words))
    text = " ".join(words + last_words)
    ending = phrase.text[-1] if phrase.text[-1] in TERMINATORS and phrase.end < len(phrase.text) else ""
    text = text[0].upper() + text[1:] + (ending if keeps_last_word else rng.choice([ending, ending, "."]))
    subject = phrase.text[phrase.start : phrase.end]
    return fill_template(text, Phrase(subject, 0, len(subject)))


def swap_keywords(phrase: Phrase, lead_in: str, word: str, lexicon: Lexicon, rng: random.Random) -> tuple[Phrase, str]:
    """A prompt and its lead-in with `word` in place of the prompt's rarest keyword, or of all of them."""
    subject, context = phrase.text[phrase.start : phrase.end], phrase.with_subject("").text
    keywords = [match for match in re.findall(r"\w+", context) if lexicon.get_keywords(match) and match not in subject]
    replaced = keywords if rng.random() < 0.5 else [lexicon.find_rarest_word(" ".join(keywords))]

    def swap(text: str) -> str:
        return re.sub(r"\w+", lambda match: word if match[0] in replaced else match[0], text)

    return fill_template(swap(phrase.with_subject(PLACEHOLDER).text), Phrase(subject, 0, len(subject))), swap(lead_in)
