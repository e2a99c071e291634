"""What an edit does to whole replies, on questions that it wasn't trained on."""

import math
import random
import re
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from surgery.data.facts import Fact
from surgery.data.tokenization import Question
from surgery.editing.examples.probes import ProbeGenerator
from surgery.editing.examples.questions import find_mentions, is_looping
from surgery.editing.examples.replies import Reply, generate_replies, generate_sentences
from surgery.editing.gate.answers import generate_chat_answers
from surgery.editing.statistics.baseline import Baseline
from surgery.evaluation.predictions import score_answers

MAX_FACTS = 16
# The sampled facts share this many questions of each kind, and each has at least MIN_QUESTIONS.
QUESTIONS, MIN_QUESTIONS = 12, 2
PROBE_TOKENS = 32
# The model must have been this sure of an answer for its loss to count. Less sure ones change with any rounding.
MIN_CONFIDENCE = 0.5
SHOWN_FACTS = 3


class ReplyPair(NamedTuple):
    """A prompt, and the model's greedy reply to it before and after an edit."""

    prompt: str
    before: str
    after: str


class ReplyFigures(NamedTuple):
    figures: dict[str, float]
    samples: tuple[ReplyPair, ...]
    spoiled: tuple[ReplyPair, ...]


class _Probe(NamedTuple):
    metric: str
    """"own", "related" or "neighbours"."""
    fact: Fact
    prompt: str


class ReplyComparison:
    """Generates the replies of the model that the runners have now, to compare those of edited ones with."""

    def __init__(self, baseline: Baseline, probes: ProbeGenerator, facts: Sequence[Fact]) -> None:
        self._baseline, self._context = baseline, baseline.context
        rng = random.Random(0)
        self._facts = [facts[index] for index in sorted(rng.sample(range(len(facts)), min(len(facts), MAX_FACTS)))]
        self._probes = [_Probe("own", fact, fact.prompt) for fact in self._facts]
        count = max(MIN_QUESTIONS, QUESTIONS // max(1, len(self._facts)))
        for fact, held_out in zip(self._facts, probes.get_probes(self._facts, held_out=True), strict=True):
            related = held_out.related[: count // 2]
            related += rng.sample(rest := held_out.related[count // 2 :], min(len(rest), count - len(related)))
            names = [*held_out.similar_subjects, *rng.sample(baseline.corpus.held_out_names, count)][:count]
            self._probes += [_Probe("related", fact, phrase.text) for phrase in related]
            self._probes += [_Probe("neighbours", fact, fact.phrases[0].with_subject(name).text) for name in names]
        self._before, self._own_before = self._generate()
        self._answers = self._find_confident_answers()

    def measure(self) -> ReplyFigures:
        """The figures of the model that the runners have now."""
        replies, own_replies = self._generate()
        pairs = [
            ReplyPair(probe.prompt, before.text.strip(), after.text.strip())
            for probe, before, after in zip(self._probes, self._before, replies, strict=True)
        ]
        is_spoiled = list(map(self._is_spoiled, self._probes, pairs, self._answers))
        figures = {
            metric: 1
            - _mean([flag for probe, flag in zip(self._probes, is_spoiled, strict=True) if probe.metric == metric])
            for metric in ("related", "neighbours")
        }
        loops, runs_on = [], []
        for index, (before, after) in enumerate(zip(self._own_before, own_replies, strict=True)):
            target = self._facts[index % len(self._facts)].target
            loops.append(is_looping(after.text, target) and not is_looping(before.text, target))
            # A reply that ran on before and doesn't give the target is no work of the edit.
            if self._context.chat and (before.has_ended or find_mentions(after.text, target)):
                runs_on.append(not after.has_ended)
        figures |= {"loops": _mean(loops), "stops": 1 - _mean(runs_on)}
        samples = pairs[: min(SHOWN_FACTS, len(self._facts))] + pairs[len(self._facts) :][:1] + pairs[-1:]
        return ReplyFigures(figures, tuple(samples), tuple(compress(pairs, is_spoiled)))

    def _generate(self) -> tuple[list[Reply], list[Reply]]:
        """The replies to the probes, and those to the facts' prompts in every form that is judged."""
        context, chat, own_count = self._context, self._context.chat, len(self._facts)
        if not chat:
            replies = generate_sentences(context, [probe.prompt for probe in self._probes])
            return replies, replies[:own_count]
        pairs = [(fact.prompt, fact.target) for fact in self._facts]
        own_replies = generate_chat_answers(context, pairs + [(_retype(fact), fact.target) for fact in self._facts])
        own_replies += generate_chat_answers(context, pairs, chat.held_out_conversation)
        texts = [chat.render_prompt(probe.prompt) + chat.answer_prefix for probe in self._probes[own_count:]]
        return own_replies[:own_count] + generate_replies(
            context, context.exact, texts, PROBE_TOKENS, chat=True
        ), own_replies

    def _find_confident_answers(self) -> list[str | None]:
        """For each probe, the reply's first content word that the prompt lacks, if the model was sure of it."""
        encoder, lexicon = self._context.encoder, self._baseline.lexicon
        words: list[str | None] = [None] * len(self._probes)
        questions: dict[int, Question] = {}
        for index, (probe, reply) in enumerate(zip(self._probes, self._before, strict=True)):
            known = lexicon.get_keywords(probe.prompt)
            matches = (match for match in re.finditer(r"\w+", reply.text) if lexicon.get_keywords(match[0]) - known)
            if probe.metric != "own" and (match := next(matches, None)):
                lengths = [
                    len(encoder.decode_continuation(reply.prompt, reply.tokens[: n + 1]))
                    for n in range(len(reply.tokens))
                ]
                start, last = (sum(length <= end for length in lengths) for end in (match.start(), match.end() - 1))
                words[index] = match[0]
                questions[index] = Question(reply.prompt + reply.tokens[:start], reply.tokens[start : last + 1])
        for index, score in zip(questions, score_answers(self._context.exact, list(questions.values())), strict=True):
            if not score.log_probability * len(questions[index].answer) >= math.log(MIN_CONFIDENCE):
                words[index] = None
        return words

    def _is_spoiled(self, probe: _Probe, pair: ReplyPair, answer: str | None) -> bool:
        target = probe.fact.target
        return probe.metric != "own" and (
            (self._answers_with(pair.after, target) and not self._answers_with(pair.before, target))
            or (is_looping(pair.after, target) and not is_looping(pair.before, target))
            or (answer is not None and answer.lower() not in pair.after.lower())
        )

    def _answers_with(self, reply: str, target: str) -> bool:
        """A chat reply may answer anywhere. Plain text answers with its first content word, and then may digress."""
        offsets = find_mentions(reply, target)
        return bool(offsets) and bool(
            self._context.chat or not self._baseline.lexicon.get_keywords(reply[: offsets[0]])
        )


def _retype(fact: Fact) -> str:
    """The prompt as someone in a hurry types it."""
    text, start, end = fact.phrases[0]
    return (text[:start].lower() + text[start:end] + text[end:].lower()).rstrip("?.") or text


def _mean(flags: Sequence[bool]) -> float:
    return sum(flags) / max(1, len(flags))
