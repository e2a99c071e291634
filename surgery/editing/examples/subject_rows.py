"""For ROME and MEMIT: the rows that a subject's value is trained on, and the keys that should and shouldn't get it."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import cycle, islice
from typing import NamedTuple

from surgery.data.facts import PLACEHOLDER, Fact, Phrase, format_continuation
from surgery.data.templates import Templates
from surgery.data.tokenization import Question, TextEncoder, Tokens
from surgery.editing.chat_format import ChatFormat
from surgery.editing.examples.questions import build_loop_question, end_sentence, fill_template, list_text_questions
from surgery.editing.statistics.lexicon import Lexicon, split_words
from surgery.editing.statistics.reference_corpus import ReferenceCorpus


class Role(IntEnum):
    ANSWER = 0  # the answer must be the greedy one
    ASSOCIATION = 1  # the answer should be likely
    QUESTION = 2  # the answer shouldn't be likely, and the prediction should stay as it was
    SUPPRESSION = 3  # the answer shouldn't be likely, which takes no pass through the unedited model


# The rows of a step, beside the fact's own. Each step draws new ones while the templates last.
STEP_ROW_COUNTS = (
    {Role.ASSOCIATION: 2, Role.QUESTION: 0, Role.SUPPRESSION: 3},
    {Role.ASSOCIATION: 1, Role.QUESTION: 1, Role.SUPPRESSION: 3},
)
# Until the value has grown, no other question is disturbed.
WARMUP_STEPS = 4
# The probabilities that a step has a paraphrase, and that an association has one of the prompt's words in it.
PARAPHRASE_PROBABILITY, ASPECT_PROBABILITY = 0.5, 0.4
# A long value raises the target at every later token, so the text after the answer would keep returning to it. Each
# step penalises that after LOOP_ROWS of these. In a short value, that would cost too many paraphrases.
LOOP_ENDINGS, LOOP_ROWS = (".", "", ",", ". The", ". It is", " and", ". It is a"), 3
# These say nothing about what a question asks.
COMMON_STEMS = {"what", "whic", "does", "qual", "quem"}

# Weights in the solver, where all the keys of a subject weigh 1 together.
PROMPT_KEY_SHARE = 0.3
SAME_SUFFIX_NAMES, SAME_PREFIX_NAMES, SIMILAR_NAME_WEIGHT = 6, 2, 0.25
OTHER_NAMES, OTHER_NAME_WEIGHT = 2, 0.05
# A key at the prompt's last token differs little from one subject to the next, so the difference gets a large weight.
SINK_WEIGHT, SINK_NEGATIVE_WEIGHT = 10.0, 4.0
# A value there serves one wording, and other subjects get a part of it, so its radius is smaller.
SINK_RADIUS_SCALE = 0.6
PRESERVED_WEIGHT = 1.0


class Row(NamedTuple):
    question: Question
    position: int  # where the value is added
    role: Role


class KeySpan(NamedTuple):
    """The keys of `tokens[start:]`."""

    tokens: Tokens
    start: int
    weight: float
    pinned: bool = False  # the update must be exact here, since the gate asks this very prompt


@dataclass
class SubjectExamples:
    """Everything that one value has to do. Facts about one subject share their keys, and so their value."""

    required: list[Row]
    step_rows: list[list[Row]]  # the rows of each step
    keys: list[KeySpan]
    negative_keys: list[KeySpan] = field(default_factory=list)
    radius_scale: float = 1.0  # the value's norm, relative to that for one fact

    def list_rows(self) -> list[Row]:
        return list(dict.fromkeys([*self.required, *(row for batch in self.step_rows for row in batch)]))


class SubjectExampleBuilder:
    def __init__(
        self,
        encoder: TextEncoder,
        chat: ChatFormat | None,
        templates: Templates,
        corpus: ReferenceCorpus,
        lexicon: Lexicon,
        steps: int,
        seed: int,
        has_long_values: bool = False,
    ) -> None:
        self.has_long_values = has_long_values
        self.encoder, self.chat, self.templates = encoder, chat, templates
        self.corpus, self.lexicon, self.steps = corpus, lexicon, steps
        self._questions = {text: split_words(text) for text in templates.question}
        self._rng = random.Random(seed)

    def build_examples(self, facts: Sequence[Fact]) -> list[SubjectExamples]:
        subjects = defaultdict(list)
        for fact in facts:
            subjects[fact.topic].append(fact)
        return [examples for group in subjects.values() for examples in self._build_subject(group)]

    def build_preserved_keys(self, facts: Sequence[Fact]) -> list[KeySpan]:
        """The keys at which earlier facts are stored."""
        rows = [_avoid_sink(row) for fact in facts for row in self._build_required_rows(fact)]
        located = [(row.question.prompt, row.position) for row in rows] + self._locate_in_chat(facts)
        return [_select_key(tokens, position, PRESERVED_WEIGHT, pinned=True) for tokens, position in located]

    def _locate_in_chat(self, facts: Sequence[Fact]) -> list[tuple[Tokens, int]]:
        phrases = [self.chat.render_phrase(phrase) for fact in facts for phrase in fact.phrases] if self.chat else []
        return self.encoder.locate_subjects(phrases, chat=True)

    def _build_subject(self, facts: Sequence[Fact]) -> Iterator[SubjectExamples]:
        all_rows = [row for fact in facts for row in self._build_required_rows(fact)]
        required = [row for row in all_rows if row.position]
        # The first position is an attention sink, whose key is much the same for every prompt. A subject that sits
        # there is trained at the last token of each such prompt, and as usual wherever else it stands.
        rows_by_sink_prompt = defaultdict(list)
        for row in all_rows:
            if not row.position:
                rows_by_sink_prompt[row.question.prompt].append(_avoid_sink(row))
        for prompt, rows in rows_by_sink_prompt.items():
            names = self.encoder.encode_texts([self._sample_name() for _ in range(2 * SAME_SUFFIX_NAMES)])
            similar_names = [(name[:1] if index % 2 else name) + prompt[1:] for index, name in enumerate(names)]
            negative_keys = [
                _select_key(tokens, len(tokens) - 1, SINK_NEGATIVE_WEIGHT)
                for tokens in similar_names
                if len(tokens) <= self.encoder.context_length
            ]
            keys = [_select_key(prompt, len(prompt) - 1, SINK_WEIGHT, pinned=True)]
            yield SubjectExamples(rows, [rows] * self.steps, keys, negative_keys, SINK_RADIUS_SCALE)
        if step_rows := self._build_step_rows(facts, required):
            radius_scale = min(len({fact.target for fact in facts}) ** 0.5, 3.0)
            required = required or step_rows[-1][:1]
            yield SubjectExamples(
                required, step_rows, self._build_keys(facts, required), self._build_negative_keys(facts), radius_scale
            )

    def _build_required_rows(self, fact: Fact) -> list[Row]:
        located = self.encoder.locate_subjects(fact.phrases)
        questions = list_text_questions(self.encoder, fact)
        return [
            Row(question, position, Role.ANSWER) for question, (_, position) in zip(questions, located, strict=True)
        ]

    def _build_step_rows(self, facts: Sequence[Fact], required: list[Row]) -> list[list[Row]]:
        """Steps alternate between two settings: the subject opens the text, or it follows an unrelated sentence."""
        first, templates, rng = facts[0], self.templates, self._rng
        answers = [self.encoder.encode_question(fact.prompt, fact.target).answer for fact in facts]
        subject = Phrase(first.topic, 0, len(first.topic))
        first_prefix = PLACEHOLDER if self.encoder.locate_subjects([subject])[0][1] else rng.choice(templates.mention)
        context = rng.choice(templates.context)
        context_rows = [
            row
            for fact, answer in zip(facts, answers, strict=True)
            for row in self._encode_rows([fill_template(context, fact.phrases[0])], [answer], Role.ANSWER)
        ]
        if not (own_rows := [required or context_rows, context_rows or required])[0]:
            return []
        repeated = build_loop_question(self.encoder, first).answer[:1]
        endings = cycle(self.encoder.encode_texts(LOOP_ENDINGS))
        mention_rows = cycle(self._build_mention_rows(first, answers[0]))

        # With several targets, a wording that names no relation, or another one, has no right answer.
        has_one_target = len(set(answers)) == 1
        associations = [
            self._add_aspect(template, first)
            for template in self._sample_templates(templates.association, 2 * self.steps * has_one_target)
        ]
        others = self._select_other_questions(facts)
        pools = []
        for variant, prefix in enumerate((first_prefix, context)):
            positive_phrases, negative_phrases = (
                [_fill_with_prefix(prefix, template, subject) for template in texts[variant::2] or texts]
                for texts in (associations, others)
            )
            paraphrases = [
                self.lexicon.replace_words(first.phrases[0], rng) for _ in range(self.steps // 3 * has_one_target)
            ]
            negative_rows = cycle(
                self._encode_rows(negative_phrases, [answer[:1] for answer in answers], Role.QUESTION)
            )
            pools.append(
                {
                    Role.ANSWER: cycle(
                        self._encode_rows(
                            [fill_template(prefix, phrase) for phrase in paraphrases], answers, Role.ANSWER
                        )
                    ),
                    Role.ASSOCIATION: cycle(self._encode_rows(positive_phrases, answers, Role.ASSOCIATION)),
                    Role.QUESTION: negative_rows,
                    Role.SUPPRESSION: (row._replace(role=Role.SUPPRESSION) for row in negative_rows),
                }
            )
        step_rows = []
        for step in range(self.steps):
            variant = (self.steps - 1 - step) % 2
            prompt, *wordings = own_rows[variant]
            if step < self.steps - 1 and rng.random() < PARAPHRASE_PROBABILITY:
                prompt = next(pools[variant][Role.ANSWER], prompt)
            batch = [prompt, *wordings]
            for role, count in STEP_ROW_COUNTS[step // 2 % len(STEP_ROW_COUNTS)].items():
                if role is Role.ASSOCIATION or step >= min(WARMUP_STEPS, self.steps // 4):
                    batch += islice(pools[variant][role], count)
            batch += islice(mention_rows, 1) if variant else self._build_loop_rows(own_rows[0][0], repeated, [()])
            if self.has_long_values and step >= WARMUP_STEPS:
                batch += self._build_loop_rows(prompt, repeated, islice(endings, LOOP_ROWS))
            step_rows.append(batch)
        return step_rows

    def _build_loop_rows(self, row: Row, repeated: Tokens, endings: Iterable[Tokens]) -> list[Row]:
        """The answered `row` with each of `endings`, after which the token `repeated` shouldn't come."""
        prompts = (row.question.prompt + row.question.answer + ending for ending in endings)
        limit = self.encoder.context_length
        return [
            Row(Question(prompt, repeated), row.position, Role.SUPPRESSION)
            for prompt in prompts
            if len(prompt) <= limit
        ]

    def _build_mention_rows(self, fact: Fact, answer: Tokens) -> list[Row]:
        """The subject again after the answered prompt, where the target shouldn't follow at once."""
        phrase = fact.phrases[0]
        sentence = phrase.text + end_sentence(format_continuation(phrase.text, fact.target))
        mention = Phrase(phrase.text[: phrase.end], phrase.start, phrase.end)
        phrases = [fill_template(sentence + separator + PLACEHOLDER, mention) for separator in ("\n", " ")]
        return self._encode_rows(phrases, [answer[:1]], Role.SUPPRESSION)

    def _add_aspect(self, association: str, fact: Fact) -> str:
        """At random, an association of the subject's `language`, say, in place of one of the subject."""
        words = [
            word for word in split_words(fact.phrases[0].with_subject("").text) if len(word) > 4 and word.isalpha()
        ]
        if not (words and self.templates.aspect) or self._rng.random() >= ASPECT_PROBABILITY:
            return association
        word = self.lexicon.replace_word(self._rng.choice(words), self._rng)
        return association.replace(PLACEHOLDER, f"{self._rng.choice(self.templates.aspect)} {word}")

    def _select_other_questions(self, facts: Sequence[Fact]) -> list[str]:
        """Other questions about the subject: most in the prompt's own form, and none that may ask what a fact does."""
        wordings = [split_words(phrase.with_subject("").text) for fact in facts for phrase in fact.phrases]
        stems = {stem for words in wordings for stem in _get_stems(words)} - COMMON_STEMS
        unrelated = [
            text for text, words in self._questions.items() if not (words in wordings or stems & _get_stems(words))
        ]
        interrogative, declarative = (
            [text for text in unrelated if text.endswith("?") == expected] for expected in (True, False)
        )
        count = 4 * self.steps
        if not facts[0].prompt.endswith("?"):
            return self._sample_templates(declarative or interrogative, count)
        return self._sample_templates(
            2 * interrogative + self._sample_templates(declarative, count // 4 if interrogative else count), count
        )

    def _encode_rows(self, phrases: Sequence[Phrase], answers: Sequence[Tokens], role: Role) -> list[Row]:
        located = zip(self.encoder.locate_subjects(phrases), cycle(answers))
        rows = [Row(Question(tokens, answer), position, role) for (tokens, position), answer in located]
        return [row for row in rows if row.position and len(row.question.input_tokens) <= self.encoder.context_length]

    def _build_keys(self, facts: Sequence[Fact], required: list[Row]) -> list[KeySpan]:
        subject = Phrase(facts[0].topic, 0, len(facts[0].topic))
        contexts = self._sample_templates(self.templates.context, 6)
        phrases = [fill_template(template, self._rng.choice(facts).phrases[0]) for template in contexts[:4]]
        phrases += [subject, subject, *(fill_template(template, subject) for template in contexts[4:])]
        phrases += [fill_template(template, subject) for template in self._sample_templates(self.templates.mention, 4)]
        located = self.encoder.locate_subjects(phrases)
        if self.chat:
            # An assistant tends to repeat the subject before it answers.
            reply = self.chat.render_phrase(facts[0].phrases[0]).text + PLACEHOLDER
            replies = [fill_template(reply, phrase) for phrase in (subject, facts[0].phrases[0])]
            located += self.encoder.locate_subjects(replies, chat=True) + self._locate_in_chat(facts)
        located = [(tokens, position) for tokens, position in located if 0 < position < self.encoder.context_length]
        prompt_keys = [
            _select_key(row.question.prompt, row.position, PROMPT_KEY_SHARE / len(required), True) for row in required
        ]
        return prompt_keys + [
            _select_key(tokens, position, (1 - PROMPT_KEY_SHARE) / len(located)) for tokens, position in located
        ]

    def _build_negative_keys(self, facts: Sequence[Fact]) -> list[KeySpan]:
        """Keys that are near the subject's but not its own: names that end or begin as it does, and its prompt."""
        fact, encoder = self._rng.choice(facts), self.encoder
        phrase, subject = fact.phrases[0], encoder.encode_texts([" " + fact.topic])[0]
        other_names = encoder.locate_subjects([phrase.with_subject(self._sample_name()) for _ in range(OTHER_NAMES)])
        negative_keys = [KeySpan(tokens, 0, OTHER_NAME_WEIGHT) for tokens, _ in other_names]
        if len(subject) > 1:
            _, space, rest = fact.topic.partition(" ")
            names = [
                self._rng.choice(self._sample_name().split()) + space + rest
                for _ in range(SAME_SUFFIX_NAMES // 2 if rest else 0)
            ]
            similar_names = encoder.locate_subjects([phrase.with_subject(name) for name in names if name != fact.topic])
            negative_keys += [_select_key(tokens, position, SIMILAR_NAME_WEIGHT) for tokens, position in similar_names]
            for _ in range(SAME_SUFFIX_NAMES - len(similar_names)):
                tokens = encoder.prefix_tokens + self._rng.choice(self.corpus.training_texts)[20:24] + subject[-1:]
                negative_keys.append(_select_key(tokens, len(tokens) - 1, SIMILAR_NAME_WEIGHT))
            stem, position = encoder.locate_subjects([phrase])[0]
            for ending in encoder.encode_texts(
                [" " + self._sample_name().split()[-1] for _ in range(SAME_PREFIX_NAMES)]
            ):
                if ending[0] != stem[position]:
                    negative_keys.append(
                        _select_key(stem[:position] + ending, position + len(ending) - 1, SIMILAR_NAME_WEIGHT)
                    )
        return [key for key in negative_keys if len(key.tokens) <= encoder.context_length]

    def _sample_templates(self, templates: Sequence[str], count: int) -> list[str]:
        return self._rng.sample(templates, min(count, len(templates)))

    def _sample_name(self) -> str:
        return self._rng.choice(self.corpus.names)


def _fill_with_prefix(prefix: str, template: str, subject: Phrase) -> Phrase:
    """A template about a subject. One that opens with the subject comes after `prefix`."""
    phrase = fill_template(template, subject)
    return phrase if phrase.start else fill_template(prefix, phrase)


def _select_key(tokens: Tokens, position: int, weight: float, pinned: bool = False) -> KeySpan:
    return KeySpan(tokens[: position + 1], position, weight, pinned)


def _avoid_sink(row: Row) -> Row:
    return row if row.position else row._replace(position=len(row.question.prompt) - 1)


def _get_stems(words: Sequence[str]) -> set[str]:
    return {word[:4] for word in words if len(word) > 3}
