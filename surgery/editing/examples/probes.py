"""Other questions about a fact's subject, and similar subjects. A fixed share of each is held out for the gate."""

import functools
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor

from surgery.data.facts import PLACEHOLDER, Fact, Phrase
from surgery.data.templates import BUILTIN_TEMPLATES, Templates
from surgery.editing.examples.questions import TERMINATORS, fill_template
from surgery.editing.examples.replies import generate_replies
from surgery.editing.statistics.baseline import Baseline
from surgery.editing.statistics.lexicon import split_words
from surgery.runtime.sampling import Sampler

HELD_OUT_MODULUS = 5
QUESTION_SAMPLES, SUBJECT_SAMPLES = 32, 20
_QUESTION_MARKS = ("?", "\uff1f")


def is_held_out(text: str) -> bool:
    return zlib.crc32(" ".join(split_words(text)).encode()) % HELD_OUT_MODULUS == 0


def is_question(text: str) -> bool:
    return text.endswith(_QUESTION_MARKS)


_HELD_OUT_TEMPLATES = frozenset(
    template for templates in BUILTIN_TEMPLATES.values() for template in templates.question if is_held_out(template)
)


def remove_held_out(templates: Templates) -> Templates:
    return replace(templates, question=tuple(text for text in templates.question if text not in _HELD_OUT_TEMPLATES))


class Probes(NamedTuple):
    related: list[Phrase]
    """Questions about the subject that the fact doesn't answer, those that the model wrote first."""
    similar_subjects: list[str]


class ProbeGenerator:
    """Has the model extend a numbered list that starts with the fact's prompt, which works in any language.

    Args:
        facts: All the facts that the edited model should hold, with subjects. No probe asks for one of them.
    """

    def __init__(self, baseline: Baseline, facts: Iterable[Fact], templates: Templates, language: str) -> None:
        self._context, self._lexicon = baseline.context, baseline.lexicon
        builtin = BUILTIN_TEMPLATES.get(language, BUILTIN_TEMPLATES["en"]).question
        self._templates = {
            False: remove_held_out(templates).question,
            True: tuple(text for text in builtin if text in _HELD_OUT_TEMPLATES),
        }
        self._keywords: dict[str, set[str]] = defaultdict(set)
        self._prompts: set[tuple[str, ...]] = set()
        for fact in facts:
            for phrase in fact.phrases:
                self._keywords[fact.topic] |= self._lexicon.get_keywords(phrase.with_subject("").text)
                self._prompts.add(tuple(split_words(phrase.text)))
        self._samples: dict[Fact, Probes] = {}
        self._ban_subject = functools.lru_cache(maxsize=64)(self._create_ban)

    def get_probes(self, facts: Sequence[Fact], *, held_out: bool) -> list[Probes]:
        self._generate([fact for fact in facts if fact not in self._samples])
        all_probes = []
        for fact in facts:
            related, subjects = self._samples[fact]
            related = [phrase for phrase in related if is_held_out(phrase.text) == held_out]
            related += self.fill_templates(fact, questions=is_question(fact.prompt), held_out=held_out)
            all_probes.append(Probes(related, [name for name in subjects if is_held_out(name) == held_out]))
        return all_probes

    def fill_templates(self, fact: Fact, *, questions: bool, held_out: bool = False) -> list[Phrase]:
        """The unrelated `question` templates about the subject: those that end in a question mark, or the others."""
        subject = Phrase(fact.topic, 0, len(fact.topic))
        phrases = (fill_template(text, subject) for text in self._templates[held_out] if is_question(text) == questions)
        return [phrase for phrase in phrases if self.is_unrelated(fact, phrase)]

    def is_unrelated(self, fact: Fact, phrase: Phrase) -> bool:
        """Whether `phrase` shares no keyword with the facts about this subject."""
        keywords = self._lexicon.get_keywords(phrase.with_subject("").text)
        return tuple(split_words(phrase.text)) not in self._prompts and not keywords & self._keywords[fact.topic]

    def _generate(self, facts: Sequence[Fact]) -> None:
        # A statement gives no sign of where its answer starts, so only templates can stand for other statements.
        questions = [fact for fact in facts if is_question(fact.prompt)]
        lines = self._sample_lines(
            [f"1. {fact.prompt}\n2." for fact in questions], QUESTION_SAMPLES, 16, Sampler(1.0, top_k=40)
        )
        lines_by_fact = dict(zip(questions, lines, strict=True))
        prefixes = [f"1. {fact.prompt}\n2. {fact.prompt[: fact.phrases[0].start]}".rstrip() for fact in facts]
        # Left alone, the model mostly repeats the subject.
        sampler = Sampler(
            1.0, top_k=40, logit_bias=lambda index: self._ban_subject(facts[index // SUBJECT_SAMPLES].topic)
        )
        for fact, endings in zip(facts, self._sample_lines(prefixes, SUBJECT_SAMPLES, 6, sampler), strict=True):
            templates = [line.replace(fact.topic, PLACEHOLDER, 1) for line in lines_by_fact.get(fact, ())]
            phrases = [
                fill_template(template, Phrase(fact.topic, 0, len(fact.topic)))
                for template in templates
                if PLACEHOLDER in template and is_question(template)
            ]
            related = [phrase for phrase in phrases if self.is_unrelated(fact, phrase)]
            self._samples[fact] = Probes(related, self._extract_subjects(fact, endings))

    def _sample_lines(self, prefixes: Sequence[str], count: int, max_tokens: int, sampler: Sampler) -> list[list[str]]:
        replies = generate_replies(
            self._context,
            self._context.fast,
            [prefix for prefix in prefixes for _ in range(count)],
            max_tokens,
            lambda _, text: "\n" in text or text.endswith(tuple(TERMINATORS)),
            chat=False,
            sampler=sampler,
        )
        lines = (reply.text.partition("\n")[0].strip() for reply in replies)
        return [list(dict.fromkeys(group)) for group in batched(lines, count)]

    def _create_ban(self, subject: str) -> Tensor:
        bias = torch.zeros(self._context.adapter.config.vocab_size, device=self._context.exact.device)
        bias[self._context.encoder.encode_texts([f" {subject}"])[0][0]] = -torch.inf
        return bias

    def _extract_subjects(self, fact: Fact, endings: Iterable[str]) -> list[str]:
        """What the model put in the subject's position, and the subject with a similar last word."""
        prompt_words, names = set(split_words(fact.phrases[0].with_subject("").text)), []
        for ending in endings:
            words = re.split(r"[^\w -]", ending)[0].split()[:3]
            names.append(" ".join(word for word in words if word.lower() not in prompt_words))
        first_words, space, last_word = fact.topic.rpartition(" ")
        similar_words = self._lexicon.find_similar_words(last_word)
        names += [first_words + space + word for word in similar_words if word[:3].lower() != last_word[:3].lower()]
        return [
            name
            for name in dict.fromkeys(names)
            if name
            and name[0].isupper() == fact.topic[0].isupper()
            and self._lexicon.is_content_word(name.split()[-1])
            and name not in self._keywords
            and name.lower() not in fact.topic.lower()
            and fact.topic.lower() not in name.lower()
        ]
