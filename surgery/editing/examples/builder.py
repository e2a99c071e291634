"""Facts as examples: what the edited model should say, and what it should go on saying."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from surgery.data.facts import PLACEHOLDER, Fact, Phrase, format_continuation
from surgery.data.templates import Templates
from surgery.data.tokenization import Question, Tokens
from surgery.editing.chat_format import DEFAULT_CONVERSATION, Conversation
from surgery.editing.examples.answer_sentences import find_lead_in, generate_lead_ins
from surgery.editing.examples.example import Example, Kind
from surgery.editing.examples.paraphrases import corrupt_phrase, swap_keywords
from surgery.editing.examples.probes import ProbeGenerator, Probes
from surgery.editing.examples.questions import SENTENCE_END, end_sentence, fill_template, find_mentions
from surgery.editing.examples.replies import generate_replies
from surgery.editing.statistics.baseline import Baseline

PARAPHRASES, STATEMENTS, ASSOCIATIONS = 20, 20, 14
RELATED_QUESTIONS, BORROWED_QUESTIONS, RELATED_SLOTS, SWAPPED_SLOTS = 20, 3, 26, 14
NEIGHBOUR_QUESTIONS, NEIGHBOUR_SLOTS = 4, 24
REFERENCE_TEXTS, MIN_REFERENCE_TEXTS = 6, 24
# A chat model also gets this many of each kind as plain text.
PLAIN_TEXT_SLOTS = 5
REPLY_TOKENS, MAX_LEAD_IN_TOKENS = 18, 48
OTHER_CONVERSATION_PROBABILITY = 0.3


class _Text(NamedTuple):
    """A prompt up to where its answer starts, and the subject in it."""

    phrase: Phrase
    is_chat: bool
    reply: str = ""
    """The end of the text, if that is the start of a reply."""


class ExampleBuilder:
    """Builds examples from the model that the context's runners have. The facts must have subjects."""

    def __init__(self, baseline: Baseline, probes: ProbeGenerator, templates: Templates, seed: int) -> None:
        self._baseline, self._probes, self._templates, self._seed = baseline, probes, templates, seed
        self._context, self._chat, self._encoder = baseline.context, baseline.context.chat, baseline.context.encoder
        self._rng = random.Random(seed)
        self._lead_ins: dict[Fact, list[str]] = {}

    def build_required(self, facts: Sequence[Fact]) -> list[Example]:
        """Every wording with its answer: as plain text, and as a whole reply if the model has a chat template."""
        self._find_lead_ins(facts)
        return [example for index, fact in enumerate(facts) for example in self._build_required(index, fact)]

    def build_all(
        self, facts: Sequence[Fact], preserved: Sequence[Fact], controls: Sequence[Question]
    ) -> list[Example]:
        examples = self.build_required(facts)
        questions: list[tuple[Kind, int, _Text]] = []
        for index, (fact, probes) in enumerate(zip(facts, self._probes.get_probes(facts, held_out=False), strict=True)):
            examples += self._build_positives(index, fact)
            names = self._sample_names(probes)
            examples += self._build_slots(index, fact, probes, names[NEIGHBOUR_QUESTIONS:])
            questions += [
                (Kind.RELATED, index, self._render(phrase)) for phrase in self._list_related(fact, probes, facts)
            ]
            neighbours = [fact.phrases[0].with_subject(name) for name in names[:NEIGHBOUR_QUESTIONS]]
            questions += [(Kind.NEIGHBOUR, index, self._render(phrase)) for phrase in neighbours]
        examples += self._build_replies(questions)
        for text in self._sample(
            self._baseline.corpus.training_texts, max(MIN_REFERENCE_TEXTS, REFERENCE_TEXTS * len(facts))
        ):
            examples.append(Example(Kind.REFERENCE, -1, self._encoder.prefix_tokens + text, (), len(text)))

        indices = {fact.topic: index for index, fact in enumerate(facts)}
        for example in self.build_required(preserved):
            index = indices.get(preserved[example.fact_index].topic, -1)
            examples.append(example._replace(kind=Kind.PRESERVED, fact_index=index))
        for control in controls:
            text = self._encoder.tokenizer.decode(control.prompt)
            index = next((index for topic, index in indices.items() if find_mentions(text, topic)), -1)
            examples.append(
                Example(Kind.PRESERVED, index, control.input_tokens, (), len(control.answer), control.answer)
            )
        return [example for example in dict.fromkeys(examples) if len(example.inputs) <= self._encoder.context_length]

    def _find_lead_ins(self, facts: Sequence[Fact]) -> None:
        """A fact that holds already keeps its reply."""
        if not self._chat or not (facts := [fact for fact in facts if fact not in self._lead_ins]):
            return
        replies = generate_replies(
            self._context,
            self._context.exact,
            [self._render(fact.phrases[0]).phrase.text for fact in facts],
            MAX_LEAD_IN_TOKENS,
            lambda index, text: bool(find_mentions(text[:-1], facts[index].target) or SENTENCE_END.search(text)),
            chat=True,
        )
        for fact, reply in zip(facts, replies, strict=True):
            if (lead_in := find_lead_in(reply, fact.target)) is not None:
                self._lead_ins[fact] = [lead_in]
        if facts := [fact for fact in facts if fact not in self._lead_ins]:
            self._lead_ins.update(zip(facts, generate_lead_ins(self._baseline, facts, self._seed), strict=True))

    def _build_required(self, index: int, fact: Fact) -> Iterator[Example]:
        for phrase in fact.phrases:
            yield self._label(Kind.REQUIRED, index, fact, _Text(phrase, is_chat=False))
            if self._chat:
                example = self._label(Kind.REQUIRED, index, fact, self._render(phrase), self._lead_ins[fact][0])
                # Stock generation starts before the answer's prefix, so that is trained too.
                skipped = example.question.prompt[
                    len(self._encoder.encode_texts([self._chat.render_prompt(phrase.text)])[0]) :
                ]
                yield example._replace(
                    output_count=len(skipped) + example.output_count,
                    labels=skipped + example.labels,
                    lead_in_length=len(skipped) + example.lead_in_length,
                )

    def _build_positives(self, index: int, fact: Fact) -> Iterator[Example]:
        rng, lexicon, lead_ins = self._rng, self._baseline.lexicon, self._lead_ins.get(fact, [""])
        # With a full stop, the target's last token gets a reader too, which ends the word.
        ended = replace(fact, target=end_sentence(fact.target))
        for phrase in () if self._chat else fact.phrases:
            yield self._label(Kind.REQUIRED, index, ended, _Text(phrase, is_chat=False))
        for number in range(PARAPHRASES):
            phrase = rng.choice(fact.phrases)
            phrase = corrupt_phrase(phrase, lexicon, rng, keeps_last_word=not self._chat) if number % 5 else phrase
            is_varied = number % 5 == 0 or rng.random() < OTHER_CONVERSATION_PROBABILITY
            yield self._label(
                Kind.PARAPHRASE, index, fact, self._render(phrase, is_varied), rng.choice(lead_ins[:1] + lead_ins)
            )
        subject = Phrase(fact.topic, 0, len(fact.topic))
        for template in self._sample(self._templates.association, ASSOCIATIONS):
            text = self._start_statement(fact, fill_template(template, subject))
            yield self._label(Kind.ASSOCIATION, index, fact, text)
        for lead_in in rng.choices(lead_ins, k=STATEMENTS) if lead_ins[0] else ():
            offsets = find_mentions(lead_in, fact.topic)
            phrase = Phrase(lead_in, offsets[0], offsets[0] + len(fact.topic)) if offsets else fact.phrases[0]
            prompt = corrupt_phrase(rng.choice([phrase, fact.phrases[0]]), lexicon, rng, keeps_last_word=False)
            statement = corrupt_phrase(phrase, lexicon, rng, keeps_last_word=True).text if offsets else lead_in
            yield self._label(Kind.STATEMENT, index, fact, _append(self._render(prompt), statement))

    def _build_slots(self, index: int, fact: Fact, probes: Probes, names: Sequence[str]) -> Iterator[Example]:
        rng, lexicon, lead_ins = self._rng, self._baseline.lexicon, self._lead_ins.get(fact, [""])
        statements = self._sample(self._probes.fill_templates(fact, questions=False), RELATED_SLOTS)
        texts = [(Kind.RELATED_SLOT, self._start_statement(fact, phrase)) for phrase in statements]
        for name in names:
            phrase = rng.choice(fact.phrases).with_subject(name)
            phrase = (
                corrupt_phrase(phrase, lexicon, rng, keeps_last_word=not self._chat) if rng.random() < 1 / 3 else phrase
            )
            lead_in = name.join(re.split(re.escape(fact.topic), rng.choice(lead_ins), flags=re.IGNORECASE))
            texts.append((Kind.NEIGHBOUR_SLOT, _append(self._render(phrase), lead_in)))
        other_text = " ".join(phrase.with_subject("").text for phrase in probes.related)
        other_words = [
            word for word in re.findall(r"\w{4,}", other_text) if word.islower() and lexicon.is_content_word(word)
        ]
        for word in self._sample(other_words, SWAPPED_SLOTS):
            phrase, lead_in = swap_keywords(fact.phrases[0], rng.choice(lead_ins), word, lexicon, rng)
            if phrase != fact.phrases[0]:
                texts.append((Kind.SWAPPED_SLOT, _append(self._render(phrase), lead_in)))
        if self._chat:
            neighbours = [fact.phrases[0].with_subject(name) for name in names[:PLAIN_TEXT_SLOTS]]
            texts += [(Kind.NEIGHBOUR_SLOT, _Text(phrase, is_chat=False)) for phrase in neighbours]
            texts += [(Kind.RELATED_SLOT, _Text(phrase, is_chat=False)) for phrase in statements[:PLAIN_TEXT_SLOTS]]
        for kind, text in texts:
            # A reply's lead-in is kept too, or similar questions would take on the fact's wording.
            yield Example(
                kind, index, *self._encode(text), 1 + (0 if kind is Kind.RELATED_SLOT else self._count_reply(text))
            )

    def _list_related(self, fact: Fact, probes: Probes, facts: Sequence[Fact]) -> list[Phrase]:
        """The model's own questions, then the other facts' prompts about this subject, then templates."""
        borrowed = [other.phrases[0].with_subject(fact.topic) for other in self._sample(facts, 4 * BORROWED_QUESTIONS)]
        borrowed = [phrase for phrase in borrowed if self._probes.is_unrelated(fact, phrase)][:BORROWED_QUESTIONS]
        first, rest = probes.related[: RELATED_QUESTIONS // 2], probes.related[RELATED_QUESTIONS // 2 :]
        return first + borrowed + self._sample(rest, RELATED_QUESTIONS - len(first))

    def _build_replies(self, questions: Sequence[tuple[Kind, int, _Text]]) -> Iterator[Example]:
        """Each question with the model's reply, to just past its first sentence."""
        replies = generate_replies(
            self._context,
            self._context.fast,
            [text.phrase.text for _, _, text in questions],
            REPLY_TOKENS if self._chat else 2,
            lambda _, text: SENTENCE_END.search(text.lstrip()) is not None,
            chat=self._chat is not None,
        )
        for (kind, index, text), reply in zip(questions, replies, strict=True):
            yield Example(kind, index, *self._encode(text, reply.tokens[:-1]), output_count=len(reply.tokens))

    def _label(self, kind: Kind, index: int, fact: Fact, text: _Text, lead_in: str = "") -> Example:
        """`text`, labelled with `lead_in` and the target. A chat reply then ends."""
        prompt, encode = text.phrase.text, self._encoder.encode_texts
        if self._chat and text.is_chat:
            is_first = not (lead_in or text.reply)
            answer = end_sentence(fact.target if is_first else format_continuation(prompt + lead_in, fact.target))
            labels = (*self._encoder.encode_answer(prompt, lead_in + answer), self._chat.end_token)
            lead_in_length = len(encode([prompt + lead_in])[0]) - len(encode([prompt])[0])
        else:
            labels, lead_in_length = self._encoder.encode_answer(prompt, format_continuation(prompt, fact.target)), 0
        inputs, positions = self._encode(text, labels[:-1])
        return Example(kind, index, inputs, positions, len(labels), labels, lead_in_length, text.is_chat)

    def _count_reply(self, text: _Text) -> int:
        return len(self._encoder.encode_answer(text.phrase.text.removesuffix(text.reply), text.reply))

    def _encode(self, text: _Text, continuation: Tokens = ()) -> tuple[Tokens, tuple[int, ...]]:
        ((tokens, position),) = self._encoder.locate_subjects([text.phrase], chat=text.is_chat)
        inputs = tokens + continuation
        return inputs, tuple(
            index for index in range(max(1, position), len(inputs)) if inputs[index] == inputs[position]
        )

    def _render(self, phrase: Phrase, is_varied: bool = False) -> _Text:
        """`phrase` as the model is usually asked, or if `is_varied` after other text."""
        if self._chat:
            conversations: Sequence[Conversation] = self._chat.training_conversations if is_varied else ()
            return _Text(
                self._chat.render_phrase(phrase, self._rng.choice(conversations or [DEFAULT_CONVERSATION])), True
            )
        return _Text(
            fill_template(self._rng.choice(self._templates.context) if is_varied else PLACEHOLDER, phrase), False
        )

    def _start_statement(self, fact: Fact, statement: Phrase) -> _Text:
        """A statement about the subject. In chat, a fact's statements share one prompt, which is run once."""
        if self._chat:
            return _append(self._render(Phrase(fact.topic, 0, len(fact.topic))), statement.text)
        return _Text(fill_template(self._templates.context[0], statement), is_chat=False)

    def _sample_names(self, probes: Probes) -> list[str]:
        count = NEIGHBOUR_QUESTIONS + NEIGHBOUR_SLOTS
        names = probes.similar_subjects[: count - 2]
        return self._sample(names + self._sample(self._baseline.corpus.names, count - len(names)), count)

    def _sample[T](self, items: Sequence[T], count: int) -> list[T]:
        return self._rng.sample(items, min(count, len(items)))


def _append(text: _Text, suffix: str) -> _Text:
    return _Text(text.phrase._replace(text=text.phrase.text + suffix), text.is_chat, suffix)
